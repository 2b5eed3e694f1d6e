"""Keeps glibc's heap small and fast under a stream of short-lived, tensor-sized allocations.

Each gradient is allocated, paged out and freed. Left alone, glibc cannot reuse those chunks: it
keeps the slivers cut off for alignment in its fast bins, so a freed chunk is always a little too
small for the next request, and the heap grows by hundreds of MiB. Mapping each one afresh is small
but slow, at a page fault per 4 KiB. So chunks are made reusable and kept, and the free ones are
given back whenever the process has grown by more than a fixed slack.
"""

import ctypes
import functools
import mmap
import os

from swapstore.sizes import GIB, MIB

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3
_SLACK = 64 * MIB
_CHECK_EVERY = 16 * MIB

_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "mallopt") and hasattr(_libc, "malloc_trim")
_unchecked = 0
_size_at_trim = 0


@functools.cache
def tune() -> None:
    """Applies to the whole process, so settings that the user has made are left alone."""
    if not _is_glibc:
        return
    _libc.mallopt(_M_MXFAST, 0)
    chosen = "_threshold" in os.environ.get("GLIBC_TUNABLES", "")
    if not (chosen or {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys()):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)  # the most that glibc allows
        _libc.mallopt(_M_TRIM_THRESHOLD, GIB)


def note_traffic(nbytes: int) -> None:
    """Called as bytes go into a store, since their source is about to be freed."""
    global _unchecked
    _unchecked += nbytes
    if _unchecked >= _CHECK_EVERY:
        _unchecked = 0
        if _resident_size() > _size_at_trim + _SLACK:
            trim()


def trim() -> None:
    global _size_at_trim
    if _is_glibc:
        _libc.malloc_trim(0)
    _size_at_trim = _resident_size()


def _resident_size() -> int:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as statm:
            return int(statm.read(128).split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
