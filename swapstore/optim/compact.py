"""Which width a parameter's state gets, and converting state from one width to another."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from swapstore import kernels
from swapstore.errors import ConfigError
from swapstore.kernels.arrays import (
    BLOCK,
    MASTERS,
    MOMENTS,
    SHORT_REMAINDER,
    STATE_BITS,
    Array,
    Moment,
)
from swapstore.optim.state import (
    State,
    dtype_name,
    has_blocks_in_rows,
    new_array,
    new_state,
    shape_of,
)
from swapstore.paging.layouts import CPU, Tile, flat_ranges, tiles_of
from swapstore.paging.shards import is_sharded, local_of, rows_of

_LEAST_CODED = 4096  # elements. Norms and biases would save nothing, and matter more than most.


def check_state_bits(bits: object) -> None:
    if type(bits) is not int or bits not in STATE_BITS:
        raise ConfigError(f"state_bits={bits!r} is not 32, 16 or 8.")


def bits_for(parameter: Tensor, wanted: int) -> int:
    if wanted != 8:
        return wanted
    if parameter.numel() < _LEAST_CODED:
        return 32
    # Blocks follow the rows' order, which a checkpoint keeps, and must not span two ranks.
    in_one_rank = not is_sharded(parameter) or has_blocks_in_rows(parameter, BLOCK)
    return 8 if in_one_rank and local_of(parameter).is_contiguous() else 16


def master_array_in(state: Mapping[str, Any], dtype: str) -> Array | None:
    """A master that another optimizer has cast is no longer one."""
    for array in (MASTERS[dtype], SHORT_REMAINDER) if dtype in MASTERS else ():
        value = state.get(array.name)
        if isinstance(value, Tensor) and dtype_name(value) == array.dtype:
            return array
    return None


def master_of(weight: Tensor, state: Mapping[str, Any], tile: Tile) -> Tensor:
    """A tile of the weight, as exactly as it is known. This follows `native/kernels/tiles.h`."""
    halves = weight[tile]
    if not (array := master_array_in(state, dtype_name(weight))):
        return halves
    rest, values = local_of(state[array.name])[tile], halves.float()
    if weight.dtype == torch.bfloat16:
        low = rest.int() * 256 if array is SHORT_REMAINDER else rest
        master = (values.view(torch.int32) + low).view(torch.float32)
        return torch.where(master.isnan(), values, master)
    if array is SHORT_REMAINDER:
        return values + rest * _unit_of(values)
    return torch.where(rest.half().view(torch.int16) == halves.view(torch.int16), rest, values)


def converted_master(parameter: Tensor, state: State, array: Array) -> Tensor:
    """The state's master as `array`. Zeros say "as the weight"."""
    result, weight = new_array(parameter, array), local_of(parameter)
    for tile in tiles_of(weight, 4) if master_array_in(state, dtype_name(weight)) else ():
        rest, values = master_of(weight, state, tile), weight[tile].float()
        if weight.dtype == torch.bfloat16:
            rest = rest.view(torch.int32) - values.view(torch.int32)
            rest = rest / 256 if array is SHORT_REMAINDER else rest
        elif array is SHORT_REMAINDER:
            rest = ((rest - values) / _unit_of(values)).nan_to_num(0)
        else:  # a tie that rounded to another weight would look like an edit
            rest = torch.where(rest.half() == values, rest, rest.nextafter(values))
        local_of(result)[tile] = rest.round().clamp(-128, 127) if array is SHORT_REMAINDER else rest
    return result


def coded_moments(state: Mapping[str, Any]) -> list[Moment]:
    return [moment for moment in MOMENTS if any(array.name in state for array in moment.coded)]


def check_codes(parameter: Tensor, state: Mapping[str, Any]) -> None:
    """Raises ValueError unless each coded moment is whole. The kernels read it on trust."""
    for moment in coded_moments(state):
        if moment.name in state:
            raise ValueError(f"The optimizer's state has {moment.name} both as codes and as values")
        for array in moment.coded:
            if not isinstance(value := state.get(array.name), Tensor):
                raise ValueError(f"The optimizer's state lacks {array.name}")
            shape = shape_of(parameter, array.block)
            if (dtype_name(value), value.shape) != (array.dtype, shape) or value.is_sparse:
                raise ValueError(
                    f"The optimizer's {array.name} is {value.dtype} {tuple(value.shape)}, where "
                    f"its parameter needs a dense torch.{array.dtype} {shape}"
                )


def recode(parameter: Tensor, state: State, wanted: Collection[Array]) -> None:
    """Converts moments to codes or from them, where the other form is `wanted`."""
    dtypes = {array.name: getattr(torch, array.dtype) for array in wanted}
    for moment in MOMENTS:
        codes, scales = (array.name for array in moment.coded)
        if codes in dtypes and isinstance(state.get(moment.name), Tensor):
            state[codes], state[scales] = _encoded(parameter, moment, state[moment.name])
            del state[moment.name]
        elif moment.name in dtypes and codes in state:
            values = new_state(parameter, moment.name, dtypes[moment.name])
            state[moment.name] = _decode(values, moment, state[codes], state[scales])
            del state[codes], state[scales]


def _encoded(parameter: Tensor, moment: Moment, values: Tensor) -> list[Tensor]:
    arrays = [new_array(parameter, array) for array in moment.coded]
    values, codes, scales = (local_of(tensor).reshape(-1) for tensor in (values, *arrays))
    for first, end in flat_ranges(len(values)):
        blocks = slice(first // BLOCK, -(-end // BLOCK))
        parts = [_host_copy(part) for part in (values[first:end].float(), codes[first:end])]
        parts.append(_host_copy(scales[blocks]))
        wide, narrow, scale = (part.data_ptr() for part in parts)
        kernels.recode(wide, narrow, scale, end - first, moment.is_square, True)
        codes[first:end], scales[blocks] = parts[1:]
    return arrays


def _decode(values: Tensor, moment: Moment, codes: Tensor, scales: Tensor) -> Tensor:
    place = 0
    if is_sharded(codes) and not is_sharded(scales):  # saved by one process, with blocks over rows
        place = rows_of(codes, moment.name).first * math.prod(codes.shape[1:])
    codes, scales = local_of(codes), local_of(scales).reshape(-1)
    for tile in tiles_of(torch.empty(codes.shape, device="meta")) if codes.numel() else ():
        shape, skipped = codes[tile].shape, place % BLOCK
        part = torch.nn.functional.pad(_host_copy(codes[tile]).view(-1), (skipped, 0))
        end = place + shape.numel()
        own_scales = _host_copy(scales[place // BLOCK : -(-end // BLOCK)])
        wide = torch.empty(len(part), dtype=torch.float32, device=CPU)
        addresses = wide.data_ptr(), part.data_ptr(), own_scales.data_ptr()
        kernels.recode(*addresses, len(part), moment.is_square, False)
        local_of(values)[tile], place = wide[skipped:].view(shape), end
    return values


def _host_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU).copy_(tensor)


def _unit_of(values: Tensor) -> Tensor:
    """A 256th of fp16's last place, at each value."""
    return (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(2**-14, 2**16) / 2**18
