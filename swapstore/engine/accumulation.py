"""Keeps an engine's gradients right while they add up over micro-batches.

Between backward passes every `p.grad` has its true size. The loss scale is put on for a pass and
taken off after it, for all engines alike, since one's loss may reach another's model. On a paged
gradient that is only a note, so nothing moves and nothing underflows.

What earlier micro-batches left is *held* away from `p.grad`, as in DeepSpeed, whose scripts may
call `zero_grad` before each micro-batch.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar
from weakref import WeakSet

import torch
from torch import Tensor

from swapstore.paging.gradients import scale_gradient

_IS_SHARE = "_is_share_of_batch"  # a gradient without it came from a loss's own `backward`


class Accumulator:
    _all: ClassVar[WeakSet["Accumulator"]] = WeakSet()
    _scale: ClassVar[float | None] = None  # of the backward pass that is open

    def __init__(self, parameters: Callable[[], list[Tensor]], micro_batches: int) -> None:
        self.micro_batches = micro_batches
        self._parameters = parameters
        self._held: dict[Tensor, Tensor] = {}
        self._all.add(self)

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def open(self, scale: float) -> None:
        """For a backward pass from a loss that is a micro-batch's share, times `scale`."""
        self.close()
        for each in self._all:
            each._take_share()
        self.restore()
        _multiply((p for each in self._all for p in each._parameters()), scale)
        Accumulator._scale = scale

    @classmethod
    def close(cls) -> None:
        scale, Accumulator._scale = cls._scale, None
        if scale is None:
            return
        _multiply((p for each in cls._all for p in each._parameters()), 1 / scale)
        for each in cls._all:
            each._mark()

    def restore(self) -> None:
        """Puts all of the batch's gradients so far in `p.grad`."""
        self.close()
        self._take_share()
        held, self._held = self._held, {}
        with torch.no_grad():
            for parameter, gradient in held.items():
                parameter.grad = (
                    gradient if parameter.grad is None else gradient.add_(parameter.grad)
                )

    def hold(self) -> None:
        self.restore()
        for parameter in self._parameters():
            if parameter.grad is not None:
                self._held[parameter], parameter.grad = parameter.grad, None

    def adopt(self, scale: float) -> None:
        """Makes the loaded gradients, which are `scale` times too large, the batch's so far."""
        self._held = {}
        _multiply(self._parameters(), 1 / scale)
        self._mark()
        self.hold()

    @contextlib.contextmanager
    def scaled(self, scale: float) -> Iterator[None]:
        """The whole batch's gradients are in `p.grad`, as backward made them."""
        self.restore()
        _multiply(self._parameters(), scale)
        try:
            yield
        finally:
            _multiply(self._parameters(), 1 / scale)

    def _take_share(self) -> None:
        if self.micro_batches > 1:
            whole = (p for p in self._parameters() if not hasattr(p.grad, _IS_SHARE))
            _multiply(whole, 1 / self.micro_batches)
            self._mark()

    def _mark(self) -> None:
        for parameter in self._parameters() if self.micro_batches > 1 else ():
            if parameter.grad is not None:
                setattr(parameter.grad, _IS_SHARE, True)


def _multiply(parameters: Iterable[Tensor], factor: float) -> None:
    for parameter in dict.fromkeys(parameters) if factor != 1 else ():
        if parameter.grad is not None:
            scale_gradient(parameter.grad, factor)
