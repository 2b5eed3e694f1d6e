"""Names as the bare model has them, so that its weights load with or without its wrappers."""

import re

from torch import nn

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


def bare(name: str) -> str:
    """Without what `torch.compile` and activation checkpointing add to the layers they wrap."""
    return _WRAPPERS.sub("", name)


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {bare(name): parameter for name, parameter in model.named_parameters()}
