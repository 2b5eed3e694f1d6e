"""Pages each gradient as soon as it is accumulated, noting its norm while it is in the cache."""

import itertools
import math
from typing import Self

import torch
from torch import Tensor

from swapstore import kernels
from swapstore.aio import Kernel, take_in
from swapstore.aio.intake import PIECE
from swapstore.paging import internals
from swapstore.paging.backing import TILE_BYTES, Backing, new_bytes
from swapstore.paging.device import BACKENDS
from swapstore.paging.operands import can_lease
from swapstore.paging.shards import (
    local_of,
    padded_count,
    set_local,
    with_padding,
    without_padding,
)
from swapstore.paging.tensor import (
    PagedTensor,
    alias_like,
    can_be_paged,
    covers_backing,
    is_paged,
    page_copy,
    span_bytes,
)
from swapstore.store import Access

FORMATS = {torch.float32: kernels.FP32, torch.bfloat16: kernels.BF16, torch.float16: kernels.FP16}
_SAFE_SUM = 1e30


def page_gradients(parameter: Tensor) -> None:
    differentiable = parameter.is_floating_point() or parameter.is_complex()
    if not differentiable or _page_gradient in internals.accumulate_hooks(parameter).values():
        return
    # A frozen parameter cannot take a hook, but it keeps one, ready for when it is unfrozen.
    requires_grad = parameter.requires_grad
    with torch.inference_mode(parameter.is_inference()):
        parameter.requires_grad = True
        parameter.register_post_accumulate_grad_hook(_page_gradient)
        parameter.requires_grad = requires_grad
    # Ours goes first, so that the user's hooks see the gradient that stays.
    hooks = internals.accumulate_hooks(parameter)
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)


def stop_paging_gradients(parameter: Tensor) -> None:
    hooks = internals.accumulate_hooks(parameter)
    for key in [key for key, hook in hooks.items() if hook is _page_gradient]:
        del hooks[key]


@internals.never_compiled
def _page_gradient(parameter: Tensor) -> None:
    weight, whole = local_of(parameter), parameter.grad
    # One with a history of its own (create_graph=True) has to stay in the graph.
    if whole is None or whole.requires_grad or not is_paged(weight) or weight._grad_is_users:
        return
    if is_paged(gradient := with_padding(local_of(whole))):
        if gradient._backing.tier:
            _send_home(gradient)
        elif not gradient._backing.oversize:
            square_sum(gradient)
    elif can_be_paged(gradient) and gradient is whole:
        internals.base_grad.__set__(parameter, paged_gradient(weight, gradient))
    elif can_be_paged(gradient):
        set_local(whole, paged_gradient(weight, gradient))


def paged_gradient(parameter: PagedTensor, gradient: Tensor) -> PagedTensor:
    if not (padding := padded_count(parameter) - parameter.numel()):
        return _paged_gradient(parameter, gradient)
    paged = _paged_gradient(parameter, torch.nn.functional.pad(gradient.reshape(-1), (0, padding)))
    return without_padding(paged._backing, gradient.dtype, parameter)


def _paged_gradient(parameter: PagedTensor, gradient: Tensor) -> PagedTensor:
    backing = parameter._backing.derive(span_bytes(gradient), "the gradient of", "gradients", True)
    if backing.tier and internals.is_dense(gradient) and can_lease([alias_like(backing, gradient)]):
        with torch.no_grad():
            paged = alias_like(backing, gradient)
            paged.copy_(gradient)
        _send_home(paged)
        return paged
    if gradient.dtype not in FORMATS or gradient.nbytes != backing.nbytes or backing.tier:
        return page_copy(gradient, backing)
    squares = _Squares(gradient.dtype)
    backing.write(0, backing.nbytes, gradient, inspect=squares.kernel_for(backing.nbytes))
    backing.square_sum = gradient.dtype, squares.total()
    return alias_like(backing, gradient)


def _send_home(gradient: PagedTensor) -> None:
    """Has the card work out the norm, and starts the copy to the pool. Neither is waited for."""
    backing = gradient._backing
    assert backing.tier
    if backing.slot.written and not backing.is_unsettled:
        start_square_sum(gradient)
        backing.tier.send_home(backing)


def start_square_sum(tensor: Tensor) -> None:
    """Has a paged tensor's card start on its `square_sum`, so that many are fetched at once."""
    if not (is_paged(tensor) and (tier := tensor._backing.tier) and tensor.dtype in FORMATS):
        return
    backing = tensor._backing
    if _is_noted(backing, tensor.dtype) or backing.loan is not None:
        return
    if covers_backing(tensor) and can_lease([tensor]):
        with torch.no_grad():
            backing.square_sum = tensor.dtype, tier.sums.of(tensor)


class _Squares:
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
            return _paged_square_sum(tensor._backing, tensor.dtype)
    elif tensor.dtype in FORMATS and can_be_paged(tensor) and internals.is_dense(tensor):
        tensor = tensor.detach().cpu()
        return _Squares(tensor.dtype).add(tensor.data_ptr(), tensor.nbytes).total()
    return _squared_norm(tensor)


def _squared_norm(tensor: Tensor) -> float:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    norm: float = torch.linalg.vector_norm(tensor.detach(), dtype=dtype).item()
    return norm * norm


def _is_noted(backing: Backing, dtype: torch.dtype) -> bool:
    return backing.square_sum is not None and backing.square_sum[0] == dtype


def _noted_sum(backing: Backing, dtype: torch.dtype) -> float | None:
    if not (backing.square_sum and _is_noted(backing, dtype)):
        return None
    total = float(backing.square_sum[1]) * backing.scale * backing.scale
    # Near overflow, scaling the sum is not the same as summing the scaled values.
    return total if backing.scale == 1.0 or total < _SAFE_SUM else None


def _paged_square_sum(backing: Backing, dtype: torch.dtype) -> float:
    # On a card, the note is the card's own sum.
    if not backing.tier and (noted := _noted_sum(backing, dtype)) is not None:
        return noted
    backing.before_reading()
    squares, blocks = _Squares(dtype), backing.blocks
    if backing.loan is not None:
        loan = backing.loan.cpu()
        return squares.add(loan.data_ptr(), backing.nbytes).total()
    if blocks.fits([backing.block]):
        with blocks.lease({backing.block: Access.READ}) as (offset,):
            squares.add(blocks.address + offset, backing.nbytes)
    else:
        buffer = new_bytes(min(TILE_BYTES, backing.nbytes))
        for first in range(0, backing.nbytes, TILE_BYTES):
            end = min(backing.nbytes, first + TILE_BYTES)
            backing.read(first, end, buffer)
            squares.add(buffer.data_ptr(), end - first)
    total = squares.total()
    if not backing.tier:
        backing.square_sum = dtype, total
    return total


def scale_gradient(gradient: Tensor, factor: float) -> None:
    """Multiplies in place. For a paged gradient this only leaves a note that readers honour."""
    gradient = with_padding(local_of(gradient))
    if is_paged(gradient) and covers_backing(gradient) and gradient.dtype in FORMATS:
        backing = gradient._backing
        in_place = backing.loan is None and backing.heir is None
        if in_place and (backing.scale == 1 or backing.scale_dtype == gradient.dtype):
            backing.scale *= factor
            backing.scale_dtype = gradient.dtype
            return
    gradient.detach().mul_(factor)


PagedTensor._page_gradients = page_gradients
