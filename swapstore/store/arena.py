"""The pool's memory: one mapping, committed as it is touched."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import time
from pathlib import Path
from typing import Self

from swapstore.errors import ConfigError, StorageError
from swapstore.log import logger, warn_once
from swapstore.paths import file_size_advice
from swapstore.sizes import MIB, format_size, round_up
from swapstore.store.cgroups import read
from swapstore.threads import start_thread

_HUGE_PAGE = 2 * MIB
_MAP_NORESERVE = 0x4000
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25
_COLLAPSE_TRIES = 30
_SHMEM_SETTING = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
_MLOCK_ONFAULT = 1
_PR_GET_THP_DISABLE = 42
# A Python that was built for an old glibc, as conda's is, lacks these and `os.memfd_create`.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p


class Arena:
    def __init__(self, size: int, fd: int | None = None) -> None:
        """Given the `fd` of a memory file, it maps that, and owns the descriptor."""
        self.fd = fd
        self._detached = False
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        try:
            self._mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=flags)
        except (OSError, OverflowError) as error:
            self._close_file()
            raise ConfigError(
                f"host_memory of {format_size(size)} cannot be mapped ({error}). Lower it."
            ) from error
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))
        self.address = round_up(start, _HUGE_PAGE)
        self.size = size
        skipped = self.address - start
        self.memory = memoryview(self._mapping)[skipped : skipped + size]
        if fd is not None:
            self._map(mmap.MAP_SHARED, fd)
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

    @classmethod
    def for_sharing(cls, size: int) -> Self:
        """A pool that other processes can map. By default it gets huge pages, in the background,
        only from MADV_COLLAPSE, which commits it. Else it is committed as it is touched."""
        arena = cls(size, memory_file(size))
        if _libc.madvise(None, ctypes.c_size_t(0), _MADV_COLLAPSE):  # the kernel does not know it
            _warn_of_small_pages("They need Linux 6.1.")
            return arena
        try:
            start_thread(arena._collapse, name="swapstore-collapse")
        except StorageError as error:
            _warn_of_small_pages(str(error))
        return arena

    def _map(self, flags: int, fd: int) -> None:
        span = ctypes.c_void_p(self.address), ctypes.c_size_t(self.size)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if _libc.mmap(*span, access, flags | _MAP_FIXED, fd, ctypes.c_long(0)) != self.address:
            cause = os.strerror(ctypes.get_errno())
            raise ConfigError(f"The pool of {format_size(self.size)} cannot be mapped ({cause}).")

    def _collapse(self) -> None:
        left = list(range(0, self.size - _HUGE_PAGE + 1, _HUGE_PAGE))
        for _ in range(_COLLAPSE_TRIES):  # it fails for a page that a transfer is using
            left = [start for start in left if not (self._detached or self._collapse_at(start))]
            if not left:
                return
            time.sleep(1)
        _warn_of_small_pages(f"The kernel refused {len(left)} of them.")

    def _collapse_at(self, start: int) -> bool:
        _ = self.memory[start]  # reading gives the file a page there, which it needs
        span = ctypes.c_void_p(self.address + start), ctypes.c_size_t(_HUGE_PAGE)
        return not _libc.madvise(*span, _MADV_COLLAPSE)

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

    def detach(self) -> None:
        """Puts private memory in the file's place, for whoever is still writing there."""
        self._detached = True
        if self.fd is not None:
            self._map(mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE, -1)
            self._close_file()

    def release(self) -> None:
        """Gives the memory back. The addresses stay valid while any tensor refers to them."""
        self.detach()
        _libc.munlock(ctypes.c_void_p(self.address), ctypes.c_size_t(self.size))
        with contextlib.suppress(OSError):
            self._mapping.madvise(mmap.MADV_DONTNEED)
        # A later child may collect this object, and must not unmap what has filled the gap.
        self._mapping.madvise(mmap.MADV_DOFORK)

    def abandon(self) -> None:
        """Leaks the mapping in a forked child, where unmapping it could hit a newer one."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._close_file()

    def _close_file(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            os.close(fd)


def memory_file(size: int) -> int:
    """A memfd of fixed size, since a process that shrank it would crash the others."""
    with contextlib.ExitStack() as undo:
        try:
            if (fd := _libc.memfd_create(b"swapstore", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
                raise OSError(code := ctypes.get_errno(), os.strerror(code))
            undo.callback(os.close, fd)
            os.ftruncate(fd, size)
            fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
        except OSError as error:
            message = f"Cannot make {format_size(size)} of shared memory: {error.strerror}"
            if error.errno == errno.EFBIG:
                message += f". {file_size_advice()}, or lower host_memory."
            raise StorageError(message) from error
        undo.pop_all()
    return int(fd)


def _warn_of_small_pages(cause: str) -> None:
    setting = read(_SHMEM_SETTING)
    if not any(f"[{mode}]" in setting for mode in ("always", "within_size", "advise", "force")):
        warn_once(
            f"The shared pool lacks huge pages, which can halve swap bandwidth. {cause} "
            f"Another way to them: echo advise > {_SHMEM_SETTING}"
        )
