"""Brings a run across from DeepSpeed: the rest of its checkpoint, in the form of our `extra`."""

from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from swapstore.checkpoint.loading import Missing
from swapstore.checkpoint.zero import ZeroCheckpoint, load_zero
from swapstore.engine import extras
from swapstore.log import announce


def load_run(
    path: Path,
    model: nn.Module,
    optimizer: Optimizer | None,
    scheduler: Any,
    missing: Missing,
    accumulation: int = 1,
    scheduler_state: Any = None,
) -> Any:
    """`scheduler_state` is for a scheduler that the engine did not have, and so did not save."""

    def describe(saved: ZeroCheckpoint, groups: list[int]) -> Any:
        run = saved.run
        schedule = run.get("lr_scheduler") or scheduler_state
        if isinstance(scheduler, LRScheduler) and groups:
            schedule = _regrouped(schedule, len(saved.groups), groups)
        state = {
            "global_steps": run["global_steps"],
            "micro_steps": run["global_steps"] * accumulation,
            "global_samples": run.get("global_samples", 0),
            "skipped_steps": run["skipped_steps"],
            "scheduler": schedule,
            "scheduler_kind": type(scheduler).__name__,
            "loss_scaler": _scaler(saved.loss_scaler),
            "gradient_scale": 1.0,
        }
        extra = {"engine": state, "client_state": saved.client_state}
        extras.check_engines(scheduler, extra)
        return extra

    extra = load_zero(path, model, optimizer, missing, describe)
    announce(f"swapstore: loaded DeepSpeed's checkpoint {str(path)!r}")
    return extra


def _scaler(saved: dict[str, Any]) -> dict[str, Any]:
    if "cur_iter" not in saved:  # a fixed scale
        return {}
    good_steps = saved["cur_iter"] - saved["last_overflow_iter"] - 1
    scale, tolerance = float(saved["cur_scale"]), saved["cur_hysteresis"]
    return {"scale": scale, "tolerance": tolerance, "good_steps": good_steps}


def _regrouped(state: Any, count: int, groups: list[int]) -> Any:
    """torch's schedulers keep lists with an item for each group, and ours may be other groups."""
    if not isinstance(state, dict):
        return state
    regrouped = dict(state)
    for key, value in state.items():
        if key == "_schedulers":
            regrouped[key] = [_regrouped(inner, count, groups) for inner in value]
        elif isinstance(value, list) and len(value) == count and key != "_milestones":
            regrouped[key] = [value[group] for group in groups]
    return regrouped
