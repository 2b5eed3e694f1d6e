"""The store's one lock, and the only place where a thread waits.

All bookkeeping happens inside the monitor, on whichever thread is using the store. A helper thread
steps in only while nobody is, such as during a long operation, to keep the drives busy.
"""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from types import TracebackType
from typing import Any

from swapstore.aio import Pipeline
from swapstore.errors import StorageError, SwapError
from swapstore.store import signals
from swapstore.threads import start_thread

_WAIT_MS = 50  # between chances for Python to handle signals
_TICK_SECONDS = 0.003


class _ThisThread(threading.local):
    is_background = False  # it works ahead of need, so its waits are no stalls


this_thread = _ThisThread()


class Monitor:
    def __init__(self, pipeline: Pipeline, advance: Callable[[], None]) -> None:
        self.closed_because: str | None = None
        self.stall_seconds = 0.0
        # Finalizers may run anywhere, even inside the monitor, so they only leave notes here.
        self.chores: deque[tuple[Callable[[Any], None], object]] = deque()
        self._pipeline = pipeline
        self._advance = advance
        # Never taken twice. It knows its owner without a gap in which a signal could arrive.
        self._lock = threading.RLock()
        self.is_mine = self._lock._is_owned  # type: ignore[attr-defined]
        self._visited = False
        self._waiters = 0
        self._safe_error: BaseException | None = None
        self._busy = threading.Event()
        self._helper = start_thread(self._help, name="swapstore-helper")
        signals.install()

    def __enter__(self) -> None:
        self.raise_if_closed()
        if self.is_mine():
            raise SwapError(signals.REENTERED)
        signals.atomic.__enter__()
        try:
            self._lock.acquire()
            self._catch_up()
        except BaseException as error:
            (self if self.is_mine() else signals.atomic).__exit__(type(error), error, None)
            raise

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error and not isinstance(error, SwapError) and error is not self._safe_error:
            self.closed_because = self.closed_because or (
                f"its bookkeeping was cut short by {error!r}. Resume from a checkpoint"
            )
        self._safe_error = None
        if self._pipeline.running and not self._busy.is_set():
            self._busy.set()
        self._lock.release()
        signals.atomic.__exit__(None, None, None)

    def raise_if_closed(self) -> None:
        if self.closed_because:
            raise StorageError(f"This store cannot be used: {self.closed_because}.")

    def wait(self) -> None:
        """Leaves the monitor until a job finishes or `notify` is called, or for a moment."""
        self._advance()
        seen, started = self._pipeline.seen, time.perf_counter()
        self._waiters += 1
        try:
            self._lock.release()
            signals.while_waiting()
            with stall_label():
                self._pipeline.wait(seen, _WAIT_MS)
            self._lock.acquire()
        except BaseException as error:
            if not self.is_mine():
                self._lock.acquire()
            self._safe_error = error
            raise
        finally:
            self._waiters -= 1
            if not this_thread.is_background:
                self.stall_seconds += time.perf_counter() - started
        self._catch_up()

    def notify(self) -> None:
        if self._waiters:
            self._pipeline.wake()

    def close(self, release: Callable[[], None], first: Callable[[], None]) -> None:
        """Calls `release` with nobody inside. Those who wait raise, and `first` may join them."""
        self.closed_because = "it is closed"
        # The garbage collector can get here from inside the monitor, or on the helper.
        if self.is_mine() or threading.current_thread() is self._helper:
            threading.Thread(target=self.close, args=(release, first)).start()
            return
        first()
        # A third Ctrl-C can strand the lock, and closing must still work.
        locked = self._lock.acquire(timeout=10)
        try:
            self._busy.set()  # under the lock, or the helper could clear it and sleep for ever
            release()
        finally:
            if locked:
                self._lock.release()
        self._helper.join(timeout=10)

    def _catch_up(self) -> None:
        self.raise_if_closed()
        self._visited = True
        chores = self.chores
        while chores:
            chore, argument = chores.popleft()
            chore(argument)
        self._pipeline.reap()

    def _help(self) -> None:
        with contextlib.suppress(StorageError):
            while self._busy.wait() and not self.closed_because:
                self._visited = False
                time.sleep(_TICK_SECONDS)
                news = self._pipeline.counters.events != self._pipeline.seen
                if self._visited or self._waiters or (self._pipeline.running and not news):
                    continue
                with self:
                    self._advance()
                    if not self._pipeline.running:
                        self._busy.clear()


def stall_label() -> contextlib.AbstractContextManager[object]:
    """Shows a wait in torch's profiler. The service has no torch, and does not import it."""
    torch = sys.modules.get("torch")
    if torch and hasattr(torch, "profiler") and torch._C._autograd._profiler_enabled():
        return torch.profiler.record_function("swapstore::stall")  # type: ignore[no-any-return]
    return contextlib.nullcontext()
