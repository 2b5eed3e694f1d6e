"""Runs Python's signal handlers only where they may raise, or save a checkpoint.

Python runs a handler between any two bytecodes of the main thread. Inside a *critical section* it
is deferred until the outermost section ends, as it is during one of torch's own kernels.

- `atomic` is a short section: one operation, or the store's bookkeeping. Where it waits for a
  drive, Ctrl-C gets through at once, and any other handler after a second.
- `Postponed` is a long one: an optimizer's step, a save or a load. A second Ctrl-C gets through.
- `Hold` is the same for a step that spans several calls, and so may never be ended.

A third Ctrl-C gets through anywhere. A handler that runs inside a section cannot use a store.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import functools
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, ParamSpec, TypeVar

from swapstore import patching
from swapstore.errors import SwapError

REENTERED = (
    "A signal handler or finalizer used the store while it was busy on the same thread. "
    "Set a flag there, and use the store from the main loop."
)

_PATIENCE_SECONDS = 1
_FROM_HANDLER = "_raised_by_signal_handler"
_WEAK_MODULES = ("weakref", "_weakrefset")

Handler = Callable[[int, FrameType | None], object]
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class _Deferred(NamedTuple):
    handler: Handler
    frame: FrameType | None
    since: float
    times: int


class _Atomic(threading.local):
    """A context manager, and each thread's state."""

    depth = 0
    handlers = 0  # that are running
    is_suspended = False  # a handler is running inside a section

    def __enter__(self) -> None:
        if self.is_suspended:
            raise SwapError(REENTERED)
        self.depth += 1

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.depth -= 1
        if _deferred and not self.depth:
            _run_due(waiting=False)


atomic = _Atomic()
_deferred: dict[int, _Deferred] = {}
_postponing: dict[int, CodeType] = {}  # by the id of a frame, which is not kept alive
_holds: dict[int, float] = {}  # by the id of a `Hold`, when it lapses
_reminders: set[int] = set()  # signals that were sent only to wake the main thread
_interruptions = 0
_set_handler, _get_handler = _signal.signal, _signal.getsignal


class Postponed:
    """A section that lasts until `end`, or until `frame` (by default the caller's) is left."""

    def __init__(self, frame: FrameType | None = None) -> None:
        frame = frame or sys._getframe(1)
        self._key, self._code = id(frame), frame.f_code

    def begin(self) -> None:
        if atomic.is_suspended:
            raise SwapError(REENTERED)
        if _on_main_thread():
            install()
            _postponing[self._key] = self._code

    def end(self) -> None:
        if _on_main_thread():
            _postponing.pop(self._key, None)
            if _deferred and not atomic.depth:
                _run_due(waiting=False)

    __enter__ = begin

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.end()


class Hold:
    """A section that begins now, on any thread."""

    def __init__(self) -> None:
        self._timer: threading.Timer | None = None
        _holds[id(self)] = math.inf

    def end_within(self, seconds: float) -> None:
        _holds[id(self)] = time.monotonic() + seconds
        self._timer = threading.Timer(seconds, _remind)
        self._timer.daemon = True
        with contextlib.suppress(RuntimeError):  # no thread: the next operation runs the handlers
            self._timer.start()

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
        if _holds.pop(id(self), None) and _deferred and not atomic.depth:
            _run_due(waiting=False)

    def __del__(self) -> None:
        self.end()


def postponing(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes each call a `Postponed` section."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        with Postponed():
            return function(*args, **kwargs)

    return call


def while_waiting() -> None:
    """Runs the handlers that have waited long enough. Call it where they may raise."""
    if _deferred:
        _run_due(waiting=True)


def in_handler() -> bool:
    """Whether the caller is a handler, or is dealing with an exception that one raised."""
    return atomic.handlers > 0 or hasattr(sys.exception(), _FROM_HANDLER)


def interruptions() -> int:
    """How many handlers have raised so far."""
    return _interruptions


def install() -> None:
    """Applies `WRAPPING`. Only the main thread may, so another leaves it for the next call."""
    if not WRAPPING.is_checked and _on_main_thread():
        patching.install(WRAPPING)


def _wrap_handlers() -> None:
    # `signal` looks these up at each call, so names that were imported from it are covered.
    _signal.signal, _signal.getsignal = _set_wrapped, _get_unwrapped
    for number in signal.valid_signals():
        if callable(handler := _get_handler(number)):
            _set_wrapped(number, handler)


WRAPPING = patching.Patch(
    "signal handlers",
    "All are wrapped, present and future. `signal.getsignal` still shows your own",
    "One is deferred during an operation, an optimizer's step, a save or a load, so that you can "
    "[save after it](faults.md#pre-emption).",
    "From the first store",
    module="signal",
    action=_wrap_handlers,
)


class _Wrapper(NamedTuple):
    handler: Handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        since, times = time.monotonic(), 1
        if number in _reminders:
            _reminders.discard(number)
        else:
            if earlier := _deferred.get(number):
                since, times = earlier.since, earlier.times + (number == signal.SIGINT)
            _deferred[number] = _Deferred(self.handler, frame, since, times)
        if times > 2 or not atomic.depth:
            _run_due(waiting=False)


def _set_wrapped(number: int, handler: Any) -> Any:
    return _unwrapped(_set_handler(number, _Wrapper(handler) if callable(handler) else handler))


def _get_unwrapped(number: int) -> Any:
    return _unwrapped(_get_handler(number))


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Wrapper) else handler


def _run_due(waiting: bool) -> None:
    if not _on_main_thread():
        return
    postponed = any(_postponing.get(id(frame)) is frame.f_code for frame in _stack())
    postponed |= time.monotonic() < max(list(_holds.values()), default=0)
    for number, (handler, _, since, times) in list(_deferred.items()):
        overdue = time.monotonic() - since > _PATIENCE_SECONDS
        urgent = waiting and (overdue or times > 1 or handler is signal.default_int_handler)
        due = times > 2 or ((urgent or not atomic.depth) and (times > 1 or not postponed))
        if due and (deferred := _deferred.pop(number, None)):
            _run(number, deferred, inside=postponed or atomic.depth > 0)


def _run(number: int, deferred: _Deferred, inside: bool) -> None:
    global _interruptions
    if _in_finalizer():  # which would swallow the handler's exception
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(_send_again, (threading.get_ident(), number))
            return
    was_suspended = atomic.is_suspended
    try:
        atomic.handlers, atomic.is_suspended = atomic.handlers + 1, inside
        deferred.handler(number, deferred.frame)
    except BaseException as error:
        _interruptions += 1
        vars(error)[_FROM_HANDLER] = True
        raise
    finally:
        atomic.handlers, atomic.is_suspended = atomic.handlers - 1, was_suspended


def _send_again(thread: int, number: int) -> None:
    if isinstance(_get_handler(number), _Wrapper):
        signal.pthread_kill(thread, number)


def _remind() -> None:
    for number in list(_deferred)[:1]:
        _reminders.add(number)
        _send_again(threading.main_thread().ident or 0, number)


def _in_finalizer() -> bool:
    """One of ours, or a weak container's. Those are short, and run all through training."""
    for frame in _stack():
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("swapstore", *_WEAK_MODULES):
            return False
        if package != "swapstore" or frame.f_code.co_name == "__del__":
            return True
    return False


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


os.register_at_fork(after_in_child=_deferred.clear)
os.register_at_fork(after_in_child=_holds.clear)
