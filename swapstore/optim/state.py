"""A parameter's Adam state: its moments, and the fp32 master of a 16-bit weight.

An fp32 weight is its own master. An fp16 weight has a whole one beside it. A bf16 weight is the
upper half of its master, so only the lower half, the *remainder*, is stored.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from swapstore.paging import is_paged, zeros_for
from swapstore.paging.layouts import Tile
from swapstore.paging.shards import (
    is_sharded,
    local_of,
    sharded_like,
)

MOMENTS = ("exp_avg", "exp_avg_sq")
MAXIMUM = "max_exp_avg_sq"
MASTERS = {
    torch.bfloat16: ("master_remainder", torch.int16),
    torch.float16: ("master", torch.float32),
}


class Donated(dict[str, Any]):
    """A parameter's loaded state, whose tensors the optimizer may keep instead of copying."""


def master_of(weight: Tensor, state: Mapping[str, Any], tile: Tile) -> Tensor:
    """Part of the weight, as exactly as it is known. This follows `native/adam/formats.h`."""
    values = weight[tile]
    name, dtype = MASTERS.get(weight.dtype, ("", None))
    if name not in state or state[name].dtype != dtype:
        return values
    master, values = state[name][tile], values.float()
    if weight.dtype == torch.bfloat16:
        master = (values.view(torch.int32) + master).view(torch.float32)
        return torch.where(master.isnan(), values, master)
    return torch.where(
        master.half().view(torch.int16) == weight[tile].view(torch.int16), master, values
    )


def state_dtypes(parameter: Tensor, amsgrad: bool) -> dict[str, torch.dtype]:
    """The state's tensors, in the kernel's order."""
    moment = torch.promote_types(parameter.dtype, torch.float32)
    dtypes = dict.fromkeys(MOMENTS, moment)
    if parameter.dtype in MASTERS:
        dtypes.update([MASTERS[parameter.dtype]])
    return dtypes | ({MAXIMUM: moment} if amsgrad else {})


def new_state(parameter: Tensor, name: str, dtype: torch.dtype) -> Tensor:
    """Zeros, laid out like the parameter, and paged if that is."""
    if is_sharded(parameter):
        return sharded_like(new_state(local_of(parameter), name, dtype), parameter)
    if not is_paged(parameter):
        return torch.zeros_like(parameter, dtype=dtype, requires_grad=False)
    return zeros_for(parameter, dtype, f"{name} of", name)


def complete_state(parameter: Tensor, state: dict[str, Any], amsgrad: bool) -> list[Tensor]:
    """Returns the local tensors, after making those that are missing or of another dtype."""
    if "step" not in state:
        state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
    tensors = []
    for name, dtype in state_dtypes(parameter, amsgrad).items():
        value = state.get(name)
        if value is not None and value.shape != parameter.shape:
            raise RuntimeError(
                f"{name} has shape {tuple(value.shape)}, unlike its parameter's "
                f"{tuple(parameter.shape)}. After resizing a parameter, make a new optimizer."
            )
        place = is_paged(local_of(parameter)), parameter.device, dtype
        if value is None or place != (is_paged(local_of(value)), value.device, value.dtype):
            state[name] = new_state(parameter, name, dtype)
            # A master that another optimizer has cast is no longer one. Zeros say "as the weight".
            if value is not None and (value.dtype == dtype or name.endswith(("avg", "sq"))):
                state[name].copy_(value)
        tensors.append(local_of(state[name]))
    return tensors
