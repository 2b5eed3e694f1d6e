"""Threads that carry blocks between the pool and the device.

A worker leases a block, which may wait for the drive or for Adam, queues the copy, and holds the
lease and the device's buffer until the copy has ended. So neither can be reused too early, the
thread that computes waits for none of this, and every lease ends by itself, as the store requires.
"""

import threading
from collections import deque
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from swapstore.errors import StorageError
from swapstore.paging.device.backend import Backend, Event
from swapstore.paging.device.pinning import Pinning
from swapstore.store import Access
from swapstore.store.monitor import this_thread
from swapstore.threads import start_thread

if TYPE_CHECKING:
    from swapstore.paging.storage import PagedStorage

_THREADS = 2  # one has its copy queued while the other's runs


class Transfer:
    """One copy. It keeps its storage alive until it is over."""

    def __init__(
        self, storage: "PagedStorage", memory: Tensor, after: Event, only_if: Tensor | None = None
    ) -> None:
        """`only_if` is a byte on the device. If that turns out to be zero, nothing is copied."""
        self.only_if = only_if
        self.operands: tuple[PagedStorage, Tensor, Event] | None = storage, memory, after
        self.event: Event | None = None  # the copy's end, once it is `queued`
        self.error: BaseException | None = None
        self.queued = threading.Event()
        self.over = threading.Event()

    def end(self, error: BaseException | None = None) -> None:
        self.operands, self.error = None, error
        self.queued.set()
        self.over.set()


class CopyWorkers:
    def __init__(self, backend: Backend, pinning: Pinning, uploading: bool) -> None:
        self.moved_bytes = 0
        self._backend = backend
        self._pinning = pinning
        self._uploading = uploading
        self._waiting: deque[Transfer] = deque()
        self._news = threading.Condition()
        self._closed = False
        self._threads = [start_thread(self._work, name="swapstore-copy") for _ in range(_THREADS)]

    def send(self, transfer: Transfer) -> Transfer:
        with self._news:
            self._waiting.append(transfer)
            self._news.notify()
        if self._closed:
            self.cancel(transfer)
        return transfer

    def hurry(self, transfer: Transfer) -> None:
        with self._news:
            if transfer in self._waiting:
                self._waiting.remove(transfer)
                self._waiting.appendleft(transfer)

    def cancel(self, transfer: Transfer) -> None:
        """Cancels the transfer, unless it has started."""
        with self._news:
            if transfer not in self._waiting:
                return
            self._waiting.remove(transfer)
        transfer.end(StorageError("This store cannot be used: it is closed."))

    def close(self) -> None:
        with self._news:
            self._closed = True
            self._news.notify_all()
            waiting = list(self._waiting)
        for transfer in waiting:
            self.cancel(transfer)
        for thread in self._threads:
            if thread is not threading.current_thread():  # the collector closes stores anywhere
                thread.join()

    def _work(self) -> None:
        this_thread.is_background = True
        while transfer := self._next():
            try:
                self._copy(transfer)
            except BaseException as error:
                transfer.end(error.with_traceback(None))  # which would keep the operands alive
            else:
                transfer.end()

    def _next(self) -> Transfer | None:
        with self._news:
            self._news.wait_for(lambda: self._waiting or self._closed)
            return None if self._closed else self._waiting.popleft()

    def _copy(self, transfer: Transfer) -> None:
        assert transfer.operands
        storage, memory, after = transfer.operands
        self._backend.start_copying(self._uploading)  # here, where a failure is reported
        if transfer.only_if is not None:
            flag = torch.empty_like(transfer.only_if, device="cpu")
            self._backend.copy(flag, transfer.only_if, False, after).synchronize()
            if not flag:
                return
        access = Access.READ if self._uploading else Access.OVERWRITE
        with storage.blocks.lease({storage.block: access}) as (offset,):
            span = storage.blocks.memory[offset : offset + len(memory)]
            host = torch.frombuffer(span, dtype=torch.uint8)
            target, source = (memory, host) if self._uploading else (host, memory)
            for piece in list(self._pinning.pieces_of(host)):
                copied = self._backend.copy(target[piece], source[piece], self._uploading, after)
            transfer.event = copied
            transfer.queued.set()
            self._wait_for_copy(copied)
        with self._news:
            self.moved_bytes += len(memory)

    def _wait_for_copy(self, copied: Event) -> None:
        copied.synchronize()
