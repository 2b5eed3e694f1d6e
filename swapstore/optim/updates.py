"""The three ways of applying one parameter's update, from the fastest to the most general."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from swapstore import kernels
from swapstore.aio import Kernel
from swapstore.kernels import AdamArguments, AdamSettings
from swapstore.paging import TensorUpdate, can_be_paged, can_queue, is_paged
from swapstore.paging.layouts import is_dense, same_order, tiles_of


def can_defer(operands: Sequence[Tensor]) -> bool:
    return all(same_order(tensor, operands[0]) for tensor in operands) and can_queue(operands)


def deferred_update(operands: Sequence[Any], arguments: AdamArguments) -> TensorUpdate:
    written = [index != kernels.GRADIENT for index in range(len(operands))]
    kernel = Kernel(kernels.ADAM_FUNCTION, arguments.address, arguments)
    return TensorUpdate(operands, written, kernel)


def update_now(operands: Sequence[Tensor], arguments: AdamArguments) -> None:
    """Runs the same kernel on this thread, on copies of whatever it cannot address."""
    lead = next(filter(is_paged, operands), None)
    if lead is None:
        _run_kernel(operands, arguments)
    else:
        for tile in tiles_of(lead):
            _run_kernel([tensor[tile] for tensor in operands], arguments)


def _run_kernel(operands: Sequence[Tensor], arguments: AdamArguments) -> None:
    weight = operands[0]
    order = weight if is_dense(weight) else torch.empty(weight.shape, device="meta")

    def addressable(tensor: Tensor) -> Tensor:
        if (
            tensor.is_cpu
            and can_be_paged(tensor)
            and same_order(tensor, order)
            and not tensor.is_neg()
        ):
            return tensor
        copy = torch.empty_strided(order.shape, order.stride(), dtype=tensor.dtype, device="cpu")
        return copy.copy_(tensor)

    reals = [addressable(tensor) for tensor in operands]
    arguments.run([real.data_ptr() for real in reals], weight.numel())
    for index, (tensor, real) in enumerate(zip(operands, reals, strict=True)):
        if real is not tensor and index != kernels.GRADIENT:
            tensor.copy_(real)


def update_with_torch(operands: Sequence[Tensor], settings: AdamSettings) -> None:
    """For fp64 and complex weights, which the kernel does not take."""
    weight, gradient, mean, square, *maximum = (
        torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in operands
    )
    gradient = gradient * settings.gradient_scale
    if settings.decoupled:
        weight.mul_(1 - settings.lr * settings.weight_decay)
    elif settings.weight_decay:
        gradient.add_(weight, alpha=settings.weight_decay)
    mean.lerp_(gradient, 1 - settings.beta1)
    square.mul_(settings.beta2).addcmul_(gradient, gradient, value=1 - settings.beta2)
    if maximum:
        square = torch.maximum(maximum[0], square, out=maximum[0])
    root = square.sqrt() / math.sqrt(1 - settings.beta2**settings.step)
    step_size = settings.lr / (1 - settings.beta1**settings.step)
    weight.addcdiv_(mean, root.add_(settings.eps), value=-step_size)
