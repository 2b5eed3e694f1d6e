"""Finds the OpenMP runtime that torch has loaded, without linking against either."""

import ctypes
import functools
import os
import threading

from swapstore.aio._native import lib

_PF_FORKNOEXEC = 0x40


def _was_forked() -> bool:
    """Asks the kernel, since this module may first be imported in the child."""
    try:
        with open("/proc/self/stat", "rb") as stat:
            return bool(int(stat.read().rpartition(b")")[2].split()[6]) & _PF_FORKNOEXEC)
    except OSError:
        return True


_forked = _was_forked()


def parallel_entry() -> int:
    """The address of `GOMP_parallel`, or 0 where it should not be used: any other thread than the
    main one would start a team of its own, and in a forked child the runtime hangs."""
    return 0 if _forked or threading.current_thread() is not threading.main_thread() else _find()


def await_input(fd: int, timeout_ms: int) -> None:
    """Sleeps until there is some, and so do torch's threads, which would otherwise spin."""
    lib.sw_await_input(fd, timeout_ms, parallel_entry())


def _note_fork() -> None:
    global _forked
    _forked = True


@functools.cache
def _find() -> int:
    """Looks where the dynamic linker did for torch: among the process's global symbols, where a
    preloaded runtime such as libiomp5 comes first, and then in torch's own dependencies."""
    try:
        torch = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD | os.RTLD_LAZY)
        entry = getattr(ctypes.CDLL(None), "GOMP_parallel", None) or torch.GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


os.register_at_fork(after_in_child=_note_fork)
