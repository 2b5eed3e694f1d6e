"""All that the tier asks of an accelerator. The tests have a twin of it on the CPU.

Work is queued on *streams*, each in order, and runs later. The *current* stream is the one that the
calling thread computes on. An *event* completes when the work queued before it has.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor


class Event(Protocol):
    def synchronize(self) -> None:
        """Blocks the calling thread, without the GIL."""

    def query(self) -> bool:
        """Whether it has completed."""

    def elapsed_time(self, later: Any) -> float:
        """Milliseconds from one completed `timestamp` to another."""


class Backend(Protocol):
    device: torch.device

    def memory(self) -> tuple[int, int, int]:
        """Bytes in this process's tensors, free on the device, and on the device in all."""

    def peak_allocated(self) -> int:
        """The most that this process's tensors have taken."""

    def empty_cache(self) -> None:
        """Makes the memory free that torch keeps for later tensors."""

    def register(self, address: int, size: int) -> bool:
        """Lets copies go straight between that host memory and the device, if it can."""

    def unregister(self, address: int) -> None: ...

    def allocate(self, nbytes: int) -> tuple[Tensor, Event]:
        """New device memory, which earlier work may still be using until the event."""

    def release(self, memory: Tensor) -> None:
        """Frees memory that no copy is using. Kernels that were announced by `use` may be."""

    def use(self, memory: Tensor, writing: bool) -> None:
        """Announces that a kernel on the current stream is about to use the memory."""

    def record(self) -> Event:
        """Records an event on the current stream."""

    def timestamp(self) -> Event:
        """The same, for `elapsed_time`."""

    def wait(self, event: Event) -> None:
        """Holds back later work on the current stream, but not the calling thread."""

    def start_copying(self, uploading: bool) -> None:
        """Makes the calling thread one that only copies, in that direction."""

    def copy(self, target: Tensor, source: Tensor, uploading: bool, after: Event) -> Event:
        """Queues a copy on that thread's stream. Both sides must outlast it."""

    def fetch(self, scalars: Sequence[Tensor], computed: Sequence[Event]) -> list[float]:
        """Waits for those events, and for no later work."""

    def on_out_of_memory(self, observer: Callable[[], None]) -> None:
        """Calls it before any allocation on the device fails, ours or not."""
