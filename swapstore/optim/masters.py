"""Steps any torch optimizer on fp32 masters of its 16-bit weights, as ours do by themselves.

For the length of a step the masters take the weights' places in the optimizer. Between steps each
is part of its weight's state, so checkpoints keep it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from swapstore.kernels.arrays import MASTERS
from swapstore.optim.state import FULL_MASTER, dtype_name, widened
from swapstore.paging.gradients import scale_gradient, split_factors
from swapstore.paging.layouts import tiles_of
from swapstore.paging.patches.unfinished import unfinished_steps
from swapstore.paging.shards import local_of, sharded_like


def step_on_masters(optimizer: Optimizer) -> None:
    """The gradients' pending factors are applied in fp32, where nothing underflows."""
    places: list[tuple[list[Tensor], int, Tensor, Tensor]] = []
    try:
        with torch.no_grad():
            for parameters in (group["params"] for group in optimizer.param_groups):
                for index, weight in enumerate(parameters):
                    if weight.grad is not None and dtype_name(weight) in MASTERS:
                        master = _master_for(weight, optimizer.state[weight])
                        master.grad = _widened_gradient(weight.grad)
                        places.append((parameters, index, weight, master))
                        parameters[index] = master
                        optimizer.state[master] = optimizer.state.pop(weight)
                        del optimizer.state[master][FULL_MASTER]  # empty at a first step
        optimizer.step()
        unfinished_steps.add(optimizer)
        with torch.no_grad():
            for _, _, weight, master in places:
                weight.copy_(master)
        unfinished_steps.discard(optimizer)
    finally:
        for parameters, index, weight, master in places:
            parameters[index] = weight
            master.grad = None
            optimizer.state[weight] = optimizer.state.pop(master, {}) | {
                FULL_MASTER: master.detach()
            }


def _master_for(weight: Tensor, state: dict[str, Any]) -> Tensor:
    for name, value in state.items():
        # Made by the optimizer's constructor, or rounded by its `load_state_dict`.
        if isinstance(value, Tensor) and value.dtype == weight.dtype:
            state[name] = widened(value, name)
    master: Tensor | None = state.get(FULL_MASTER)
    if master is None or (master.shape, master.device) != (weight.shape, weight.device):
        master = state[FULL_MASTER] = widened(weight, FULL_MASTER)
    else:
        exact = local_of(master)
        for tile in tiles_of(exact):  # where the user has edited the weight, that wins
            values = local_of(weight)[tile]
            exact[tile] = torch.where(exact[tile].to(weight.dtype) == values, exact[tile], values)
    return master.detach().requires_grad_()


def _widened_gradient(gradient: Tensor) -> Tensor:
    with split_factors([gradient]) as [(values, factor)]:
        wide = widened(sharded_like(values, gradient), "gradients")
    if factor != 1:
        scale_gradient(wide, factor)
    return wide
