"""Ctrl-C as usual, but held back while a store's books do not balance. A second gets through."""

import signal
import threading
from types import FrameType
from typing import Any
from weakref import WeakSet

REENTERED = (
    "A signal handler or finalizer used the store while it was busy on the same thread. "
    "Set a flag there, and use the store from the main loop."
)

_shields: "WeakSet[Shield]" = WeakSet()


class Shield:
    interrupted = False

    def is_mine(self) -> bool:
        """Whether the calling thread is in the middle of something."""
        raise NotImplementedError

    def _raise_shield(self) -> None:
        _shields.add(self)
        _swap_handler(signal.default_int_handler, _defer)

    def _lower_shield(self) -> None:
        _shields.discard(self)
        if not _shields:
            _swap_handler(_defer, signal.default_int_handler)

    def _raise_interrupt(self) -> None:
        if self.interrupted and threading.current_thread() is threading.main_thread():
            self.interrupted = False
            raise KeyboardInterrupt


def _defer(number: int, frame: FrameType | None) -> None:
    for shield in _shields:
        if shield.is_mine() and not shield.interrupted:
            shield.interrupted = True
            return
    raise KeyboardInterrupt


def _swap_handler(old: Any, new: Any) -> None:
    on_main = threading.current_thread() is threading.main_thread()
    if on_main and signal.getsignal(signal.SIGINT) is old:
        signal.signal(signal.SIGINT, new)
