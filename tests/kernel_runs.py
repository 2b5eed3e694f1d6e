"""Runs the native kernels beside torch, on ordinary tensors."""

import torch

from swapstore.paging.norms import FORMATS

SIZES = [1, 7, 16, 33, 1023, 70_001]
DTYPES = list(FORMATS)
# A weight's dtype and its gradient's.
PAIRS = [(d, d) for d in DTYPES] + [(d, torch.float32) for d in DTYPES if d.itemsize == 2]


def run_both(ours_class, torch_class, dtype, grad_dtype, steps=6, **options):
    torch.manual_seed(0)
    ours = [torch.randn(size).to(dtype).requires_grad_() for size in SIZES]
    masters = [p.detach().float().clone().requires_grad_() for p in ours]
    optimizer, reference = ours_class(ours, **options), torch_class(masters, **options)
    for _ in range(steps):
        for parameter, master in zip(ours, masters, strict=True):
            parameter.grad_dtype = grad_dtype
            parameter.grad = torch.randn_like(parameter, dtype=grad_dtype)
            master.grad = parameter.grad.float().clone()
        optimizer.step()
        reference.step()
    return optimizer, ours, reference, masters
