"""The threads and buffers that move a checkpoint's chunks, and the progress that they make.

A signal handler can raise between any two lines of the calling thread. So the threads share with it
only simple queues and locks, which such an exception cannot leave locked, as it can a `Future`.
"""

import contextlib
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from torch import Tensor

from swapstore.errors import BudgetError, ConfigError, StorageError, SwapError
from swapstore.sizes import MIB
from swapstore.store.arena import Arena
from swapstore.threads import start_thread

Item = TypeVar("Item")
Result = TypeVar("Result")

_Outcome = SimpleQueue[tuple[Any, BaseException | None]]

_BUFFER_BYTES = 32 * MIB  # in all: enough requests in flight to keep a drive busy
_MAX_THREADS = 8
_REFRESH_SECONDS = 0.1
_NO_MEMORY = re.compile("can't allocate memory|not enough memory|bad_alloc")  # torch's, zstd's


class ChunkWorkers:
    """A thread for each buffer. Until they start, and once they stop, the caller does the work."""

    def __init__(self, buffers: list[Tensor], advance: Callable[[int], None]) -> None:
        self.advance = advance
        self._buffers = buffers
        self._busy = [threading.Lock() for _ in buffers]
        self._tasks: SimpleQueue[tuple[Callable[..., Any], Any, _Outcome] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._is_running = False

    def start(self) -> None:
        self._is_running = True
        try:
            for pair in zip(self._buffers, self._busy, strict=True):
                self._threads.append(start_thread(self._serve, *pair, name="swapstore-checkpoint"))
        except StorageError:
            self.stop()  # the process is at a limit, and the work needs what the others have taken

    def stop(self) -> None:
        """Ends the threads, despite further interrupts: none may go on with a closed file."""
        interrupt = None
        while True:
            try:
                self._is_running = False
                self._tasks.put(None)
                for busy in self._busy:
                    with busy:
                        pass
                break
            except BaseException as error:
                interrupt = error
        while self._threads:
            self._threads.pop().join()
        if interrupt:
            raise interrupt

    def map(
        self, work: Callable[[Item, Tensor], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Runs `work(item, buffer)` a few items ahead, and yields the results in order."""
        if not self._is_running:
            yield from (work(item, self._buffers[0]) for item in items)
            return
        running: deque[_Outcome] = deque()
        for item in items:
            running.append(SimpleQueue())
            self._tasks.put((work, item, running[-1]))
            if len(running) >= len(self._buffers) + 2:
                yield _result_of(running.popleft())
        while running:
            yield _result_of(running.popleft())

    def _serve(self, buffer: Tensor, busy: threading.Lock) -> None:
        while task := self._tasks.get():
            work, item, outcome = task
            with busy:
                try:
                    if self._is_running:
                        outcome.put((work(item, buffer), None))
                except BaseException as error:
                    outcome.put((None, error))
        self._tasks.put(None)


def _result_of(outcome: _Outcome) -> Any:
    result, error = outcome.get()
    if error:
        raise error
    return result


@contextlib.contextmanager
def working(label: str, total: int, chunk_bytes: int, copying: bool) -> Iterator[ChunkWorkers]:
    """Yields workers with a progress bar. None is still at work once this ends, however it ends.

    With `copying`, each thread makes up to two more copies of its chunk, so there are fewer.
    """
    count = min(_MAX_THREADS, max(2, _BUFFER_BYTES // chunk_bytes))
    if copying:
        count = min(count, torch.get_num_threads() + 1)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # the threads do not share the caller's stream
    arena = _arena_for(count, chunk_bytes)
    try:
        with torch.inference_mode(False):
            buffers = list(torch.frombuffer(arena.memory, dtype=torch.uint8).split(chunk_bytes))
        with _progress(label, total) as advance:
            workers = ChunkWorkers(buffers, advance)
            try:
                if len(buffers) > 1:
                    workers.start()
                yield workers
            finally:
                workers.stop()
    finally:
        arena.release()


@contextlib.contextmanager
def needing_memory(purpose: str) -> Iterator[None]:
    """Turns a failed allocation into a `BudgetError`."""
    try:
        yield
    except Exception as error:
        failed = isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))
        if isinstance(error, SwapError) or not failed:
            raise
        refusal = BudgetError(
            f"There is not enough memory to {purpose}. Raise this process's limit "
            "(`ulimit -v`), or lower host_memory."
        )
        for note in getattr(error, "__notes__", ()):
            refusal.add_note(note)
        raise refusal from error


def _arena_for(count: int, chunk_bytes: int) -> Arena:
    for size in (count * chunk_bytes, chunk_bytes):
        with contextlib.suppress(ConfigError):
            return Arena(size)
    raise MemoryError


@contextlib.contextmanager
def _progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,  # which would need a thread
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task, shown = bar.add_task(label, total=total), time.monotonic()

        def advance(count: int) -> None:
            nonlocal shown
            bar.advance(task, count)
            if time.monotonic() - shown > _REFRESH_SECONDS:
                shown = time.monotonic()
                bar.refresh()

        yield advance
