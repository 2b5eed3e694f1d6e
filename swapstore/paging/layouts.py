"""Where a strided tensor's elements lie in its memory, whether it is paged or not.

A *tile* is a part of a tensor that is a short stretch of that memory.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from swapstore.sizes import MIB

# Constant, so that a tiled result does not depend on the budget.
TILE_BYTES = 8 * MIB
CPU = torch.device("cpu")


Tile = tuple[slice, ...]


_NORMAL_BATCH = 16  # torch makes normal values 16 at a time, and otherwise for shorter tensors


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a stretch of memory exactly, in any order."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def same_order(first: Tensor, second: Tensor) -> bool:
    """Whether two dense tensors of one shape have their elements in the same order in memory."""
    if first.stride() == second.stride():
        return True
    strides = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(size == 1 or one == other for size, one, other in strides)


def span_bytes(tensor: Tensor) -> int:
    """From the first element to the end of the last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel() * tensor.itemsize
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def byte_range(tensor: Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset()) * tensor.itemsize if tensor.numel() else 0
    return first, first + span_bytes(tensor)


def view_on(memory: Tensor, like: Tensor, first_byte: int = 0) -> Tensor:
    """`like`, as an ordinary tensor on `memory`, which holds its storage from `first_byte` on."""
    size = like.itemsize
    offset = like.storage_offset() + (int(memory.storage_offset()) - first_byte) // size
    view = torch.empty(0, dtype=like.dtype, device=memory.device)
    view.set_(memory.untyped_storage(), offset if like.numel() else 0, like.shape, like.stride())
    return with_lazy_signs(view, like)


def with_lazy_signs(tensor: Tensor, like: Tensor) -> Tensor:
    if like.is_conj():
        tensor = tensor.conj()
    return torch.ops.aten._neg_view(tensor) if like.is_neg() else tensor


def new_bytes(count: int, device: torch.device = CPU) -> torch.Tensor:
    return torch.empty(count, dtype=torch.uint8, device=device)


def bytes_at(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """`count` bytes of an ordinary tensor's storage, from its first element on."""
    with torch.inference_mode(False):
        start = tensor.storage_offset() * tensor.itemsize if count else 0
        return new_bytes(0, tensor.device).set_(tensor.untyped_storage(), start, (count,))  # type: ignore[call-overload,no-any-return]


def tile_ranges(first: int, end: int) -> Iterator[tuple[int, int]]:
    return ((start, min(end, start + TILE_BYTES)) for start in range(first, end, TILE_BYTES))


def flat_ranges(count: int) -> Iterator[tuple[int, int]]:
    """Ranges of elements, each a tile of them in fp32."""
    return ((first // 4, end // 4) for first, end in tile_ranges(0, 4 * count))


def byte_tiles(tensor: torch.Tensor, first: int, end: int) -> Iterator[tuple[int, torch.Tensor]]:
    """The tensor's memory, which stands for bytes [first, end), in tiles with their places."""
    tiles = bytes_at(tensor, end - first).split(TILE_BYTES)
    return zip(range(first, end, TILE_BYTES), tiles, strict=False)


def cuts_of(tensor: Tensor, itemsize: int = 0) -> list[list[slice]]:
    """Each dimension's slices. A tile of them holds, and spans, about a tile of such items."""
    shape, strides = tensor.shape, tensor.stride()
    most = TILE_BYTES // (itemsize or tensor.itemsize)
    cuts = [[slice(0, size)] for size in shape]
    dims = sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda d: -strides[d])
    for rank, dim in enumerate(dims if tensor.numel() else ()):
        inner = math.prod(shape[other] for other in dims[rank + 1 :])
        step = max(1, most // max(inner, strides[dim]))
        starts = list(range(0, shape[dim], step))
        if step == most and len(starts) > 1 and shape[dim] - starts[-1] < _NORMAL_BATCH:
            starts.pop()
        cuts[dim] = [slice(*ends) for ends in itertools.pairwise([*starts, shape[dim]])]
    return cuts


def tiles_of(tensor: Tensor, itemsize: int = 0) -> list[Tile]:
    """In the order of memory."""
    cuts = cuts_of(tensor, itemsize)
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    tiles = itertools.product(*cuts)
    return sorted(tiles, key=lambda tile: [tile[dim].start for dim in order])


def is_flat(tensor: Tensor) -> bool:
    """Whether its bytes are its values, in row-major order."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
