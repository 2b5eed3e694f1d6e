"""DeepSpeed's five learning-rate schedules, with its arguments and values, and torch's by name.

The engine advances a schedule after each update, so the first update uses the starting value.
"""

import inspect
import math
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import (
    BaseModel,
    BeforeValidator,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
)
from torch.optim import Optimizer

from swapstore.engine.arguments import check_names, find_name, parameters_of, validate
from swapstore.errors import ConfigError
from swapstore.log import logger, warn_once

PerGroup = NonNegativeFloat | list[NonNegativeFloat]
Changes = dict[str, Any]  # to a parameter group


class _Curve(BaseModel):
    last_batch_iteration: int = -1

    def at(self, iteration: int, group: int, initial_lr: float) -> Changes:
        """The group's settings after `iteration` + 1 updates."""
        raise NotImplementedError


class LRRangeTest(_Curve):
    lr_range_test_min_lr: PerGroup = 1e-3
    lr_range_test_step_size: PositiveFloat = 2000
    lr_range_test_step_rate: float = 1.0
    lr_range_test_staircase: bool = False

    def at(self, iteration: int, group: int, initial_lr: float) -> Changes:
        intervals = (iteration + 1) / self.lr_range_test_step_size
        if self.lr_range_test_staircase:
            intervals = math.floor(intervals)
        growth = 1 + self.lr_range_test_step_rate * intervals
        return {"lr": _of(self.lr_range_test_min_lr, group) * growth}


class OneCycle(_Curve):
    cycle_min_lr: PerGroup
    cycle_max_lr: PerGroup
    decay_lr_rate: float = 0
    cycle_first_step_size: PositiveFloat = 2000
    cycle_second_step_size: NonNegativeFloat | None = None
    cycle_first_stair_count: NonNegativeInt = 0
    cycle_second_stair_count: NonNegativeInt | None = None
    decay_step_size: NonNegativeFloat = 0
    cycle_momentum: bool = True
    cycle_min_mom: PerGroup = 0.8
    cycle_max_mom: PerGroup = 0.9
    decay_mom_rate: float = 0

    def at(self, iteration: int, group: int, initial_lr: float) -> Changes:
        low, high = _of(self.cycle_min_lr, group), _of(self.cycle_max_lr, group)
        least, most = _of(self.cycle_min_mom, group), _of(self.cycle_max_mom, group)
        rise, fall = self.cycle_first_step_size, self.cycle_second_step_size
        period = rise + (rise if fall is None else fall)
        if iteration < 0:
            lr, momentum = low, least
        elif iteration < period:
            height = self._height((iteration + 1) % period, rise, period)
            lr, momentum = low + (high - low) * height, most - (most - least) * height
        else:
            past = (iteration + 1 - period) / (self.decay_step_size or math.inf)
            lr = low / (1 + self.decay_lr_rate * past)
            momentum = most * (1 + self.decay_mom_rate * past)
        # DeepSpeed fixes the second beta while it cycles the first.
        return {"lr": lr, "betas": (momentum, 0.99)} if self.cycle_momentum else {"lr": lr}

    def _height(self, position: float, rise: float, period: float) -> float:
        stairs = self.cycle_first_stair_count
        distance, length = position, rise
        if position > rise:
            distance, length = period - position, period - rise
            if self.cycle_second_stair_count is not None:
                stairs = self.cycle_second_stair_count
        return math.floor(distance * stairs / length) / stairs if stairs else distance / length


class _Warmup(_Curve):
    warmup_num_steps: NonNegativeInt = 1000
    warmup_type: Annotated[Literal["log", "linear"], BeforeValidator(lambda v: str(v).lower())] = (
        "log"
    )

    @property
    def warm_at(self) -> int:
        return max(2, self.warmup_num_steps)

    def warmth(self, iteration: int) -> float:
        if not 0 <= iteration < self.warm_at:
            return float(iteration >= 0)
        if self.warmup_type == "log":
            return math.log(iteration + 1) / math.log(self.warm_at)
        return iteration / self.warm_at


class WarmupLR(_Warmup):
    warmup_min_lr: PerGroup = 0
    warmup_max_lr: PerGroup | None = None  # the optimizer's

    def at(self, iteration: int, group: int, initial_lr: float) -> Changes:
        low = _of(self.warmup_min_lr, group)
        high = initial_lr if self.warmup_max_lr is None else _of(self.warmup_max_lr, group)
        return {"lr": low + (high - low) * self.warmth(iteration)}


class WarmupDecayLR(WarmupLR):
    total_num_steps: NonNegativeFloat
    warmup_max_lr: PerGroup | None = 0.001

    def warmth(self, iteration: int) -> float:
        if iteration < self.warm_at or math.isinf(self.total_num_steps):
            return super().warmth(iteration)
        left = self.total_num_steps - iteration
        return max(0, left / max(1, self.total_num_steps - self.warm_at))


class WarmupCosineLR(_Warmup):
    total_num_steps: NonNegativeFloat
    warmup_min_ratio: float = 0
    cos_min_ratio: float = 0.0001

    def at(self, iteration: int, group: int, initial_lr: float) -> Changes:
        if iteration < 0:
            return {"lr": 0.0}
        floor, height = self.warmup_min_ratio, self.warmth(iteration)
        if iteration >= self.warm_at:
            progress = (iteration + 1 - self.warm_at) / max(1, self.total_num_steps - self.warm_at)
            floor, height = self.cos_min_ratio, (1 + math.cos(math.pi * min(1, progress))) / 2
        return {"lr": initial_lr * max(0, floor + (1 - floor) * height)}


class Schedule:
    """Moves an optimizer along a curve, with the methods of DeepSpeed's schedulers."""

    def __init__(self, optimizer: Optimizer, curve: _Curve) -> None:
        self.optimizer = optimizer
        self._curve = curve
        self._initial_lrs = [float(group["lr"]) for group in optimizer.param_groups]
        for name, value in curve:
            if isinstance(value, list) and len(value) != len(self._initial_lrs):
                raise ValueError(f"{name} needs a value for each of the optimizer's groups")
        self.step(curve.last_batch_iteration)

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        for group, changes in zip(self.optimizer.param_groups, self._changes(), strict=False):
            group.update({key: value for key, value in changes.items() if key in group})

    def get_lr(self) -> list[float]:
        return [changes["lr"] for changes in self._changes()]

    get_last_lr = get_lr

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.step(state_dict["last_batch_iteration"])

    def _changes(self) -> list[Changes]:
        iteration = self.last_batch_iteration
        return [self._curve.at(iteration, i, lr) for i, lr in enumerate(self._initial_lrs)]


CURVES: dict[str, type[_Curve]] = {
    curve.__name__: curve
    for curve in (LRRangeTest, OneCycle, WarmupLR, WarmupDecayLR, WarmupCosineLR)
}
# The others need functions, schedulers or a metric, which a config cannot give.
_UNNAMEABLE = "LRScheduler LambdaLR MultiplicativeLR SequentialLR ChainedScheduler"
_TORCH = {
    name: cls
    for name, cls in vars(torch.optim.lr_scheduler).items()
    if inspect.isclass(cls) and issubclass(cls, torch.optim.lr_scheduler.LRScheduler)
    if name not in (*_UNNAMEABLE.split(), "_LRScheduler", "ReduceLROnPlateau")
}
# Where "auto" does not mean the argument's own default.
_AUTO = {"warmup_max_lr": None, "total_num_steps": math.inf}


def proper_name(given: object) -> str:
    return find_name(given, [*CURVES, *_TORCH])


def check(name: str, params: Mapping[str, Any], auto: Collection[str]) -> None:
    """Raises ValueError unless the scheduler takes those parameters."""
    if name in _TORCH:
        check_names(params, parameters_of(_TORCH[name]), "scheduler.params", name)
    else:
        _curve(name, params, auto)


def from_config(
    name: str, params: Mapping[str, Any], auto: Collection[str], optimizer: Optimizer
) -> Any:
    if "total_num_steps" in auto:
        logger.warning(
            'scheduler.params.total_num_steps is "auto" and only a Trainer can fill it, so the '
            "learning rate will not decay. Give the number of steps."
        )
    try:
        if name in _TORCH:
            return _TORCH[name](optimizer, **params)
        return Schedule(optimizer, _curve(name, params, auto))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The config's scheduler {name} cannot be made: {error}.") from error


def advance(scheduler: Any, arguments: Mapping[str, Any], batch_size: int) -> None:
    """Steps a scheduler. As in DeepSpeed, one that lacks an argument gets the batch size."""
    if arguments or not _needs_argument(scheduler.step):
        scheduler.step(**arguments)
        return
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        warn_once(
            "ReduceLROnPlateau gets the batch size for its metric, as in DeepSpeed, so the rate "
            "will keep falling. Call engine.step(lr_kwargs={'metrics': value}), or step it "
            "yourself and keep it from initialize."
        )
    scheduler.step(batch_size)


def _needs_argument(step: Any) -> bool:
    """Whether `step()` lacks an argument. Trying it could raise a TypeError from inside."""
    try:
        inspect.signature(step).bind()
    except TypeError:
        return True
    return False


def _curve(name: str, params: Mapping[str, Any], auto: Collection[str]) -> _Curve:
    fields = CURVES[name].model_fields
    given = {key: _AUTO[key] for key in _AUTO if key in auto and key in fields} | dict(params)
    check_names(given, {k: f.is_required() for k, f in fields.items()}, "scheduler.params", name)
    return validate(CURVES[name], given, "scheduler.params")


def _of(values: float | list[float], group: int) -> float:
    return values[group] if isinstance(values, list) else values
