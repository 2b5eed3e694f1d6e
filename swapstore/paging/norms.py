"""Sums of squares, from which norms are made. A backing remembers its own until it changes."""

import itertools
import math
from typing import Self

import torch
from torch import Tensor

from swapstore import kernels
from swapstore.aio import Kernel, take_in
from swapstore.aio.intake import PIECE
from swapstore.paging.backing import TILE_BYTES, Backing, new_bytes, tile_ranges, transition
from swapstore.paging.device import BACKENDS
from swapstore.paging.layouts import is_dense
from swapstore.paging.operands import can_lease
from swapstore.paging.tensor import (
    can_be_paged,
    covers_backing,
    is_paged,
)
from swapstore.store import Access

FORMATS = {torch.float32: kernels.FP32, torch.bfloat16: kernels.BF16, torch.float16: kernels.FP16}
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
        take_in(address, nbytes, inspect=self.kernel_for(nbytes))
        return self

    def total(self) -> float:
        return math.fsum(itertools.chain.from_iterable(part.sums for part in self._parts))


def start_square_sum(tensor: Tensor) -> None:
    """Has a paged tensor's card start on its `square_sum`, so that many are fetched at once."""
    if not (is_paged(tensor) and (tier := tensor._backing.tier) and tensor.dtype in FORMATS):
        return
    backing = tensor._backing
    if _is_noted(backing, tensor.dtype) or backing.loan is not None:
        return
    if covers_backing(tensor) and can_lease([tensor]):
        with transition, torch.no_grad():
            backing.square_sum = tensor.dtype, tier.sums.of(tensor)


def square_sum(tensor: Tensor) -> float:
    """The sum of the squared magnitudes. Each device rounds it in its own way, paged or not."""
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.device.type not in BACKENDS:
        return host_square_sum(tensor)
    if is_paged(tensor) and tensor.dtype in FORMATS and covers_backing(tensor):
        if (total := _noted_sum(tensor._backing, tensor.dtype)) is not None:
            return total
        if not can_lease([tensor]):
            return host_square_sum(tensor)
    return _squared_norm(tensor)


def host_square_sum(tensor: Tensor) -> float:
    """As the CPU would round it, wherever the tensor is."""
    if is_paged(tensor):
        if tensor.dtype in FORMATS and covers_backing(tensor):
            with transition:  # or a sum from before another thread's change could stay noted
                return _paged_square_sum(tensor._backing, tensor.dtype)
    elif tensor.dtype in FORMATS and can_be_paged(tensor) and is_dense(tensor):
        tensor = tensor.detach().cpu()
        return Squares(tensor.dtype).add(tensor.data_ptr(), tensor.nbytes).total()
    return _squared_norm(tensor)


def _squared_norm(tensor: Tensor) -> float:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    norm: float = torch.linalg.vector_norm(tensor.detach(), dtype=dtype).item()
    return norm * norm


def _is_noted(backing: Backing, dtype: torch.dtype) -> bool:
    return (noted := backing.square_sum) is not None and noted[0] == dtype


def _noted_sum(backing: Backing, dtype: torch.dtype) -> float | None:
    with transition:
        noted, scale = backing.square_sum, backing.scale
    if noted is None or noted[0] != dtype:
        return None
    total = float(noted[1]) * scale * scale
    # Near overflow, scaling the sum is not the same as summing the scaled values.
    return total if scale == 1.0 or total < _SAFE_SUM else None


def _paged_square_sum(backing: Backing, dtype: torch.dtype) -> float:
    # On a card, the note is the card's own sum.
    if not backing.tier and (noted := _noted_sum(backing, dtype)) is not None:
        return noted
    backing.before_reading()
    squares, blocks = Squares(dtype), backing.blocks
    if backing.loan is not None:
        loan = backing.loan.cpu()
        return squares.add(loan.data_ptr(), backing.nbytes).total()
    if blocks.fits([backing.block]):
        with blocks.lease({backing.block: Access.READ}) as (offset,):
            squares.add(blocks.address + offset, backing.nbytes)
    else:
        buffer = new_bytes(min(TILE_BYTES, backing.nbytes))
        for first, end in tile_ranges(0, backing.nbytes):
            backing.read(first, end, buffer)
            squares.add(buffer.data_ptr(), end - first)
    total = squares.total()
    if not backing.tier:
        backing.square_sum = dtype, total
    return total
