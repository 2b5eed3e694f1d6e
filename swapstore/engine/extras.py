"""Checks the `extra` that an engine or a Trainer saved, before the load changes anything.

`Mismatch` means that it is another kind of run's, and ValueError that no run saved such a thing.
"""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from swapstore.checkpoint.targets import Mismatch
from swapstore.engine.schedules import Schedule

Rules = Mapping[str, Callable[[Any], bool]]


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and abs(int(value)) < 1 << 63


def _is_count(value: Any) -> bool:
    return _is_whole(value) and value >= 0


def _is_scale(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf and 1 / float(value) < math.inf


def _is_dict(value: Any) -> bool:
    return isinstance(value, dict)


_ENGINE: Rules = {
    "micro_steps": _is_count,
    "global_steps": _is_count,
    "global_samples": _is_count,
    "skipped_steps": _is_count,
    "gradient_scale": _is_scale,
    "scheduler_kind": lambda value: isinstance(value, str),
    "scheduler": lambda value: True,
}
_SCALER: Rules = {"scale": _is_scale, "tolerance": _is_whole, "good_steps": _is_count}
# What torch's schedulers cannot do without. Their other keys vary with torch's version.
_TORCH_NEEDS = ("last_epoch", "base_lrs", "lr_lambdas", "_schedulers")
_KINDS: dict[str, Any] = {
    "a number": Real | Tensor,
    "text": str,
    "a list": list | tuple,
    "a dictionary": dict,
}


def check_engines(scheduler: Any, extra: Any) -> None:
    """Checks an engine's `extra`. `scheduler` is None if none is to be loaded."""
    if not (isinstance(extra, dict) and extra.keys() == {"engine", "client_state"}):
        raise Mismatch("no engine saved it. Load it with swapstore.load_checkpoint")
    _require(extra, {"engine": _is_dict, "client_state": _is_dict})
    _require(state := extra["engine"], _ENGINE)
    _check_scaler(state)
    if scheduler is not None:
        advice = "Pass load_lr_scheduler_states=False"
        if state["scheduler_kind"] != type(scheduler).__name__:
            raise Mismatch(f"it was saved with another scheduler. {advice}")
        _check_scheduler(scheduler, state["scheduler"], advice)


def check_trainers(scheduler: Any, extra: Any) -> None:
    if not (isinstance(extra, dict) and "scheduler" in extra):
        raise Mismatch("no Trainer saved it")
    _check_scaler(extra)
    _check_scheduler(scheduler, extra["scheduler"], "Resume with the scheduler that it had")


def _require(state: dict[str, Any], rules: Rules) -> None:
    for name, is_valid in rules.items():
        if name not in state:
            raise ValueError(f"the run's {name} is missing")
        if not is_valid(state[name]):
            raise ValueError(f"the run's {name} cannot be {state[name]!r:.60}")


def _check_scaler(state: dict[str, Any]) -> None:
    _require(state, {"loss_scaler": _is_dict})
    if state["loss_scaler"]:  # a fixed scale saves nothing
        _require(state["loss_scaler"], _SCALER)


def _check_scheduler(scheduler: Any, saved: Any, advice: str) -> None:
    try:
        _compare_scheduler(scheduler, saved)
    except Mismatch as problem:
        raise Mismatch(f"{problem}. {advice}") from None


def _compare_scheduler(scheduler: Any, saved: Any) -> None:
    """Compares saved state with the present one, since `load_state_dict` takes anything."""
    present = scheduler.state_dict()
    is_stock = type(scheduler).__module__ == LRScheduler.__module__
    _compare(saved, present, "the scheduler's state", may_be_unset=not is_stock)
    if not isinstance(present, dict):
        return
    if not isinstance(saved, dict):
        raise Mismatch("it holds no state for the scheduler")
    is_torchs = isinstance(scheduler, LRScheduler)
    for key in (key for key in present if key in _TORCH_NEEDS or not is_torchs):
        if key not in saved:
            raise Mismatch(f"the scheduler's state has no {key}")
        if is_torchs:
            _compare(saved[key], present[key], f"the scheduler's {key}", may_be_unset=False)
        if is_torchs and isinstance(present[key], list) and len(saved[key]) != len(present[key]):
            raise Mismatch(f"the scheduler's {key} has another length")
    if isinstance(scheduler, Schedule):
        _require(saved, {"last_batch_iteration": _is_whole})
    if is_torchs:
        for key in saved.keys() - present.keys():  # each becomes an attribute
            if not isinstance(key, str) or key == "optimizer" or hasattr(type(scheduler), key):
                raise Mismatch(f"the scheduler's state has a stray {key!r:.60}")
    if is_stock and "_schedulers" in present:
        for pair in zip(scheduler._schedulers, saved["_schedulers"], strict=True):
            _compare_scheduler(*pair)


def _compare(saved: Any, present: Any, name: str, may_be_unset: bool) -> None:
    theirs, ours = _kind(saved), _kind(present)
    if theirs != ours and ours and (theirs or not may_be_unset):
        raise Mismatch(f"{name} should be {ours}, not {saved!r:.60}")
    if theirs == ours == "a dictionary":
        for key in present.keys() & saved.keys():
            _compare(saved[key], present[key], f"the scheduler's {key}", may_be_unset)
    elif theirs == ours == "a list":
        for item, like in zip(saved, present, strict=False):
            _compare(item, like, f"an item of {name}", may_be_unset)


def _kind(value: Any) -> str | None:
    return next((name for name, kind in _KINDS.items() if isinstance(value, kind)), None)
