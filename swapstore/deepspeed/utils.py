"""Small names from `deepspeed.utils` and its neighbours."""

import logging
import resource
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from swapstore.distributed.launching import global_rank
from swapstore.distributed.units import LEAF
from swapstore.engine.schedules import CURVES
from swapstore.engine.weights import copies_of
from swapstore.errors import ConfigError
from swapstore.log import announce
from swapstore.sizes import KIB, format_size

# Not our own logger: transformers sets this one's level to its own.
logger = logging.getLogger("DeepSpeed")

VALID_LR_SCHEDULES = list(CURVES)


def log_dist(message: str, ranks: Iterable[int] | None = None, level: int = logging.INFO) -> None:
    if {-1, global_rank()} & set(ranks or ()):
        logger.log(level, "[Rank %d] %s", global_rank(), message)


def see_memory_usage(message: str, force: bool = False) -> None:
    if force and not global_rank():
        ram = format_size(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB)
        gpu = format_size(torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0)
        announce(f"{message}: peak RAM {ram}, peak GPU memory {gpu}")


def clone_tensors_for_torch_save(item: Any, device: object = None) -> Any:
    """Paged tensors are copied within their store."""
    if isinstance(item, Mapping) and all(isinstance(value, Tensor) for value in item.values()):
        return copies_of(item)
    return tree_map_only(Tensor, lambda tensor: copies_of({"": tensor})[""], item)


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """On ranks each of those modules is gathered whole, whichever of its children run."""
    return _mark(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark(model, leaf_module_classes, False, raise_if_not_found)


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(vars(model).get(LEAF))


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return list(filter(z3_leaf_module, model.modules()))


def _mark(
    model: nn.Module, classes: Iterable[type | str], is_leaf: bool, must_exist: bool
) -> list[nn.Module]:
    classes = list(classes)

    def matches(module: nn.Module) -> bool:
        kinds = type(module).__mro__
        names = [name for c in kinds for name in (c.__name__, f"{c.__module__}.{c.__qualname__}")]
        return any(wanted in (*kinds, *names) for wanted in classes)

    found = list(filter(matches, model.modules()))
    if must_exist and not found:
        raise ConfigError(f"The model has no module of {classes}.")
    for module in found:
        setattr(module, LEAF, is_leaf)
    return found
