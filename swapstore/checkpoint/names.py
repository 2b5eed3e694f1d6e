"""Names as the bare model has them, so that its weights load with or without its wrappers."""

import re
from typing import Any

from torch import nn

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
    items = model.state_dict(keep_vars=True).items()
    return {bare(name): value for name, value in items if with_frozen or not is_frozen(value)}


def is_frozen(value: object) -> bool:
    return isinstance(value, nn.Parameter) and not value.requires_grad


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {bare(name): parameter for name, parameter in model.named_parameters()}
