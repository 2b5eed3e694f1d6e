"""A parameter's optimizer state: its tensors' names and shapes, and making new ones."""

import math
from typing import Any

import torch
from torch import Tensor

from swapstore.errors import ConfigError
from swapstore.kernels.arrays import MASTERS, MOMENTS, Array
from swapstore.paging import is_paged, zeros_for
from swapstore.paging.layouts import is_dense
from swapstore.paging.shards import is_by_rows, is_sharded, local_of, sharded_like

MASTER_NAMES = {array.name for array in MASTERS.values()}
SCALE_NAMES = {moment.coded[1].name for moment in MOMENTS}
FULL_MASTER = "fp32_weight"  # what other optimizers have in their place; see `masters`
FINGERPRINT = "master_fingerprint"  # only in saved state; see `remainders`

State = dict[str, Any]


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def has_blocks_in_rows(parameter: Tensor, block: int) -> bool:
    """Whether no block spans two rows, so that a value for each can be sharded as the rows are."""
    if parameter.dim() < 2 or math.prod(parameter.shape[1:]) % block:
        return False
    return not is_sharded(parameter) or is_by_rows(parameter)


def shape_of(parameter: Tensor, block: int) -> tuple[int, ...]:
    """Of an array with a value for each `block` of its elements."""
    if block == 1:
        return tuple(parameter.shape)
    if has_blocks_in_rows(parameter, block):
        return parameter.shape[0], math.prod(parameter.shape[1:]) // block
    return (-(-parameter.numel() // block),)


def new_state(parameter: Tensor, name: str, dtype: torch.dtype, block: int = 1) -> Tensor:
    """Zeros, laid out like the parameter, and paged and sharded if that is."""
    layout = torch.empty(shape_of(parameter, block), dtype=dtype, device="meta")
    if is_sharded(parameter):
        if block > 1 and not has_blocks_in_rows(parameter, block):
            raise ConfigError(f"{name} has a value for each block, and so cannot be sharded.")
        local = new_state(local_of(parameter), name, dtype, block)
        return sharded_like(local, parameter, layout if block > 1 else None)
    if not is_paged(parameter):
        like = parameter if block == 1 else layout
        return torch.zeros_like(like, dtype=dtype, device=parameter.device, requires_grad=False)
    if block == 1 and is_dense(parameter):
        layout = layout.as_strided(parameter.shape, parameter.stride())
    return zeros_for(parameter, layout, f"{name} of", name)


def new_array(parameter: Tensor, array: Array) -> Tensor:
    return new_state(parameter, array.name, getattr(torch, array.dtype), array.block)


def widened(tensor: Tensor, role: str) -> Tensor:
    """Its values in fp32, paged if it is."""
    if tensor.is_sparse:
        return tensor.float()
    return new_state(tensor, role, torch.float32).copy_(tensor)
