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

from swapstore.errors import ConfigError, SwapError, first_few
from swapstore.paging import watch_of
from swapstore.paging.gradients import split_factors
from swapstore.paging.norms import square_sum, start_square_sum
from swapstore.paging.patches.unfinished import unfinished_steps
from swapstore.paging.reads import Watch
from swapstore.paging.shards import groups_sharing, is_sharded, local_of, with_padding
from swapstore.store import signals

if TYPE_CHECKING:
    from swapstore.optim.base import RuleOptimizer, Work

Group = dict[str, Any]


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
        self._settings = _settings_of(optimizer)
        self._watches: list[Watch] = []
        self._skipped: list[str] = []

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

    __del__ = end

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
        _by_age[optimizer] = None

    def is_last_pass(self, otherwise: bool) -> bool:
        """Whether the pass makes the batch's last gradients, as far as the loop's owner knows."""
        ask = self.ask_owner() if self.ask_owner else None
        return ask() if ask else otherwise

    def reset(self) -> None:
        if self.step:
            self.step.end()
        self.step = None


_by_age: WeakKeyDictionary[RuleOptimizer, None] = WeakKeyDictionary()


def newest_first() -> Iterator[RuleOptimizer]:
    return reversed(list(_by_age))


def applied_squares(parameters: Iterable[Tensor]) -> list[Squares]:
    """Of the gradients that backward has applied and dropped, in steps that have not ended."""
    steps = [step for each in newest_first() if (step := each._in_backward.step)]
    dropped = (p for p in parameters if p.grad is None) if steps else ()
    found = (next((step.applied[p] for step in steps if p in step.applied), None) for p in dropped)
    return [squares for squares in found if squares is not None]


def check_no_clipping(max_norm: float | None, setting: str) -> None:
    if max_norm and float(max_norm) != math.inf:
        raise ConfigError(
            f"update_in_backward cannot go with {setting}={max_norm}: it updates weights before "
            "the global norm is known. Turn one of them off."
        )


def second_backward() -> SwapError:
    return SwapError(
        "With update_in_backward, each backward pass updates the weights, so step() has to come "
        "before the next. To accumulate gradients, use swapstore.interleave or an engine."
    )


def _settings_of(optimizer: RuleOptimizer) -> list[dict[str, Any]]:
    return [
        vars(optimizer._rule_for("float32", group, 1, -1 if group.get("maximize") else 1))
        for group in optimizer.param_groups
    ]
