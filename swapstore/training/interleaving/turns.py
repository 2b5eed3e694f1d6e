"""Threads that pass one baton, so that calls run one at a time, in an order that never varies.

The caller's thread hands out the turns. Signal handlers run there, between turns.
"""

import contextlib
import contextvars
import os
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import torch

from swapstore import internals
from swapstore.aio.openmp import release_team
from swapstore.errors import StorageError
from swapstore.store import signals
from swapstore.threads import start_thread

_Inbox = SimpleQueue[Callable[[], None]]

# Kept between steps, since each thread makes caches in torch and a connection to the service.
_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


class _Cancelled(BaseException):
    """Unwinds a call that is waiting for its turn, after another has failed."""


class Task:
    """One function, which runs only while it has the baton."""

    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function
        self.is_started = self.is_done = False
        self.is_ready: Callable[[], bool] | None = None  # what it waits for, besides its turn
        self.paused_seconds = 0.0
        self._error: BaseException | None = None
        self._is_cancelled = False
        self._resumed: SimpleQueue[None] = SimpleQueue()
        self._has_baton = False
        self._returned: SimpleQueue[None] = SimpleQueue()

    def pause(self, until: Callable[[], bool] | None = None) -> None:
        """On its own thread: gives the baton back, and waits for the next turn."""
        if not self._is_cancelled:
            self.is_ready, started = until, time.perf_counter()
            self._give_back()
            self._resumed.get()
            self.is_ready = None
            self.paused_seconds += time.perf_counter() - started
        if self._is_cancelled:
            raise _Cancelled

    def take_turn(self) -> None:
        """On the caller's thread: returns when it has paused or ended, and raises if it has."""
        with signals.Postponed():
            self._has_baton = True
            if self.is_started:
                self._resumed.put(None)
            else:
                self.is_started, inbox = True, _idle.pop()
                inbox.put(self._job(inbox))
            self._await_baton()
        if error := self._error:
            self._error = None
            raise error

    def cancel(self) -> None:
        self._is_cancelled = True
        self._await_baton()  # a second Ctrl-C may have come in its turn

    def unwind(self) -> None:
        if self.is_started and not self.is_done:
            with contextlib.suppress(_Cancelled, Exception):
                self.take_turn()

    def _await_baton(self) -> None:
        while self._has_baton:
            self._returned.get()

    def _give_back(self) -> None:
        self._has_baton = False
        self._returned.put(None)

    def _job(self, inbox: _Inbox) -> Callable[[], None]:
        context, settings = contextvars.copy_context(), _settings_of_this_thread()

        def job() -> None:
            try:
                with contextlib.ExitStack() as stack:
                    settings(stack)
                    context.run(self.function)
            except BaseException as error:
                self._error = error
            release_team()
            self.is_done = True
            _idle.append(inbox)
            self._give_back()

        return job


def spare_threads(wanted: int) -> int:
    """Starts threads until that many are idle, or none is to be had. Returns how many are."""
    with contextlib.suppress(StorageError):
        while len(_idle) < wanted:
            start_thread(_serve, inbox := _Inbox(), name="swapstore-interleave")
            _idle.append(inbox)
    return min(wanted, len(_idle))


def take_turns(tasks: Sequence[Task], in_sequence: Callable[[], bool]) -> None:
    """Round robin. Once `in_sequence`, those that have started end in order, and no more start."""
    latest = -1
    try:
        while live := [
            index
            for index, task in enumerate(tasks)
            if not task.is_done and (task.is_started or not in_sequence())
        ]:
            later = [i for i in live if i > latest and (tasks[i].is_ready or _always)()]
            latest = later[0] if later and not in_sequence() else live[0]
            tasks[latest].take_turn()
    finally:
        for task in tasks:
            task.cancel()
        for task in tasks:  # only now is none running
            task.unwind()


def _always() -> bool:
    return True


def _serve(inbox: _Inbox) -> None:
    while True:
        inbox.get()()


def _settings_of_this_thread() -> Callable[[contextlib.ExitStack], None]:
    """torch keeps these for each thread. Returns a function that gives them to another."""
    threads, modes = torch.get_num_threads(), internals.function_modes()
    flushes_denormals = not _SMALLEST * 1.0
    hooks, stream = internals.saved_tensors_hooks(), None
    if torch.cuda.is_initialized():
        stream = torch.cuda.current_stream()
    caches = torch.is_autocast_cache_enabled()
    autocasts: list[tuple[str, Any, bool]] = [
        (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        for device in ("cpu", "cuda")
    ]

    def apply(stack: contextlib.ExitStack) -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        torch.set_flush_denormal(flushes_denormals)
        if stream:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        # Or else a GPU's backward would run on a thread of autograd's, which all calls share.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.enable_grad())
        torch.set_autocast_cache_enabled(caches)
        for device, dtype, is_enabled in autocasts:
            torch.set_autocast_dtype(device, dtype)
            if is_enabled:
                stack.enter_context(torch.autocast(device))
        if hooks:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
        stack.enter_context(internals.under_function_modes(modes))

    return apply


_SMALLEST = 5e-324
