"""Users' paths: checking them, locking a folder, and replacing a file whole."""

import contextlib
import fcntl
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from swapstore.errors import ConfigError


def absolute(path: object, kind: str) -> Path:
    """`kind` is what it should be the path of, such as "folder"."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigError(f"{path!r:.80} is not the path of a {kind}.")
    return Path(os.path.expanduser(text)).absolute()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A new file. An earlier one of that name stays until this one is whole and on the drive."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Yields False on a file system without locks."""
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
def borrowed_folders(paths: Sequence[Path]) -> Iterator[None]:
    """Removes again the folders that opening a store creates."""
    whole = [Path(os.path.abspath(os.path.expanduser(path))) for path in paths]
    missing = {p for path in whole for p in (path, *path.parents) if not os.path.lexists(p)}
    try:
        yield
    finally:
        for folder in sorted(missing, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()
