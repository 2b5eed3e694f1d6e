"""Sums of squares, from which norms are made. A storage remembers its own until it changes."""

import itertools
import math
from typing import Self, SupportsFloat, TypeGuard

import torch
from torch import Tensor

from swapstore import kernels
from swapstore.aio import Kernel, copy_and_checksum
from swapstore.aio.copying import PIECE
from swapstore.paging.device import BACKENDS
from swapstore.paging.layouts import TILE_BYTES, is_dense, new_bytes, tile_ranges
from swapstore.paging.leasing import can_lease, lease_offsets
from swapstore.paging.locations import taking_factor, transition
from swapstore.paging.tensor import (
    PagedTensor,
    can_be_paged,
    covers_storage,
    is_paged,
)
from swapstore.store import Access

FORMATS = {getattr(torch, name): format for name, format in kernels.FORMATS.items()}
_SAFE_SUM = 1e30


class Squares:
    """A sum of squares that depends neither on threads nor on tiles."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._format = FORMATS[dtype]
        self._parts: list[kernels.SquaresArguments] = []

    def kernel_for(self, nbytes: int) -> Kernel:
        self._parts.append(part := kernels.SquaresArguments(nbytes, PIECE, self._format))
        return Kernel(kernels.SQUARES_FUNCTION, part.address, part)

    def add(self, address: int, nbytes: int) -> Self:
        copy_and_checksum(address, nbytes, inspect=self.kernel_for(nbytes))
        return self

    def total(self) -> float:
        return math.fsum(itertools.chain.from_iterable(part.sums for part in self._parts))


def start_square_sum(tensor: Tensor) -> None:
    """Has a paged tensor's device start on its `square_sum`, so that many are fetched at once."""
    if not (_is_whole(tensor) and (tier := tensor._storage.tier)):
        return
    storage = tensor._storage
    if _noted_sum(tensor) is None and can_lease([tensor]) and storage.location.memory is None:
        with taking_factor(storage, tensor.dtype), torch.no_grad():
            storage.square_sum = tensor.dtype, tier.sums.of(tensor)


def square_sum(tensor: Tensor) -> float:
    """The sum of the squared magnitudes. Each device rounds it in its own way, paged or not."""
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    on_device = tensor.device.type in BACKENDS
    if not _is_whole(tensor):
        return _squared_norm(tensor) if on_device else host_square_sum(tensor)
    with taking_factor(tensor._storage, tensor.dtype) as factor:
        if (stored := _noted_sum(tensor)) is None:
            measure = _squared_norm if on_device and can_lease([tensor]) else host_square_sum
            stored = measure(tensor)
    total = float(stored) * factor * factor
    if factor == 1 or total < _SAFE_SUM or tensor.dtype == torch.float16:
        return total
    # Near overflow, scaling the sum is not the same as summing the scaled values.
    tensor._storage.prepare()
    return square_sum(tensor)


def host_square_sum(tensor: Tensor) -> float:
    """As the CPU would round it, wherever the tensor is."""
    if _is_whole(tensor):
        with transition:  # or a sum from before another thread's change could stay noted
            return _paged_square_sum(tensor)
    if tensor.dtype in FORMATS and can_be_paged(tensor) and is_dense(tensor):
        tensor = tensor.detach().cpu()
        return Squares(tensor.dtype).add(tensor.data_ptr(), tensor.nbytes).total()
    return _squared_norm(tensor)


def _is_whole(tensor: Tensor) -> TypeGuard[PagedTensor]:
    return is_paged(tensor) and tensor.dtype in FORMATS and covers_storage(tensor)


def _squared_norm(tensor: Tensor) -> float:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    norm: float = torch.linalg.vector_norm(tensor.detach(), dtype=dtype).item()
    return norm * norm


def _noted_sum(tensor: PagedTensor) -> SupportsFloat | None:
    """Of the block's values, without any pending factor."""
    noted = tensor._storage.square_sum
    return noted[1] if noted and noted[0] == tensor.dtype else None


def _paged_square_sum(tensor: PagedTensor) -> float:
    storage, squares = tensor._storage, Squares(tensor.dtype)
    # On a device, the note is the device's own sum.
    is_notable = storage.prepare() is None and not storage.tier
    if is_notable and (noted := _noted_sum(tensor)) is not None:
        return float(noted)
    if can_lease([tensor]) and (in_pool := lease_offsets({storage: Access.READ})):
        with in_pool as (offset,):
            squares.add(storage.blocks.address + offset, storage.nbytes)
    else:
        buffer = new_bytes(min(TILE_BYTES, storage.nbytes))
        for first, end in tile_ranges(0, storage.nbytes):
            storage.read(first, end, buffer)
            squares.add(buffer.data_ptr(), end - first)
    total = squares.total()
    if is_notable:
        storage.square_sum = tensor.dtype, total
    return total
