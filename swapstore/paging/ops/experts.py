"""Operations on a *stack*: one 3-D weight with all of a layer's experts, each a *slice* of it.

A tensor is known for a stack by how it is used: it is indexed by expert, or is in a grouped
product. Only the slices in use are then leased. A stack that is being trained and fits in the pool
is leased whole, like any other weight, since its update needs all of it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from swapstore import internals
from swapstore.internals import Operator
from swapstore.paging.layouts import TILE_BYTES, byte_range, span_bytes, view_on
from swapstore.paging.leasing import can_lease
from swapstore.paging.ops.operands import (
    Args,
    Call,
    Handler,
    Kwargs,
    copy_out,
    new_bytes_for,
    run_on,
)
from swapstore.paging.storage import PagedStorage
from swapstore.paging.tensor import PagedTensor, alias, covers_storage, is_paged
from swapstore.sizes import KIB, TENSOR_ALIGNMENT, round_up

aten = torch.ops.aten

_SMALLEST_SLICE = 4 * KIB  # a drive reads no less
_GROUPED_ALIGNMENT = 16  # torch pads the rows of a grouped product, or refuses its operands


def is_stack(tensor: Tensor) -> TypeGuard[PagedTensor]:
    """Whether it is all of a storage, a matrix after another. They may be transposed."""
    if not (is_paged(tensor) and tensor.dim() == 3 and covers_storage(tensor) and tensor.numel()):
        return False
    return tensor.stride(0) * len(tensor) == tensor.numel() and not (
        tensor.is_conj() or tensor.is_neg()
    )


def note_use(stack: Tensor) -> None:
    """Chooses between slices and the whole. A backward pass keeps its forward pass's choice."""
    if not is_stack(stack) or (internals.in_backward() and not torch.is_grad_enabled()):
        return
    storage, size = stack._storage, stack.nbytes // len(stack)
    blocks, tier = storage.blocks, storage.tier
    fits = size >= _SMALLEST_SLICE and round_up(size, blocks.geometry.alignment) <= blocks.capacity
    trains = stack.requires_grad and torch.is_grad_enabled()
    whole = not storage.oversize and (trains or (tier and tier.can_keep(storage)))
    # Some kernels' rounding depends on the alignment, which a slice of its own always has.
    sliced = fits and len(stack) > 1 and not (whole or size % TENSOR_ALIGNMENT)
    storage.slices = len(stack) if sliced else 0


def slice_of(view: PagedTensor) -> int | None:
    """The index of the slice that a view lies in, if it would be leased by itself."""
    storage = view._storage
    if not (storage.slices and view.numel()):
        return None
    size, (first, end) = storage.nbytes // storage.slices, byte_range(view)
    return first // size if first // size == (end - 1) // size else None


def run_on_slice(call: Call, paged: Sequence[PagedTensor], upcoming: Sequence[int] = ()) -> Any:
    """Runs a call that reads one slice, and perhaps a bias. Otherwise returns NotImplemented."""
    view = max(paged, key=span_bytes)
    index, storage = slice_of(view), view._storage
    if index is None or any(map(is_paged, call.written())) or storage.prepare() is not None:
        return NotImplemented
    if any(span_bytes(tensor) > TILE_BYTES for tensor in paged if tensor is not view):
        return NotImplemented
    copies = [None if tensor is view else copy_out(tensor) for tensor in paged]  # before the lease
    size = storage.nbytes // storage.slices
    with _leasing(storage, size, [index, *upcoming]) as memory:
        real = view_on(memory, view, index * size)
        return run_on(call, paged, [real if copy is None else copy for copy in copies])


def grouped_product(compute: Handler, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """`_grouped_mm` of rows by a stack, as one product for each expert that has rows."""
    rows, stack, ends, *others = *args, *kwargs.values(), None
    if not is_grouped_by_rows(rows, stack, ends, *others) or (
        not stack._storage.slices and can_lease([stack])
    ):
        return compute(operator, args, kwargs)
    result = torch.empty(len(rows), stack.shape[2], dtype=rows.dtype, device=rows.device)
    groups = groups_of(ends)
    for number, (index, group) in enumerate(groups.items()):
        expert = _expert(stack, index)
        call = Call(aten.mm.out, (rows[group], expert), {"out": result[group]})
        paged = [tensor for tensor in call.tensors() if is_paged(tensor)]
        if run_on_slice(call, paged, list(groups)[number + 1 :]) is NotImplemented:
            call.operator(*call.args, **call.kwargs)
    return result


def is_grouped_by_rows(rows: Tensor, stack: Tensor, ends: Any = None, *others: Any) -> bool:
    """Whether `_grouped_mm` has the arguments that experts give it. torch checks any others."""
    return (
        is_stack(stack)
        and isinstance(ends, Tensor)
        and (ends.dtype, ends.shape) == (torch.int32, stack.shape[:1])
        and (rows.dim(), rows.dtype, rows.shape[-1]) == (2, stack.dtype, stack.shape[1])
        and not any(size * stack.itemsize % _GROUPED_ALIGNMENT for size in stack.shape[1:])
        and all(other is None for other in others)
    )


def groups_of(ends: Tensor) -> dict[int, slice]:
    """The rows of each expert that has any."""
    stops = ends.tolist()
    pairs = enumerate(zip([0, *stops], stops, strict=False))
    return {index: slice(first, end) for index, (first, end) in pairs if first < end}


def gather(compute: Handler, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """`stack[ids]`, which reads only the experts that are named."""
    stack, (ids, *others) = args
    by_ids = ids is not None and ids.dtype in (torch.int32, torch.int64) and not others
    if not (by_ids and is_stack(stack) and stack.is_contiguous() and ids.is_contiguous()):
        return compute(operator, args, kwargs)
    note_use(stack)
    if not stack._storage.slices:
        return compute(operator, args, kwargs)
    wanted = torch.arange(len(stack), device="cpu")[ids.cpu()].view(-1).tolist()
    result = torch.empty(len(wanted), *stack.shape[1:], dtype=stack.dtype, device=stack.device)
    indices = sorted(set(wanted))
    for number, index in enumerate(indices):
        first, *rest = (result[place] for place, other in enumerate(wanted) if other == index)
        call = Call(aten.copy_.default, (first, expert := _expert(stack, index)), {})
        if run_on_slice(call, [expert], indices[number + 1 :]) is NotImplemented:
            first.copy_(expert)
        for place in rest:
            place.copy_(first)
    return result.view(*ids.shape, *stack.shape[1:])


def _expert(stack: PagedTensor, index: int) -> PagedTensor:
    strides = stack.stride()
    return alias(stack._storage, stack.dtype, stack.shape[1:], strides[1:], index * strides[0])


@contextlib.contextmanager
def _leasing(storage: PagedStorage, size: int, indices: Sequence[int]) -> Iterator[Tensor]:
    """The first slice's bytes, on the storage's device. The others are fetched to the pool."""
    blocks, memory = storage.blocks, None
    if storage.tier:
        storage.tier.sync_block(storage)
        memory = new_bytes_for(storage, size)
    if lease := blocks.lease_slice(storage.block, storage.nbytes // size, indices):
        with lease as (offset,):
            pooled = torch.frombuffer(blocks.memory[offset : offset + size], dtype=torch.uint8)
            if memory is None:
                yield pooled
                return
            assert storage.tier
            for piece in storage.tier.pinning.pieces_of(pooled):
                memory[piece].copy_(pooled[piece])
    else:
        memory = new_bytes_for(storage, size) if memory is None else memory
        storage.read(indices[0] * size, (indices[0] + 1) * size, memory, cache=False)
    yield memory
