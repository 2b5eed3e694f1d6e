"""Names as the bare model has them, so that its weights load with or without its wrappers."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from swapstore.paging.patches import quantized

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


def bare(name: str) -> str:
    """The name without what `torch.compile` and activation checkpointing add to it."""
    return _WRAPPERS.sub("", name)


def state_of(model: nn.Module, with_frozen: bool = True) -> dict[str, Any]:
    state = model.state_dict(keep_vars=True)
    return {bare(name): state[name] for name in state if with_frozen or not of_frozen(name, state)}


def of_frozen(name: str, state: Mapping[str, Any]) -> bool:
    """Whether that entry is a frozen weight, or the scales of one."""
    return is_frozen(state[name]) or quantized.is_part(name, state)


def is_frozen(value: object) -> bool:
    return isinstance(value, nn.Parameter) and not value.requires_grad


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {bare(name): parameter for name, parameter in model.named_parameters()}
