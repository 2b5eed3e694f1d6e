"""Gives each call random generators of its own, so that taking turns cannot change what it draws.

A call's seeds are drawn from the caller's generators, in the calls' order. If no call uses a
generator, the caller's is put back as it was, and so ends as the plain loop would leave it.
"""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from swapstore.checkpoint.randomness import before_capture

_SEEDS = 1 << 32
States = list[Any]


class _Kind(NamedTuple):
    get: Callable[[], Any]  # a state that `==` can compare
    put: Callable[[Any], object]
    draw: Callable[[], int]
    seed: Callable[[int], object]


def _of_torch(generator: torch.Generator) -> _Kind:
    def draw() -> int:
        if generator.device.type == "cpu":
            return int(torch.randint(_SEEDS, (), generator=generator, device="cpu"))
        # Drawing on a GPU would wait for it. Its generator is a counter, which goes in fours.
        generator.set_offset(offset := generator.get_offset() + 4)
        return random.Random(f"{generator.initial_seed()} {offset}").randrange(_SEEDS)

    return _Kind(
        lambda: bytearray(generator.get_state().numpy()),
        lambda state: generator.set_state(torch.frombuffer(state, dtype=torch.uint8)),
        draw,
        generator.manual_seed,
    )


def _numpy_state() -> tuple[Any, ...]:
    name, keys, *rest = np.random.get_state()
    return name, keys.tobytes(), *rest  # type: ignore[attr-defined]


def _put_numpy_state(state: tuple[Any, ...]) -> None:
    name, keys, position, has_normal, normal = state
    np.random.set_state((name, np.frombuffer(keys, np.uint32), position, has_normal, normal))


def _kinds() -> list[_Kind]:
    kinds = [
        _of_torch(torch.default_generator),
        _Kind(random.getstate, random.setstate, lambda: random.randrange(_SEEDS), random.seed),
        _Kind(
            _numpy_state,
            _put_numpy_state,
            lambda: np.random.randint(_SEEDS),
            np.random.seed,
        ),
    ]
    if torch.cuda.is_initialized():
        kinds.append(_of_torch(torch.cuda.default_generators[torch.cuda.current_device()]))
    return kinds


class Generators:
    """For `count` calls."""

    def __init__(self, count: int) -> None:
        self._kinds = _kinds()
        self._before = self.capture()
        self._seeds: list[list[int]] = []
        self._callers: list[States] = []  # the caller's states after each call
        for _ in range(count):
            self._seeds.append([kind.draw() for kind in self._kinds])
            self._callers.append(self.capture())
        self._fresh: dict[int, States] = {}  # of the calls that have generators of their own
        self._is_used = [False] * len(self._kinds)

    def capture(self) -> States:
        return [kind.get() for kind in self._kinds]

    def restore(self, states: States) -> None:
        for kind, state in zip(self._kinds, states, strict=True):
            kind.put(state)

    @contextlib.contextmanager
    def of_call(self, index: int) -> Iterator[None]:
        for kind, seed in zip(self._kinds, self._seeds[index], strict=True):
            kind.seed(seed)
        self._fresh[index] = self.capture()
        token = before_capture.set(lambda: self._end(index))
        try:
            yield
        finally:
            before_capture.reset(token)
            self._end(index)

    def _end(self, index: int) -> None:
        """Makes the global generators the caller's, as they are after that call. Once."""
        if fresh := self._fresh.pop(index, None):
            pairs = zip(self._is_used, fresh, self.capture(), strict=True)
            self._is_used = [is_used or old != new for is_used, old, new in pairs]
            choices = zip(self._is_used, self._callers[index], self._before, strict=True)
            self.restore([after if is_used else before for is_used, after, before in choices])
