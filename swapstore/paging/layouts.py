"""Where a strided tensor's elements lie in its memory, whether it is paged or not."""

import torch
from torch import Tensor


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
    """`like`, as an ordinary tensor on `memory`, which holds its backing from `first_byte` on."""
    size = like.itemsize
    offset = like.storage_offset() + (int(memory.storage_offset()) - first_byte) // size
    view = torch.empty(0, dtype=like.dtype, device=memory.device)
    view.set_(memory.untyped_storage(), offset if like.numel() else 0, like.shape, like.stride())
    return with_lazy_signs(view, like)


def with_lazy_signs(tensor: Tensor, like: Tensor) -> Tensor:
    if like.is_conj():
        tensor = tensor.conj()
    return torch.ops.aten._neg_view(tensor) if like.is_neg() else tensor
