"""The gradient of a stack of experts in a grouped product, made an expert at a time.

It is caught above autograd, whose own formula has no paged operand, and would make it whole in RAM.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from swapstore import internals
from swapstore.paging.ops.experts import groups_of, is_grouped_by_rows, is_stack, note_use
from swapstore.paging.ops.tiled.layers import zero_gradient
from swapstore.paging.patches.composites import register_above_autograd
from swapstore.patching import Function, Patch


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Function, rows: Tensor, stack: Tensor, ends: Tensor) -> Any:
        ctx.save_for_backward(rows, stack, ends)
        return run(rows, stack, ends)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        rows, stack, ends = ctx.saved_tensors
        upstream = upstream.contiguous()
        for_rows = _product(upstream, stack.mT, ends) if ctx.needs_input_grad[1] else None
        # In the order of the stack's memory, as torch does it.
        left, right = (rows, upstream) if stack.is_contiguous() else (upstream, rows)
        # It is to be differentiated again, or a hook has saved an ordinary copy.
        if torch.is_grad_enabled() or not is_stack(stack):
            gradient = _product(left.t(), right, ends)
            return None, for_rows, gradient if stack.is_contiguous() else gradient.mT, None
        gradient = zero_gradient(stack)
        size = gradient.nbytes // len(stack)
        for index, group in groups_of(ends).items():
            part = (left[group].t() @ right[group]).to(gradient.dtype)
            gradient._storage.write(index * size, (index + 1) * size, part)
        return None, for_rows, gradient, None


def _product(left: Tensor, right: Tensor, ends: Tensor) -> Any:
    return torch.ops.aten._grouped_mm.default(left, right, ends)


def _grouped_mm(original: Function, keys: Any, *args: Any, **kwargs: Any) -> Any:
    rows, stack, *options = args
    note_use(stack)
    trains = stack.requires_grad and torch.is_grad_enabled()
    trains = trains and not internals.in_function_transform()
    if trains and is_grouped_by_rows(*args, *kwargs.values()):
        run = functools.partial(original, keys)
        return _GroupedProduct.apply(run, rows, stack, options[0])  # type: ignore[no-untyped-call]
    return original(keys, *args, **kwargs)


GROUPED_MM = Patch(
    "`grouped_mm`",
    "A kernel for tensor subclasses",
    "Only the experts in use are read, and their gradient is paged an expert at a time.",
    action=lambda: register_above_autograd(torch.ops.aten._grouped_mm.default, _grouped_mm),
    needs=["library.get_kernel", "ops.aten._grouped_mm"],
)
