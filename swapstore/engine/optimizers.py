"""Optimizers by a config's name for them."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field
from torch.optim import Optimizer

from swapstore.engine.arguments import Rate, check_names, find_name, parameters_of, validate
from swapstore.errors import ConfigError
from swapstore.optim import Adam, AdamW, Lion

# DeepSpeed's Muon is not torch's, and LBFGS needs a closure, which an engine cannot give it.
_TORCH: dict[str, Any] = {
    name: cls
    for name, cls in vars(torch.optim).items()
    if inspect.isclass(cls) and name not in ("Optimizer", "Muon", "LBFGS")
}

Beta = Annotated[float, Field(ge=0, lt=1)]


class _AdamParams(BaseModel):
    lr: Rate = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Rate = 1e-8
    weight_decay: Rate = 0.0
    amsgrad: bool = False
    maximize: bool = False
    adam_w_mode: bool = True  # so DeepSpeed's "Adam" decays like AdamW
    bias_correction: Literal[True] = True
    fp32_optimizer_states: bool = True  # see `Config.state_choice`
    # These choose among implementations. The first also brings torch's default decay.
    torch_adam: bool = False
    foreach: bool = False
    fused: bool = False
    set_grad_none: bool = True


class _LionParams(BaseModel):
    """The defaults are DeepSpeed's, and not those of `swapstore.Lion`."""

    lr: Rate = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    weight_decay: Rate = 0.0
    fp32_optimizer_states: bool = True
    set_grad_none: bool = True


_OURS: dict[str, type[BaseModel]] = {"Adam": _AdamParams, "AdamW": _AdamParams, "Lion": _LionParams}


def proper_name(given: object) -> str:
    return find_name(given, _TORCH | _OURS)


def check(name: str, params: Mapping[str, Any]) -> None:
    """Raises ValueError."""
    if "max_grad_norm" in params:
        raise ValueError("set gradient_clipping instead of optimizer.params.max_grad_norm")
    if model := _OURS.get(name):
        check_names(params, dict.fromkeys(model.model_fields, False), "optimizer.params", name)
        validate(model, params, "optimizer.params")
    else:
        check_names(params, parameters_of(_TORCH[name]), "optimizer.params", name)


def from_config(name: str, params: Mapping[str, Any], parameters: Iterable[Any]) -> Optimizer:
    try:
        if name not in _OURS:
            # Configs hold lists for tuples, and whole numbers where torch insists on floats.
            options = {
                key: tuple(map(float, value)) if isinstance(value, list) else value
                for key, value in params.items()
            }
            optimizer: Optimizer = _TORCH[name](parameters, **options)
            return optimizer
        if name == "Lion":
            lion = _LionParams(**params)
            return Lion(parameters, lion.lr, lion.betas, lion.weight_decay)
        adam = _AdamParams(**params)
        decoupled = name == "AdamW" or adam.adam_w_mode
        decay = adam.weight_decay
        if decoupled and adam.torch_adam and "weight_decay" not in params:
            decay = 0.01
        return (AdamW if decoupled else Adam)(
            parameters, adam.lr, adam.betas, adam.eps, decay, adam.amsgrad, maximize=adam.maximize
        )
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The config's optimizer {name} cannot be made: {error}.") from error
