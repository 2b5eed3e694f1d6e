"""The two ways in which paging reaches into any of torch's optimizers.

- State that `step` or `load_state_dict` makes from a paged tensor is paged by dispatch, which asks
  `internals.making_training_state`.
- Global hooks run around each step. They page all other state, such as a constructor's, defer
  signal handlers, and note a step that was cut short.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from swapstore import internals
from swapstore.paging import device
from swapstore.paging.layouts import span_bytes
from swapstore.paging.patches.guards import holds_paged
from swapstore.paging.patches.unfinished import unfinished_steps
from swapstore.paging.shards import local_of
from swapstore.paging.tensor import PagedTensor, TiledTensor, can_be_paged, is_paged, page_copy
from swapstore.patching import Function, Patch
from swapstore.store import signals

_module: Any = sys.modules["torch.optim.optimizer"]  # which its package hides


def _register_hooks() -> None:
    _module.register_optimizer_step_pre_hook(_begin_step)
    _module.register_optimizer_step_post_hook(_end_step)


def _page_new_state() -> None:
    internals.makes_training_state(_module.Optimizer.profile_hook_step(lambda: None))
    internals.makes_training_state(_module.Optimizer._process_value_according_to_param_policy)
    _module._foreach_supported_types.extend((PagedTensor, TiledTensor))


@internals.never_compiled
def _end_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    unfinished_steps.discard(optimizer)
    if not torch.compiler.is_compiling():
        device.end_step()
        signals.Postponed(sys._getframe(1)).end()


@internals.never_compiled
def _begin_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        return
    signals.Postponed(sys._getframe(1)).begin()  # torch's wrapper, which calls both hooks
    if not getattr(optimizer, "_pages_own_state", False):
        if _NEW_STATE.missing and holds_paged(optimizer):
            _NEW_STATE.require()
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


class _Key(tuple[torch.device, torch.dtype]):
    """A group's device and dtype, which other groups may have too."""

    __hash__, __eq__ = object.__hash__, object.__eq__


def _one_group_each(group: Function) -> Function:
    """A `foreach` optimizer makes several passes over a group, each of which would fetch it."""

    def regroup(lists: Any, with_indices: bool = False) -> Any:
        groups = group(lists, with_indices)
        if torch.compiler.is_compiling() or not holds_paged(*map(local_of, lists[0])):
            return groups
        parts = {}
        for key, (columns, indices) in groups.items():
            is_alone = [is_paged(local_of(weight)) for weight in columns[0]]
            rest = [row for row, alone in enumerate(is_alone) if not alone]
            for rows in [[row] for row, alone in enumerate(is_alone) if alone] + [rest] * bool(
                rest
            ):
                *own, places = ([c[row] for row in rows] if c else [] for c in (*columns, indices))
                parts[_Key(key)] = own, places
        return parts

    return regroup


_FOREACH = Patch(
    "`foreach` in optimizers and clipping",
    "A wrapper on how optimizers group tensors; paged ones join the types that clipping knows",
    "Each weight is fetched once for all of a step's passes, and clipping rounds as it would else.",
    wraps={"optim.Optimizer._group_tensors_by_device_and_dtype": _one_group_each},
    action=lambda: internals.allow_foreach(PagedTensor, TiledTensor),
    optional=True,
)
_NEW_STATE = Patch(
    "torch's own optimizers",
    "Paged tensors join the types that take the `foreach` path by default",
    "On a GPU they would else round differently from ordinary tensors.",
    module=_module.__name__,
    action=_page_new_state,
    needs=[
        "Optimizer.profile_hook_step",
        "Optimizer._process_value_according_to_param_policy",
        "_foreach_supported_types",
    ],
)
PATCHES = (
    _NEW_STATE,
    _FOREACH,
    Patch(
        "optimizer steps",
        "Global hooks before and after `step`",
        "They page state that is still in RAM, defer signals, and note a step that was cut short.",
        module=_module.__name__,
        action=_register_hooks,
        needs=["register_optimizer_step_pre_hook", "register_optimizer_step_post_hook"],
        refuses={"Optimizer.add_param_group|Optimizer.zero_grad": holds_paged},
    ),
)
