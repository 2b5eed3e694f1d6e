"""The threads and buffers that move a checkpoint's chunks, and the progress that they make."""

import contextlib
import queue
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from swapstore.sizes import MIB
from swapstore.store.arena import Arena

Item = TypeVar("Item")
Result = TypeVar("Result")

_BUFFER_BYTES = 32 * MIB  # in all: enough requests in flight to keep a drive busy
_MAX_THREADS = 8


class Crew:
    def __init__(
        self, threads: ThreadPoolExecutor, buffers: list[Tensor], advance: Callable[[int], None]
    ) -> None:
        self.advance = advance
        self._threads = threads
        self._window = len(buffers) + 2
        self._buffers: queue.SimpleQueue[Tensor] = queue.SimpleQueue()
        for buffer in buffers:
            self._buffers.put(buffer)

    def map(
        self, work: Callable[[Item, Tensor], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Runs `work(item, buffer)` a few items ahead, and yields the results in order."""
        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(self._threads.submit(self._run, work, item))
            if len(running) >= self._window:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def _run(self, work: Callable[[Item, Tensor], Result], item: Item) -> Result:
        buffer = self._buffers.get()
        try:
            return work(item, buffer)
        finally:
            self._buffers.put(buffer)


@contextlib.contextmanager
def working(label: str, total: int, chunk_bytes: int, compressed: bool) -> Iterator[Crew]:
    """No thread is still running once this has ended, however it ends."""
    count = min(_MAX_THREADS, max(2, _BUFFER_BYTES // chunk_bytes))
    if compressed:
        count = min(count, torch.get_num_threads() + 1)  # each needs two more copies of its chunk
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # the threads do not share the caller's stream
    arena = Arena(count * chunk_bytes)
    with torch.inference_mode(False):
        buffers = list(torch.frombuffer(arena.memory, dtype=torch.uint8).split(chunk_bytes))
    threads = ThreadPoolExecutor(count, "swapstore-checkpoint")
    try:
        with _progress(label, total) as advance:
            yield Crew(threads, buffers, advance)
    finally:
        threads.shutdown(cancel_futures=True)
        arena.release()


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
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)
