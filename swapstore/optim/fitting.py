"""Fits a parameter's state to its rule's arrays: before each update, and when it is loaded."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from swapstore.kernels.arrays import MOMENTS, Array
from swapstore.optim.compact import (
    check_codes,
    coded_moments,
    converted_master,
    master_array_in,
    recode,
)
from swapstore.optim.state import (
    FINGERPRINT,
    FULL_MASTER,
    MASTER_NAMES,
    State,
    dtype_name,
    has_blocks_in_rows,
    new_array,
    shape_of,
)
from swapstore.paging import is_paged
from swapstore.paging.shards import is_sharded, local_of, own_part


class Donated(dict[str, Any]):
    """A parameter's loaded state, whose tensors the optimizer may keep instead of copying."""


def complete_state(parameter: Tensor, state: State, arrays: Sequence[Array]) -> list[Tensor]:
    """Returns the local tensors, after making those that are missing or in another form."""
    if any(array.name not in state for array in arrays):
        for array in arrays_in(parameter, state, arrays):
            _check_shape(parameter, state.get(array.name), array)
        check_codes(parameter, state)
        recode(parameter, state, arrays)
    tensors, place = [], _place_of(parameter)
    for array in arrays:
        name, dtype, value = array.name, getattr(torch, array.dtype), state.get(array.name)
        _check_shape(parameter, value, array)
        if name in MASTER_NAMES and (value is None or value.dtype != dtype):
            master = converted_master(parameter, state, array)
            for other in MASTER_NAMES:
                state.pop(other, None)
            state[name] = master
        elif value is None or value.dtype != dtype or _place_of(value) != place:
            fresh = new_array(parameter, array)
            state[name] = fresh if value is None else fresh.copy_(own_part(value, fresh))
        tensors.append(local_of(state[name]))
    return tensors


def arrays_in(parameter: Tensor, state: Mapping[str, Any], wanted: Sequence[Array]) -> list[Array]:
    """The `wanted` arrays in the form that the state has, which may be another `state_bits`'."""
    arrays = {array.name: array for array in wanted if array.name not in MASTER_NAMES}
    for moment in MOMENTS:
        if moment in coded_moments(state) and moment.name in arrays:
            del arrays[moment.name]
            arrays |= {array.name: array for array in moment.coded}
        elif moment.name in state and moment.coded[0].name in arrays:
            arrays = {name: array for name, array in arrays.items() if array not in moment.coded}
            is_narrow = getattr(state[moment.name], "dtype", None) == torch.bfloat16
            arrays[moment.name] = moment.plain("bfloat16" if is_narrow else "float32")
    master = master_array_in(state, dtype_name(parameter))
    return [*arrays.values(), master] if master else [*arrays.values()]


def adopt_state(
    parameter: Tensor, state: State, wanted: Sequence[Array], index: object
) -> tuple[dict[str, Tensor], State]:
    """Splits a loaded state into our own copies of its tensors, and the rest. A master keeps its
    form until the next update, since its weight may not be loaded yet."""
    check_codes(parameter, state)
    rest = {name: value for name, value in state.items() if name not in MASTER_NAMES}
    tensors = {FINGERPRINT: rest.pop(FINGERPRINT)} if FINGERPRINT in rest else {}
    rest.pop(FULL_MASTER, None)
    with torch.no_grad():
        for array in arrays_in(parameter, state, wanted):
            if (value := rest.pop(array.name, state.get(array.name))) is None:
                continue
            if value.shape != shape_of(parameter, array.block):
                raise ValueError(
                    f"The loaded {array.name} of parameter {index} has shape "
                    f"{tuple(value.shape)}, and the parameter {tuple(parameter.shape)}."
                )
            tensors[array.name] = _adopted(parameter, value, array, isinstance(state, Donated))
        recode(parameter, tensors, wanted)
    return tensors, rest


def _adopted(parameter: Tensor, value: Tensor, array: Array, is_donated: bool) -> Tensor:
    if value.is_sparse:  # as torch's SGD makes from sparse gradients
        value, is_donated = value.to_dense(), False
    if is_donated and dtype_name(value) == array.dtype and value.device == parameter.device:
        return value
    if array.block > 1 and is_sharded(parameter) and not has_blocks_in_rows(parameter, array.block):
        return value  # it is about to be decoded
    own = new_array(parameter, array)
    return own.copy_(own_part(value, own))


def _place_of(tensor: Tensor) -> tuple[object, ...]:
    local = local_of(tensor)
    return local is tensor, is_paged(local), tensor.device


def _check_shape(parameter: Tensor, value: Tensor | None, array: Array) -> None:
    if value is not None and value.shape != shape_of(parameter, array.block):
        raise RuntimeError(
            f"{array.name} has shape {tuple(value.shape)}, unlike its parameter's "
            f"{tuple(parameter.shape)}. After resizing a parameter, make a new optimizer."
        )
