"""Sums of squares, computed on the device, and fetched together when the first is needed."""

import threading
from weakref import WeakSet

import torch
from torch import Tensor

from swapstore import internals
from swapstore.paging.device.backend import Backend


class LateSums:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.unfetched: WeakSet[LateSum] = WeakSet()
        self.lock = threading.Lock()

    def of(self, values: Tensor) -> "LateSum":
        late = LateSum(self, torch.linalg.vector_norm(values, dtype=torch.float32))
        with self.lock:
            self.unfetched.add(late)
        return late

    def fetch(self, wanted: "LateSum") -> None:
        with self.lock:
            if wanted.value is not None:
                return
            # In backward, waiting for the newest would leave the device with nothing queued.
            lates = [wanted] if internals.in_backward() else list(self.unfetched)
            norms = self.backend.fetch([s.norm for s in lates], [s.computed for s in lates])
            for late, norm in zip(lates, norms, strict=True):
                late.value = norm * norm
            self.unfetched.difference_update(lates)


class LateSum:
    def __init__(self, sums: LateSums, norm: Tensor) -> None:
        self.norm = norm
        self.computed = sums.backend.record()
        self.value: float | None = None
        self._sums = sums

    def __float__(self) -> float:
        if self.value is None:
            self._sums.fetch(self)
        assert self.value is not None
        return self.value
