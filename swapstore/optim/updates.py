"""Applying a rule's kernel to one parameter: deferred to the store if possible, or else at once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from swapstore.kernels.rules import UpdateRule
from swapstore.paging import can_be_paged, can_queue, is_paged
from swapstore.paging.layouts import flat_ranges, is_dense, same_order, tiles_of


def can_defer(operands: Sequence[Tensor], rule: UpdateRule) -> bool:
    pairs = zip(operands, rule.arrays, strict=True)
    in_order = (t.is_contiguous() if a.block > 1 else same_order(t, operands[0]) for t, a in pairs)
    return all(in_order) and can_queue(operands)


def update_now(operands: Sequence[Tensor], rule: UpdateRule) -> None:
    """Runs the kernel on this thread, on copies of whatever it cannot address."""
    pairs = list(zip(operands, rule.arrays, strict=True))
    if not any(map(is_paged, operands)):
        _run_kernel(operands, rule, 0)
    elif all(array.block == 1 for array in rule.arrays):
        first = 0
        for tile in tiles_of(operands[0]):
            _run_kernel(parts := [tensor[tile] for tensor in operands], rule, first)
            first += parts[0].numel()
    elif all(t.is_contiguous() for t, array in pairs if array.written):
        flat = [(t.reshape(-1), array) for t, array in pairs]  # a tile of rows could split a block
        for first, end in flat_ranges(operands[0].numel()):
            _run_kernel([t[a.length(first) : a.length(end)] for t, a in flat], rule, first)
    else:
        _run_kernel(operands, rule, 0)


def _run_kernel(operands: Sequence[Tensor], rule: UpdateRule, first: int) -> None:
    layout = weight = operands[0]
    if not is_dense(weight):  # without its gaps, but in the order of its tiles
        layout = torch.empty_like(torch.empty_strided(weight.shape, weight.stride(), device="meta"))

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
