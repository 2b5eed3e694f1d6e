"""Applying a rule's kernel to one parameter: deferred to the store if possible, or else at once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from swapstore.kernels.rules import UpdateRule
from swapstore.paging import can_be_paged, can_queue, is_paged
from swapstore.paging.layouts import flat_ranges, is_dense, same_order, tiles_of


def can_defer(operands: Sequence[Tensor], rule: UpdateRule) -> bool:
    pairs = zip(operands, rule.arrays, strict=True)
    return all(a.block > 1 or same_order(t, operands[0]) for t, a in pairs) and can_queue(operands)


def update_now(operands: Sequence[Tensor], rule: UpdateRule) -> None:
    """Runs the kernel on this thread, on copies of whatever it cannot address."""
    lead = next(filter(is_paged, operands), None)
    if lead is None:
        _run_kernel(operands, rule, 0)
    elif all(array.block == 1 for array in rule.arrays):
        first = 0
        for tile in tiles_of(operands[0] if is_dense(operands[0]) else lead):
            _run_kernel(parts := [tensor[tile] for tensor in operands], rule, first)
            first += parts[0].numel()
    elif operands[0].is_contiguous():  # a tile of rows could split a block
        flat = [(t.reshape(-1), array) for t, array in zip(operands, rule.arrays, strict=True)]
        for first, end in flat_ranges(operands[0].numel()):
            _run_kernel([t[a.length(first) : a.length(end)] for t, a in flat], rule, first)
    else:
        _run_kernel(operands, rule, 0)


def _run_kernel(operands: Sequence[Tensor], rule: UpdateRule, first: int) -> None:
    weight = operands[0]
    layout = weight if is_dense(weight) else torch.empty(weight.shape, device="meta")

    def addressable(tensor: Tensor, block: int) -> Tensor:
        order = layout if block == 1 else torch.empty(tensor.shape, device="meta")
        ordinary = tensor.is_cpu and can_be_paged(tensor) and not tensor.is_neg()
        if ordinary and same_order(tensor, order):
            return tensor
        copy = torch.empty_strided(order.shape, order.stride(), dtype=tensor.dtype, device="cpu")
        return copy.copy_(tensor)

    reals = [addressable(t, array.block) for t, array in zip(operands, rule.arrays, strict=True)]
    rule.run([real.data_ptr() for real in reals], weight.numel(), first)
    for tensor, real, array in zip(operands, reals, rule.arrays, strict=True):
        if real is not tensor and array.written:
            tensor.copy_(real)
