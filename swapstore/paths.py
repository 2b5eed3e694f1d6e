"""Users' paths: checking them, syncing, locking a folder, and replacing a file whole."""

import contextlib
import errno
import fcntl
import os
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from swapstore import leftovers
from swapstore.errors import ConfigError
from swapstore.sizes import format_size

_PARTIAL = ".partial"
_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)


def absolute(path: object, kind: str) -> Path:
    """Checks a user's path, and makes it absolute. `kind` is what it names, such as "folder"."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigError(f"{path!r:.80} is not the path of a {kind}.")
    return Path(os.path.expanduser(text)).absolute()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file. An earlier one of that name stays until this one is whole and on the drive."""
    for other in path.parent.glob(f".*{_PARTIAL}"):
        with contextlib.suppress(OSError):
            if leftovers.is_abandoned(other):
                other.unlink()
    partial = leftovers.beside(path, _PARTIAL)
    try:
        with partial.open("x+b") as file:
            yield file
            file.flush()
            sync(file.fileno())
        partial.replace(path)
        sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def sync(fd: int) -> None:
    """`fsync`, unless the file system cannot."""
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EBADF):
            raise


def sync_folder(folder: Path) -> None:
    with contextlib.suppress(PermissionError):  # a folder can be writable and yet not readable
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            sync(fd)
        finally:
            os.close(fd)


def file_size_advice() -> str:
    """What to do about EFBIG, which no free space cures."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit == resource.RLIM_INFINITY:
        return "Use a file system that allows larger files"
    return f"Raise the file size limit of {format_size(limit)} (`ulimit -f`)"


def advice_for(error: OSError) -> str:
    """The way round a failed write, after a space, or "" if the error's own words have to do."""
    if error.errno == errno.EFBIG:
        return f" {file_size_advice()}."
    if error.errno in (*_UNSUPPORTED, errno.ESPIPE):
        return (
            " Its file system lacks an operation that is needed, such as renaming a file. "
            "Write to another one, and copy the result there."
        )
    return ""


@contextlib.contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Locks the folder. Yields False on a file system without locks."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:
            held = False
        else:
            held = True
        yield held
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_UN)  # a forked child may still hold the descriptor
        os.close(fd)


@contextlib.contextmanager
def temporary_folders(paths: Sequence[Path]) -> Iterator[None]:
    """Removes again the folders that opening a store creates."""
    whole = [Path(os.path.abspath(os.path.expanduser(path))) for path in paths]
    missing = {p for path in whole for p in (path, *path.parents) if not os.path.lexists(p)}
    try:
        yield
    finally:
        for folder in sorted(missing, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()
