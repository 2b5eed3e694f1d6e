"""Keeps glibc's heap small and fast under a stream of short-lived, tensor-sized allocations.

Each gradient is allocated, paged out and freed. Left alone, glibc cannot reuse those chunks: it
caches the slivers that it cut off for alignment, so a freed chunk is always a little too small for
the next request, and the heap grows by hundreds of MiB. Mapping each one afresh is small but slow,
at a page fault per 4 KiB. So the slivers are released, which makes the chunks reusable, and free
chunks are given back only when the process outgrows its real peak by more than a slack. That grows
with the activations, among which holes are normal: giving those back would fault them in every
step.
"""

import ctypes
import mmap
import os

from swapstore import internals
from swapstore.patching import Patch
from swapstore.sizes import GIB, MIB

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = 1, -1, -3, -8
_MMAP_THRESHOLD = 32 * MIB  # the most that glibc allows
_SLACK = 48 * MIB
_CHECK_EVERY = 16 * MIB

_SLIVER_SIZES = range(24, 120, 16)
_CACHED_PER_SIZE = 7

_libc = ctypes.CDLL(None)
_libc.malloc.restype, _libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
_is_glibc = hasattr(_libc, "gnu_get_libc_version")
_unchecked = 0
_needed = 0  # the most that the process has held with no free chunks in it
_slack = _SLACK
_base = 0  # bytes of the heap that were in use before the model ran


class _HeapCounts(ctypes.Structure):
    _fields_ = [
        ("before", ctypes.c_size_t * 7),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    ]


def _tune() -> None:
    global _base
    _base = _bytes_in_use()
    if not _is_glibc:
        return
    _libc.mallopt(_M_MXFAST, 0)
    chosen = "_threshold" in os.environ.get("GLIBC_TUNABLES", "")
    if not (chosen or {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys()):
        _libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD)
        _libc.mallopt(_M_TRIM_THRESHOLD, GIB)


def note_traffic(nbytes: int) -> None:
    """Called as bytes go into a store, since their source is about to be freed."""
    global _unchecked, _needed, _slack
    if nbytes >= MIB and _is_glibc:
        _release_slivers()
    _unchecked += nbytes
    if _unchecked >= _CHECK_EVERY:
        _unchecked = 0
        if _resident_size() > _needed + _slack:
            _needed = max(_needed, _trim())
            if internals.in_backward():
                _slack = max(_slack, _SLACK + (_bytes_in_use() - _base) // 2)


def start_afresh() -> None:
    """Forgets what earlier work needed, which says nothing about a new model's."""
    global _needed, _slack, _base
    _needed, _slack, _base = _trim(), _SLACK, _bytes_in_use()


def share_arenas() -> None:
    """Has new threads use the heaps that there are. Each of its own would keep its free chunks."""
    chosen = "MALLOC_ARENA_MAX" in os.environ or "arena" in os.environ.get("GLIBC_TUNABLES", "")
    if _is_glibc and not chosen:
        _libc.mallopt(_M_ARENA_MAX, 1)


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """For new memory. glibc maps a large chunk afresh, at a page fault for each 4 KiB."""
    if nbytes >= _MMAP_THRESHOLD:
        skipped = -address % mmap.PAGESIZE
        start, size = ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped)
        _libc.madvise(start, size, mmap.MADV_HUGEPAGE)


def _bytes_in_use() -> int:
    if not hasattr(_libc, "mallinfo2"):  # glibc has it from 2.33
        return 0
    _libc.mallinfo2.restype = _HeapCounts
    return int(_libc.mallinfo2().in_use)


def _release_slivers() -> None:
    """Takes the slivers out of the thread's cache, and frees them once it is full of others."""
    for size in _SLIVER_SIZES:
        chunks = [_libc.malloc(size) for _ in range(2 * _CACHED_PER_SIZE)]
        for chunk in reversed(chunks):
            _libc.free(chunk)


def _trim() -> int:
    if _is_glibc:
        _libc.malloc_trim(0)
    return _resident_size()


def _resident_size() -> int:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as statm:
            return int(statm.read(128).split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


MALLOC = Patch(
    "glibc's heap",
    "`mallopt`: no fast bins, a 32 MiB mmap threshold and a 1 GiB trim threshold, unless the "
    "environment sets thresholds; and `malloc_trim` as the process grows",
    "Freed gradients would fragment the heap by hundreds of MiB.",
    "From the first `offload`, `building` or `offload_activations`",
    action=_tune,
)
