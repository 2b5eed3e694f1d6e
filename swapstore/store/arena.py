"""The pool's memory: one mapping, committed as it is touched."""

import contextlib
import ctypes
import mmap

from swapstore.errors import ConfigError
from swapstore.log import logger, warn_once
from swapstore.sizes import MIB, format_size, round_up

_HUGE_PAGE = 2 * MIB
_MAP_NORESERVE = 0x4000
_MLOCK_ONFAULT = 1
_PR_GET_THP_DISABLE = 42
_libc = ctypes.CDLL(None)


class Arena:
    def __init__(self, size: int) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        try:
            self._mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=flags)
        except (OSError, OverflowError) as error:
            raise ConfigError(
                f"host_memory of {format_size(size)} cannot be mapped ({error}). Lower it."
            ) from error
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
        self.address = round_up(start, _HUGE_PAGE)
        self.size = size
        skipped = self.address - start
        self.memory = memoryview(self._mapping)[skipped : skipped + size]
        # A forked child would otherwise copy every page that the parent goes on to change.
        self._mapping.madvise(mmap.MADV_DONTFORK)
        if not self._use_huge_pages(skipped):
            warn_once(
                "Transparent huge pages are off, which can halve swap bandwidth. To turn them on: "
                "echo madvise > /sys/kernel/mm/transparent_hugepage/enabled, "
                "and start this process without PR_SET_THP_DISABLE."
            )
        self.locked = self._lock()
        if not self.locked:
            logger.debug("The pool is not locked in RAM: `ulimit -l` is below host_memory.")

    def _use_huge_pages(self, start: int) -> bool:
        # Whole huge pages only: a partial one would commit memory beyond the budget.
        length = self.size // _HUGE_PAGE * _HUGE_PAGE
        try:
            if length:
                self._mapping.madvise(mmap.MADV_HUGEPAGE, start, length)
            if _libc.prctl(_PR_GET_THP_DISABLE, *[ctypes.c_ulong(0)] * 4) == 1:
                return False
            with open("/sys/kernel/mm/transparent_hugepage/enabled") as setting:
                return "[never]" not in setting.read()
        except OSError:
            return False

    def _lock(self) -> bool:
        span = ctypes.c_void_p(self.address), ctypes.c_size_t(self.size)
        return hasattr(_libc, "mlock2") and _libc.mlock2(*span, _MLOCK_ONFAULT) == 0

    def release(self) -> None:
        """Gives the memory back. The addresses stay valid while any tensor refers to them."""
        _libc.munlock(ctypes.c_void_p(self.address), ctypes.c_size_t(self.size))
        with contextlib.suppress(OSError):
            self._mapping.madvise(mmap.MADV_DONTNEED)
        # A later child may collect this object, and must not unmap what has filled the gap.
        self._mapping.madvise(mmap.MADV_DOFORK)

    def abandon(self) -> None:
        """For a forked child, where unmapping these addresses could hit a newer mapping."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
