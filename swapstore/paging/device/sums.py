"""Sums of squares, computed on the device, and fetched together when the first is needed."""

import threading
from weakref import WeakSet

import torch
from torch import Tensor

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

    def fetch(self) -> None:
        with self.lock:
            if not (lates := list(self.unfetched)):
                return
            for late in lates:
                self.backend.wait(late.computed)
            norms = torch.stack([late.norm for late in lates]).tolist()
            for late, norm in zip(lates, norms, strict=True):
                late.value = norm * norm
            self.unfetched.clear()


class LateSum:
    def __init__(self, sums: LateSums, norm: Tensor) -> None:
        self.norm = norm
        self.computed = sums.backend.record()
        self.value: float | None = None
        self._sums = sums

    def __float__(self) -> float:
        if self.value is None:
            self._sums.fetch()
        assert self.value is not None
        return self.value
