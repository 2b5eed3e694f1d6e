"""Pages each gradient as soon as it is accumulated, noting its norm while it is in the cache."""

import torch
from torch import Tensor

from swapstore import kernels
from swapstore.paging import internals
from swapstore.paging.backing import TILE_BYTES, new_bytes
from swapstore.paging.tensor import (
    PagedTensor,
    can_be_paged,
    covers_backing,
    is_paged,
    page_copy,
    span_bytes,
)
from swapstore.store import Access

FORMATS = {torch.float32: kernels.FP32, torch.bfloat16: kernels.BF16, torch.float16: kernels.FP16}


def page_gradients(parameter: PagedTensor) -> None:
    differentiable = parameter.is_floating_point() or parameter.is_complex()
    if not differentiable or _page_gradient in internals.accumulate_hooks(parameter).values():
        return
    # A frozen parameter cannot take a hook, but it keeps one, ready for when it is unfrozen.
    requires_grad = parameter.requires_grad
    with torch.inference_mode(parameter.is_inference()):
        parameter.requires_grad = True
        parameter.register_post_accumulate_grad_hook(_page_gradient)  # type: ignore[no-untyped-call]
        parameter.requires_grad = requires_grad


def stop_paging_gradients(parameter: Tensor) -> None:
    hooks = internals.accumulate_hooks(parameter)
    for key in [key for key, hook in hooks.items() if hook is _page_gradient]:
        del hooks[key]


@internals.never_compiled
def _page_gradient(parameter: PagedTensor) -> None:
    gradient = parameter.grad
    # One with a history of its own (create_graph=True) has to stay in the graph.
    if gradient is None or gradient.requires_grad or parameter._grad_is_users:
        return
    if is_paged(gradient):
        if not gradient._backing.oversize:
            square_sum(gradient)
    elif can_be_paged(gradient):
        internals.base_grad.__set__(parameter, paged_gradient(parameter, gradient))


def paged_gradient(parameter: PagedTensor, gradient: Tensor) -> PagedTensor:
    backing = parameter._backing.derive(span_bytes(gradient), "the gradient of", "gradients", True)
    paged = page_copy(gradient, backing)
    if gradient.dtype in FORMATS and gradient.nbytes == backing.nbytes:
        backing.square_sum = gradient.dtype, square_sum(gradient)
    return paged


def square_sum(tensor: Tensor) -> float:
    """The sum of the squared magnitudes, the same wherever the tensor lives."""
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    format = FORMATS.get(tensor.dtype)
    if is_paged(tensor) and format is not None and covers_backing(tensor):
        return _paged_square_sum(tensor, format)
    if format is not None and can_be_paged(tensor) and internals.is_dense(tensor):
        return kernels.add_squares(0.0, tensor.data_ptr(), tensor.numel(), format)
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    norm: float = torch.linalg.vector_norm(tensor.detach(), dtype=dtype).item()
    return norm * norm


def _paged_square_sum(tensor: PagedTensor, format: int) -> float:
    backing, blocks, size = tensor._backing, tensor._backing.blocks, tensor.itemsize
    if backing.square_sum and backing.square_sum[0] == tensor.dtype:
        return backing.square_sum[1] * backing.scale * backing.scale
    backing.before_reading()
    if backing.loan is not None:
        return kernels.add_squares(0.0, backing.loan.data_ptr(), tensor.numel(), format)
    total = 0.0
    if blocks.fits([backing.block]):
        with blocks.lease({backing.block: Access.READ}) as (offset,):
            total = kernels.add_squares(total, blocks.address + offset, tensor.numel(), format)
    else:
        buffer = new_bytes(min(TILE_BYTES, backing.nbytes))
        for first in range(0, backing.nbytes, TILE_BYTES):
            end = min(backing.nbytes, first + TILE_BYTES)
            backing.read(first, end, buffer)
            total = kernels.add_squares(total, buffer.data_ptr(), (end - first) // size, format)
    backing.square_sum = tensor.dtype, total
    return total


def scale_gradient(gradient: Tensor, factor: float) -> None:
    """Multiplies in place. For a paged gradient this only leaves a note that readers honour."""
    if is_paged(gradient) and covers_backing(gradient) and gradient.dtype in FORMATS:
        backing = gradient._backing
        if backing.loan is None and (backing.scale == 1 or backing.scale_dtype == gradient.dtype):
            backing.scale *= factor
            backing.scale_dtype = gradient.dtype
            return
    gradient.detach().mul_(factor)


PagedTensor._page_gradients = page_gradients
