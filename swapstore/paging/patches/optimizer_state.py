"""Pages the state of torch's optimizers that was not made from a paged tensor during a step.

That is state which was loaded, made in a constructor, or made before the model was paged. No
operation on a paged tensor produces it, so dispatch cannot, and it is collected before each step.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from swapstore import internals
from swapstore.paging.layouts import span_bytes
from swapstore.paging.patches.unfinished import unfinished_steps
from swapstore.paging.shards import local_of
from swapstore.paging.tensor import PagedTensor, can_be_paged, is_paged, page_copy
from swapstore.store import signals


@functools.cache
def hook_optimizers() -> None:
    register_optimizer_step_pre_hook(_begin_step)  # type: ignore[no-untyped-call,unused-ignore]
    register_optimizer_step_post_hook(_end_step)  # type: ignore[no-untyped-call,unused-ignore]


@internals.never_compiled
def _end_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    unfinished_steps.discard(optimizer)
    if not torch.compiler.is_compiling():
        signals.Postponed(sys._getframe(1)).end()


@internals.never_compiled
def _begin_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        return
    signals.Postponed(sys._getframe(1)).begin()  # torch's wrapper, which calls both hooks
    if not getattr(optimizer, "_pages_own_state", False):
        _page_state(optimizer)
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        unfinished_steps.add(optimizer, unless_unchanged=has_closure)


def _page_state(optimizer: torch.optim.Optimizer) -> None:
    # A wrapper around another optimizer may have no state of its own.
    for parameter, state in vars(optimizer).get("state", {}).items():
        if is_paged(weight := local_of(parameter)) and isinstance(state, dict):
            for value in map(local_of, state.values()):
                if type(value) is Tensor and _can_move(value, weight):
                    _page_in_place(value, weight)


def _can_move(value: Tensor, parameter: Tensor) -> bool:
    return (
        value.dim() > 0
        and value.numel() == parameter.numel()
        and can_be_paged(value)
        and not (value.requires_grad or value.is_inference())
        and not (value.is_cpu and value.is_shared())  # on a GPU it always says so
        and not internals.shares_storage(value)  # its views would stop following it
    )


def _page_in_place(value: Tensor, parameter: PagedTensor) -> None:
    """The loaded state_dict holds the same object, and would otherwise keep the memory."""
    storage = parameter._storage.derive(span_bytes(value), "state of", "state", device=value.device)
    with torch.inference_mode(False):
        paged = page_copy(value, storage)
        internals.become(value, paged, type(paged))
    assert is_paged(value)
    value._storage = storage
