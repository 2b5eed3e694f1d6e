"""Counts the time for which the device has nothing to do, because of a copy.

The host runs ahead, so its own waits say little. Events on the device's clock stand before and
after each wait: the first is reached when the work before it ends, and the second when more can
start.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator

from swapstore.paging.device.backend import Backend, Event


class Stalls:
    """Use it under the tier's lock."""

    def __init__(self, backend: Backend, note: Callable[[float], None]) -> None:
        self._backend, self._note = backend, note
        self._uncounted: deque[tuple[Event, Event]] = deque()

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        start = self._backend.timestamp()
        yield
        self._uncounted.append((start, self._backend.timestamp()))
        self.count()

    def count(self) -> None:
        """Those that the device has got past."""
        while self._uncounted and self._uncounted[0][1].query():
            start, end = self._uncounted.popleft()
            self._note(start.elapsed_time(end) / 1000)
