"""A parameter's optimizer state: a tensor for each of the arrays that its rule describes."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from swapstore.errors import ConfigError
from swapstore.kernels.rules import MASTERS, Array
from swapstore.paging import is_paged, paged_zeros, zeros_for
from swapstore.paging.layouts import Tile
from swapstore.paging.shards import is_sharded, local_of, own_part, sharded_like

MASTER_NAMES = {array.name for array in MASTERS.values()}
FINGERPRINT = "master_fingerprint"  # only in saved state; see `remainders`


class Donated(dict[str, Any]):
    """A parameter's loaded state, whose tensors the optimizer may keep instead of copying."""


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def master_of(weight: Tensor, state: Mapping[str, Any], tile: Tile) -> Tensor:
    """A tile of the weight, as exactly as it is known. This follows `native/adam/formats.h`."""
    values = weight[tile]
    array = MASTERS.get(dtype_name(weight))
    if not (array and array.name in state and dtype_name(state[array.name]) == array.dtype):
        return values
    master, values = state[array.name][tile], values.float()
    if weight.dtype == torch.bfloat16:
        master = (values.view(torch.int32) + master).view(torch.float32)
        return torch.where(master.isnan(), values, master)
    return torch.where(
        master.half().view(torch.int16) == weight[tile].view(torch.int16), master, values
    )


def shape_of(array: Array, parameter: Tensor) -> tuple[int, ...]:
    return tuple(parameter.shape) if array.block == 1 else (array.length(parameter.numel()),)


def new_state(parameter: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    """Zeros, laid out like the parameter, and paged if that is."""
    if is_sharded(parameter):
        return sharded_like(new_state(local_of(parameter), name, dtype), parameter)
    if not is_paged(parameter):
        return torch.zeros_like(parameter, dtype=dtype, requires_grad=False)
    return zeros_for(parameter, dtype, f"{name} of", name)


def widened(tensor: Tensor, role: str) -> Tensor:
    """Its values in fp32, paged if it is."""
    if tensor.is_sparse:
        return tensor.float()
    return new_state(tensor, role, torch.float32).copy_(tensor)


def _new_array(parameter: Tensor, array: Array) -> Tensor:
    dtype = getattr(torch, array.dtype)
    if array.block == 1:
        return new_state(parameter, array.name, dtype)
    if is_sharded(parameter):
        raise ConfigError(f"{array.name} has a value for each block, and so cannot be sharded.")
    layout = torch.empty(shape_of(array, parameter), dtype=dtype, device="meta")
    if is_paged(parameter):
        return paged_zeros(parameter, layout, f"{array.name} of", array.name)
    return torch.zeros_like(layout, device=parameter.device)


def complete_state(
    parameter: Tensor, state: dict[str, Any], arrays: Iterable[Array]
) -> list[Tensor]:
    """Returns the local tensors, after making those that are missing or of another dtype."""
    tensors = []
    for array in arrays:
        name, dtype, value = array.name, getattr(torch, array.dtype), state.get(array.name)
        if value is not None and value.shape != shape_of(array, parameter):
            raise RuntimeError(
                f"{name} has shape {tuple(value.shape)}, unlike its parameter's "
                f"{tuple(parameter.shape)}. After resizing a parameter, make a new optimizer."
            )
        place = is_paged(local_of(parameter)), parameter.device, dtype
        if value is None or place != (is_paged(local_of(value)), value.device, value.dtype):
            state[name] = _new_array(parameter, array)
            # A master that another optimizer has cast is no longer one. Zeros say "as the weight".
            if value is not None and (value.dtype == dtype or name not in MASTER_NAMES):
                state[name].copy_(value)
        tensors.append(local_of(state[name]))
    return tensors


def adopt_state(
    parameter: Tensor, state: dict[str, Any], arrays: Iterable[Array], index: object
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Splits a loaded state into our own copies of its tensors, and the rest."""
    rest = {name: value for name, value in state.items() if name not in MASTER_NAMES}
    tensors = {FINGERPRINT: rest.pop(FINGERPRINT)} if FINGERPRINT in rest else {}
    for array in arrays:
        name, dtype = array.name, getattr(torch, array.dtype)
        value = rest.pop(name, state.get(name))
        if value is None or (name in MASTER_NAMES and value.dtype != dtype):
            continue
        if value.shape != shape_of(array, parameter):
            raise ValueError(
                f"The loaded {name} of parameter {index} has shape {tuple(value.shape)}, "
                f"and the parameter {tuple(parameter.shape)}."
            )
        if isinstance(state, Donated) and value.dtype == dtype and value.device == parameter.device:
            tensors[name] = value
            continue
        with torch.no_grad():
            tensors[name] = _new_array(parameter, array).copy_(own_part(value, parameter))
    return tensors, rest
