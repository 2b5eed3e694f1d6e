"""`safe_get_*` and `safe_set_*`: a parameter's master, gradient and state, as fp32 copies.

All ranks call the *full* ones. A *local* part is this rank's rows, flattened.
"""

import torch
from torch import Tensor
from torch.optim import Optimizer

from swapstore.engine.engine import optimizer_of
from swapstore.errors import ConfigError
from swapstore.optim import exact
from swapstore.paging.shards import is_sharded, local_of, rows_of, sharded_like
from swapstore.training.accumulation import gradient_so_far


def safe_get_local_fp32_param(param: Tensor) -> Tensor:
    return _flat(exact.weight_of(optimizer_of(param), param))


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    gradient = gradient_so_far(param)
    return None if gradient is None else _flat(gradient)


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    state = exact.state_of(_stepping(param), param, optim_state_key)
    return None if state is None else _flat(state)


@torch.no_grad()
def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    exact.set_weight(optimizer_of(param), param, _shaped(value, param))


@torch.no_grad()
def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    if (gradient := gradient_so_far(param)) is None:
        raise ConfigError("The parameter has no gradient. Set one between backward and step.")
    local_of(gradient).copy_(_shaped(value, param))


@torch.no_grad()
def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    exact.set_state(_stepping(param), param, optim_state_key, _shaped(value, param))


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    return _whole(safe_get_local_fp32_param(param), param)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    return _whole(safe_get_local_grad(param), param)


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return _whole(safe_get_local_optimizer_state(param, optim_state_key), param)


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    safe_set_local_fp32_param(param, _own_rows(value, param))


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    safe_set_local_grad(param, _own_rows(value, param))


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    safe_set_local_optimizer_state(param, _own_rows(value, param), optim_state_key)


def _stepping(parameter: Tensor) -> Optimizer:
    if (optimizer := optimizer_of(parameter)) is None:
        raise ConfigError("The parameter has no optimizer state, since no engine trains it.")
    return optimizer


def _flat(tensor: Tensor) -> Tensor:
    local = local_of(tensor).detach()
    return torch.empty(local.shape, dtype=torch.float32, device=local.device).copy_(local).view(-1)


def _shaped(value: Tensor, parameter: Tensor) -> Tensor:
    local = local_of(parameter)
    if value.numel() != local.numel():
        raise ConfigError(f"The value has {value.numel()} elements, and not {local.numel()}.")
    return value.reshape(local.shape).to(local.device)


def _whole(flat: Tensor | None, parameter: Tensor) -> Tensor | None:
    if flat is None:
        return None
    part = sharded_like(flat.view(local_of(parameter).shape), parameter)
    return part.full_tensor() if is_sharded(part) else part  # type: ignore[attr-defined]


def _own_rows(value: Tensor, parameter: Tensor) -> Tensor:
    if not is_sharded(parameter):
        return value
    first, end, _ = rows_of(parameter, "The parameter")
    return value.reshape(parameter.shape)[first:end]
