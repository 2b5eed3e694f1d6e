"""Threads that carry blocks between the pool and the card.

A porter leases a block, which may wait for the drive or for Adam, queues the copy, and holds the
lease and the card's buffer until the copy has ended. So neither can be reused too early, the thread
that computes waits for none of this, and every lease ends by itself, as the store requires.
"""

import threading
from collections import deque
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from swapstore.errors import StorageError
from swapstore.paging.device.backend import Backend, Event
from swapstore.store import Access
from swapstore.threads import start_thread

if TYPE_CHECKING:
    from swapstore.paging.backing import Backing

_THREADS = 2  # one has its copy queued while the other's runs


class Trip:
    """One copy. It keeps its backing alive until it is over."""

    def __init__(self, backing: "Backing", memory: Tensor, after: Event) -> None:
        self.cargo: tuple[Backing, Tensor, Event] | None = backing, memory, after
        self.event: Event | None = None  # the copy's end, once it is `queued`
        self.error: BaseException | None = None
        self.queued = threading.Event()
        self.over = threading.Event()

    def end(self, error: BaseException | None = None) -> None:
        self.cargo, self.error = None, error
        self.queued.set()
        self.over.set()


class Porters:
    def __init__(self, backend: Backend, uploading: bool) -> None:
        self.moved_bytes = 0
        self._backend = backend
        self._uploading = uploading
        self._waiting: deque[Trip] = deque()
        self._news = threading.Condition()
        self._closed = False
        self._threads = [start_thread(self._work, name="swapstore-porter") for _ in range(_THREADS)]

    def send(self, backing: "Backing", memory: Tensor, after: Event) -> Trip:
        trip = Trip(backing, memory, after)
        with self._news:
            self._waiting.append(trip)
            self._news.notify()
        if self._closed:
            self.cancel(trip)
        return trip

    def hurry(self, trip: Trip) -> None:
        with self._news:
            if trip in self._waiting:
                self._waiting.remove(trip)
                self._waiting.appendleft(trip)

    def cancel(self, trip: Trip) -> None:
        """Unless it has started."""
        with self._news:
            if trip not in self._waiting:
                return
            self._waiting.remove(trip)
        trip.end(StorageError("This store cannot be used: it is closed."))

    def close(self) -> None:
        with self._news:
            self._closed = True
            self._news.notify_all()
            waiting = list(self._waiting)
        for trip in waiting:
            self.cancel(trip)
        for thread in self._threads:
            if thread is not threading.current_thread():  # the collector closes stores anywhere
                thread.join()

    def _work(self) -> None:
        while trip := self._next():
            try:
                self._carry(trip)
            except BaseException as error:
                trip.end(error.with_traceback(None))  # which would keep the cargo alive
            else:
                trip.end()

    def _next(self) -> Trip | None:
        with self._news:
            self._news.wait_for(lambda: self._waiting or self._closed)
            return None if self._closed else self._waiting.popleft()

    def _carry(self, trip: Trip) -> None:
        assert trip.cargo
        backing, memory, after = trip.cargo
        access = Access.READ if self._uploading else Access.OVERWRITE
        with backing.blocks.lease({backing.block: access}) as (offset,):
            span = backing.blocks.memory[offset : offset + len(memory)]
            host = torch.frombuffer(span, dtype=torch.uint8)
            target, source = (memory, host) if self._uploading else (host, memory)
            trip.event = self._backend.copy(target, source, self._uploading, after)
            trip.queued.set()
            self._see_it_through(trip.event)
        with self._news:
            self.moved_bytes += len(memory)

    def _see_it_through(self, copied: Event) -> None:
        copied.synchronize()
