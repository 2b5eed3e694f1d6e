"""Reads and sets a weight's master and its moments as fp32 values, in whatever form they are kept.

Values are this rank's rows. What is set takes the optimizer's own width at the next update.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from swapstore.errors import ConfigError
from swapstore.kernels.arrays import MASTERS, MOMENTS
from swapstore.optim.base import RuleOptimizer, standalone_state
from swapstore.optim.compact import master_of, recode
from swapstore.optim.state import FULL_MASTER, MASTER_NAMES, State, dtype_name, new_state
from swapstore.paging.layouts import Tile, tiles_of
from swapstore.paging.shards import local_of


def master_in(weight: Tensor, state: State) -> Tensor:
    """The weight as exactly as a saved state knows it."""
    weight = local_of(weight).detach()
    if (master := state.get(FULL_MASTER)) is not None:  # an edit of the weight wins
        return torch.where(local_of(master).to(weight.dtype) == weight, local_of(master), weight)
    return master_of(weight, state, (slice(None),) * weight.dim())


def weight_of(optimizer: Optimizer | None, parameter: Tensor) -> Tensor:
    return master_in(parameter, _saved_state(optimizer, parameter))


def state_of(optimizer: Optimizer, parameter: Tensor, name: str) -> Tensor | None:
    """None before the parameter's first update."""
    if not (state := dict(_saved_state(optimizer, parameter))):
        return None
    recode(parameter, state, [m.plain("float32") for m in MOMENTS if m.name == name])
    if not isinstance(value := state.get(name), Tensor) or value.shape != parameter.shape:
        raise ConfigError(f"{type(optimizer).__name__} keeps no {name!r} for each element.")
    return value


def set_state(optimizer: Optimizer, parameter: Tensor, name: str, values: Tensor) -> None:
    if state_of(optimizer, parameter, name) is None:
        raise ConfigError("The parameter has no optimizer state until its first update.")
    state = optimizer.state[parameter]
    for array in (array for moment in MOMENTS if moment.name == name for array in moment.coded):
        state.pop(array.name, None)
    state[name] = new_state(parameter, name, torch.promote_types(parameter.dtype, torch.float32))
    local_of(state[name]).copy_(values)


def set_weight(optimizer: Optimizer | None, parameter: Tensor, values: Tensor) -> None:
    if optimizer is not None and not optimizer.state.get(parameter):
        # torch's would take a master for a sign that they have made their state.
        optimizer = optimizer if isinstance(optimizer, RuleOptimizer) else None
    set_tiles(optimizer, parameter, ((tile, values[tile]) for tile in tiles_of(values)))


def set_tiles(
    optimizer: Optimizer | None, parameter: Tensor, tiles: Iterable[tuple[Tile, Tensor]]
) -> None:
    """Sets all of a weight. If it has 16 bits, the optimizer keeps what rounding drops."""
    weight, master = local_of(parameter).detach(), None
    if optimizer is not None and (array := MASTERS.get(dtype_name(parameter))):
        state, is_ours = optimizer.state[parameter], isinstance(optimizer, RuleOptimizer)
        for name in (*MASTER_NAMES, FULL_MASTER):
            state.pop(name, None)
        name, dtype = (array.name, array.dtype) if is_ours else (FULL_MASTER, "float32")
        state[name] = new_state(parameter, name, getattr(torch, dtype))
        master = local_of(state[name])
    for tile, values in tiles:
        weight[tile] = rounded = values.to(weight.device, weight.dtype)
        if master is not None:
            exact = values.to(weight.device, torch.float32)
            master[tile] = exact if master.is_floating_point() else _remainder(exact, rounded)
    if isinstance(optimizer, RuleOptimizer) and master is not None:
        optimizer._remainders.watch(parameter, optimizer.state[parameter])


def _remainder(exact: Tensor, rounded: Tensor) -> Tensor:
    """A tie that was rounded down is one more than int16 holds."""
    difference = exact.view(torch.int32) - rounded.float().view(torch.int32)
    return difference.clamp_(-(1 << 15), (1 << 15) - 1)


def _saved_state(optimizer: Optimizer | None, parameter: Tensor) -> State:
    if optimizer is None or parameter not in optimizer.state:
        return {}
    is_ours = isinstance(optimizer, RuleOptimizer)
    return standalone_state(optimizer, parameter) if is_ours else optimizer.state[parameter]  # type: ignore[arg-type]
