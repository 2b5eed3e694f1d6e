"""Finds the OpenMP runtime that torch has loaded, without linking against either."""

import ctypes
import functools
import os
import threading

from swapstore.aio._native import lib

_PF_FORKNOEXEC = 0x40
_PAUSE, _PAUSE_SOFT = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int), 1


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
    is_main = threading.current_thread() is threading.main_thread()
    return _find("GOMP_parallel") if is_main and not _forked else 0


def release_team() -> None:
    """Ends this thread's OpenMP threads. While there are more of those than cores, libgomp has
    every team sleep between operations instead of spinning. Intel's runtime is left alone."""
    if not (_forked or _find("kmp_set_blocktime")) and (pause := _find("omp_pause_resource_all")):
        _PAUSE(pause)(_PAUSE_SOFT)


def await_input(fd: int, timeout_ms: int) -> None:
    """Sleeps until there is some, and so do torch's threads, which would otherwise spin."""
    lib.sw_await_input(fd, timeout_ms, parallel_entry())


def _note_fork() -> None:
    global _forked
    _forked = True


@functools.cache
def _find(name: str) -> int:
    """Looks where the dynamic linker did for torch: among the process's global symbols, where a
    preloaded runtime such as libiomp5 comes first, and then in torch's own dependencies."""
    try:
        torch = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD | os.RTLD_LAZY)
        entry = getattr(ctypes.CDLL(None), name, None) or getattr(torch, name)
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


os.register_at_fork(after_in_child=_note_fork)
