"""`update_in_backward`: the part of a step that backward does, and what it has to refuse.

`passes` decides when each weight's turn has come. Gradients that it leaves in `p.grad` are applied
by `step()` as usual, so holding one back is always safe.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary, WeakMethod

import torch
from torch import Tensor
from torch.optim import Optimizer

from swapstore.errors import ConfigError, SwapError, first_few
from swapstore.optim.state import new_state
from swapstore.paging import watch_of
from swapstore.paging.gradients import gradient_dtype, split_factors
from swapstore.paging.norms import square_sum, start_square_sum
from swapstore.paging.patches.unfinished import unfinished_steps
from swapstore.paging.reads import Watch
from swapstore.paging.shards import groups_sharing, is_sharded, local_of, with_padding
from swapstore.store import signals

if TYPE_CHECKING:
    from swapstore.optim.base import RuleOptimizer, Work

Group = dict[str, Any]

_SECONDS_TO_STEP = 5  # that signals wait after backward, since `step()` may never come
_KEEPING_OUT = (
    "To keep a pass from training these weights, give it `inputs=`, or turn `requires_grad` or "
    "`optimizer.update_in_backward` off for it."
)


class Squares(NamedTuple):
    """A gradient's share of the global norm."""

    total: float  # of this rank's part
    groups: tuple[Any, ...]  # of the ranks that have the other parts
    device: torch.device


def squares_of(gradients: Iterable[Tensor]) -> list[Squares]:
    pairs = [(gradient, with_padding(local_of(gradient))) for gradient in gradients]
    for _, part in pairs:
        start_square_sum(part)
    return [
        Squares(square_sum(part), groups_sharing(whole) if is_sharded(whole) else (), part.device)
        for whole, part in pairs
    ]


class EarlyStep:
    """One optimizer's step, from the first gradient that backward gives it until `step()`."""

    def __init__(self, optimizer: RuleOptimizer) -> None:
        self.applied: dict[Tensor, Squares] = {}
        self.has_failed = False
        self.spoilt: list[Tensor] = []  # with gradients that a resumed run must not add to
        self._settings = _settings_of(optimizer)
        self._watches: list[Watch] = []
        self._skipped: list[str] = []
        self._hold = signals.Hold()  # until the step is whole, nothing could be saved

    def apply(
        self, optimizer: RuleOptimizer, work: list[tuple[Tensor, Group, Tensor]], now: bool
    ) -> None:
        """Updates each parameter of its group by its gradient, unless that is not finite."""
        with signals.atomic, torch.no_grad():
            sums = squares_of(gradient for *_, gradient in work)
            kept: list[Work] = []
            with split_factors(gradient for *_, gradient in work) as pairs:
                for (parameter, group, _), pair, squares in zip(work, pairs, sums, strict=True):
                    if math.isfinite(squares.total):
                        kept.append((parameter, group, *pair))
                        continue
                    watch = watch_of(parameter)
                    self._skipped.append(watch.name if watch else f"{tuple(parameter.shape)}")
                    if is_sharded(parameter):  # the ranks have to count alike
                        kept.append((parameter, group, None, 0.0))
                optimizer._update(kept, now, is_first=not self.applied)
            unfinished_steps.add(optimizer)
            for (parameter, *_), squares in zip(work, sums, strict=True):
                self.applied[parameter] = squares
                if watch := watch_of(parameter):
                    watch.is_updated = True
                    self._watches.append(watch)

    def end_backward(self) -> None:
        self._hold.end_within(_SECONDS_TO_STEP)

    def fail(self, parameters: Iterable[Tensor]) -> None:
        self.has_failed, self.spoilt = True, list(parameters)
        self._hold.end()

    def raise_if_failed(self) -> None:
        if self.has_failed:
            raise SwapError(
                "A backward pass failed after update_in_backward had updated some of the weights. "
                "Load a checkpoint to go on."
            )

    def end(self) -> None:
        for watch in self._watches:
            watch.is_updated = False
        self._watches = []
        self._hold.end()

    def __del__(self) -> None:
        self.end()

    def report(self, optimizer: RuleOptimizer) -> None:
        """What `step()` has to say, once the step is whole."""
        if self._skipped:
            message = f"Skipping {first_few(self._skipped)}, whose gradient is not finite."
            warnings.warn(message, RuntimeWarning, stacklevel=6)
        for before, after in zip(self._settings, _settings_of(optimizer), strict=False):
            for name in (name for name in before if before[name] != after[name]):
                raise ConfigError(
                    f"The optimizer's {name} changed between backward and step(), too late for "
                    "update_in_backward. Change it before backward, or after step()."
                )


class InBackward:
    """What an optimizer keeps for the setting."""

    def __init__(self, optimizer: RuleOptimizer) -> None:
        self.step: EarlyStep | None = None
        self.ask_owner: WeakMethod[Callable[[], bool]] | None = None  # an engine's or a trainer's
        # After `zero_grad(set_to_none=False)`, the last step's parameters would have gradients.
        self.last_applied: set[Tensor] = set()
        self.zeroed: set[Tensor] = set()
        _by_age[optimizer] = None

    def is_last_pass(self) -> bool:
        """Whether the pass makes the batch's last gradients, as far as the loop's owner knows."""
        ask = self.ask_owner() if self.ask_owner else None
        return ask is None or ask()

    def raise_if_failed(self) -> None:
        if self.step:
            self.step.raise_if_failed()

    def zero_grad(self, set_to_none: bool) -> None:
        if self.step and self.step.applied and not self.step.has_failed:
            raise SwapError(
                "zero_grad() cannot discard gradients that update_in_backward has applied. Call "
                f"step() first. {_KEEPING_OUT}"
            )
        self.zeroed = set() if set_to_none else self.zeroed | self.last_applied
        self.last_applied = set()

    def restore_zeros(self) -> None:
        """For the parameters that got no gradient, which torch would update with a zero one."""
        for parameter in self.zeroed.difference(self.step.applied if self.step else ()):
            if parameter.grad is None:
                parameter.grad = new_state(parameter, "gradients", gradient_dtype(parameter))

    def reset(self) -> None:
        step, self.step = self.step, None
        if step:
            for parameter in step.spoilt:
                parameter.grad = None
            step.end()


_by_age: WeakKeyDictionary[RuleOptimizer, None] = WeakKeyDictionary()


def newest_first() -> Iterator[RuleOptimizer]:
    return reversed(list(_by_age))


def applied_squares(parameters: Iterable[Tensor]) -> list[Squares]:
    """Of the gradients that backward has applied and dropped, in steps that have not ended."""
    steps = [step for each in newest_first() if (step := each._in_backward.step)]
    dropped = (p for p in parameters if p.grad is None) if steps else ()
    found = (next((step.applied[p] for step in steps if p in step.applied), None) for p in dropped)
    return [squares for squares in found if squares is not None]


def _stepping(parameters: Iterable[Tensor]) -> list[RuleOptimizer]:
    """The optimizers that have updated any of them, in a step that has not ended."""
    steps = {each: step for each in newest_first() if (step := each._in_backward.step)}
    wanted = set(parameters) if steps else set()
    return [each for each, step in steps.items() if not wanted.isdisjoint(step.applied)]


def check_other_step(optimizer: Optimizer, *arguments: object) -> None:
    """Runs before every optimizer's step. A wrapper shares the groups of the one that it wraps."""
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    if any(other.param_groups is not optimizer.param_groups for other in _stepping(parameters)):
        raise SwapError(
            "Another optimizer, with update_in_backward, has applied these parameters' gradients. "
            "Set its `update_in_backward` to False before backward."
        )


def check_between_steps(parameters: Iterable[Tensor]) -> None:
    """Before weights are saved."""
    for optimizer in _stepping(parameters):
        optimizer._in_backward.raise_if_failed()
        raise SwapError(
            "Nothing was saved: with update_in_backward a step lasts from backward until step(). "
            "Save after that."
        )


def drop_steps(parameters: Iterable[Tensor]) -> None:
    """Before weights are loaded. The optimizers' own state stays among the `unfinished_steps`."""
    for optimizer in _stepping(parameters):
        optimizer._in_backward.reset()


def check_no_clipping(max_norm: float | None, setting: str) -> None:
    if max_norm and float(max_norm) != math.inf:
        raise ConfigError(
            f"update_in_backward cannot go with {setting}={max_norm}: it updates weights before "
            "the global norm is known. Turn one of them off."
        )


def second_backward() -> SwapError:
    return SwapError(
        "With update_in_backward, each backward pass updates the weights, so step() has to come "
        "before the next. To accumulate gradients, use swapstore.interleave or an engine, and "
        f"set an engine's accumulation boundary before backward. {_KEEPING_OUT}"
    )


def _settings_of(optimizer: RuleOptimizer) -> list[dict[str, Any]]:
    return [
        vars(optimizer._rule_for("float32", group, 1, -1 if group.get("maximize") else 1))
        for group in optimizer.param_groups
    ]
