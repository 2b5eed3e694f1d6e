"""Swap files: private, nameless from birth, and gone when the process is."""

import ctypes
import errno
import fcntl
import os
import re
import tempfile
from pathlib import Path

from swapstore.aio._native import lib
from swapstore.errors import ConfigError
from swapstore.log import warn_once

MIN_ALIGNMENT = 4096

_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


class SwapFile:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.size = 0
        try:
            self.folder = Path(os.path.abspath(os.path.expanduser(folder)))
            self.folder.mkdir(parents=True, exist_ok=True)
            self.fd = _create_nameless(self.folder)
        except (OSError, ValueError) as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error
            raise ConfigError(
                f"nvme_path {os.fspath(folder)!r} cannot hold swap files: {cause}. "
                "Give a folder that this user can write to."
            ) from error
        self.direct = bypass_page_cache(self.fd)
        self.alignment = max(MIN_ALIGNMENT, int(lib.sw_direct_alignment(self.fd)))
        if file_system_of(self.folder) in ("tmpfs", "ramfs"):
            warn_once(
                f"nvme_path {str(self.folder)!r} is on tmpfs, which is RAM: swapping there "
                "saves no memory. Give a folder on a drive."
            )
        elif not self.direct:
            warn_once(
                f"The file system of {str(self.folder)!r} has no direct I/O, so swapping goes "
                "through the page cache, which is slower."
            )

    def grow(self, count: int) -> None:
        """Reserves space up front: ext4 makes a write that extends a file synchronous."""
        try:
            if not preallocate(self.fd, self.size, count):
                os.ftruncate(self.fd, self.size + count)
        except OSError:
            if os.fstat(self.fd).st_size > self.size:
                os.ftruncate(self.fd, self.size)
            raise
        self.size += count

    def punch(self, offset: int, count: int) -> bool:
        """Gives up the space under a stretch, if the file system can."""
        return not lib.sw_punch(self.fd, offset, count)

    def reserve(self, offset: int, count: int) -> None:
        """Takes it again."""
        if not self.was_truncated():  # which growing the file would hide
            preallocate(self.fd, offset, count)

    def was_truncated(self) -> bool:
        return os.fstat(self.fd).st_size < self.size

    def free_bytes(self) -> int:
        status = os.fstatvfs(self.fd)
        return status.f_bavail * status.f_frsize

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


def preallocate(fd: int, offset: int, count: int) -> bool:
    """Reserves a file's space, and extends it. False, with no change, if its file system cannot.

    There glibc's `posix_fallocate` would write a byte to every block, one call at a time.
    """
    while count and _fallocate(fd, 0, offset, count):
        code = ctypes.get_errno()
        if code in (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL):
            return False
        if code != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return True


def file_system_of(folder: Path) -> str:
    """The type of the file system that holds `folder`, or "" if Linux does not say."""
    device = folder.stat().st_dev
    pattern = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (\S+)"
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
    except OSError:
        return ""
    match = re.search(pattern, mounts, re.MULTILINE)
    return match[1] if match else ""


def _create_nameless(folder: Path) -> int:
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
            raise
    fd, name = tempfile.mkstemp(prefix=".swapstore-", dir=folder)
    os.unlink(name)
    return fd


def reopen_for_reading(fd: int, alignment: int) -> int:
    """Another descriptor of the same file, even a deleted one. It reads past the page cache if the
    file system can do that at this alignment."""
    own = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)  # a duplicate would share the flag
    if lib.sw_direct_alignment(own) <= alignment:
        bypass_page_cache(own)
    return own


def bypass_page_cache(fd: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_DIRECT)
    except OSError:
        return False
    return True
