"""A checkpoint's folder, as a reader finds it. `commit` explains the *pending* names."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from swapstore import paths
from swapstore.checkpoint import manifest as manifests
from swapstore.checkpoint.manifest import Manifest
from swapstore.errors import ConfigError, CorruptionError

Location = str | os.PathLike[str]

PENDING = re.compile(r"\.(.+)\.([0-9a-f]{16})\.pending")


def resolve(path: object) -> Path:
    return Path(os.path.realpath(paths.absolute(path, "folder")))


def is_checkpoint(path: Path) -> bool:
    try:
        return manifests.looks_like_ours(read_manifest(path))
    except (CorruptionError, NotADirectoryError):
        return False


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[Manifest, dict[str, int]]]:
    """The manifest, and a descriptor of each file, which a later save cannot take away."""
    if not path.is_dir():
        problem = "it is not a folder" if path.exists() else "there is no such folder"
        raise ConfigError(f"Cannot open the checkpoint {str(path)!r}: {problem}.")
    while True:
        text = read_manifest(path)
        manifest = manifests.parse(text, repr(str(path / manifests.NAME)))
        with contextlib.ExitStack() as stack:
            try:
                files = {name: _open_data(path, name, manifest, stack) for name in manifest.files}
            except CorruptionError:
                if text == read_manifest(path):
                    raise
                continue
            if text == read_manifest(path):  # or else a save has just replaced the files
                yield manifest, files
                return


def _open_data(path: Path, name: str, manifest: Manifest, stack: contextlib.ExitStack) -> int:
    try:
        fd = _open_regular(path / pending(name, manifest.id))
    except CorruptionError:
        fd = _open_regular(path / name)
    stack.callback(os.close, fd)
    size, expected = os.fstat(fd).st_size, manifest.files[name].size_on_disk
    if size != expected:
        raise CorruptionError(
            f"{str(path / name)!r} is {'truncated' if size < expected else 'damaged'}: it has "
            f"{size:,} bytes instead of {expected:,}. Copy it again, or use an earlier checkpoint."
        )
    return fd


def _open_regular(file: Path) -> int:
    try:
        if stat.S_ISREG(os.lstat(file).st_mode):
            return os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        raise CorruptionError(
            f"{str(file)!r} is missing, so that folder holds a partial checkpoint, or none."
        ) from None
    raise CorruptionError(
        f"{str(file)!r} is not a regular file, and links are not followed. "
        "If it is a link that you trust, copy the checkpoint with `cp -rL`."
    )


def read_manifest(path: Path) -> bytes:
    with open(_open_regular(path / manifests.NAME), "rb") as file:
        return file.read(min(os.fstat(file.fileno()).st_size, manifests.MAX_BYTES + 1))


def pending(name: str, checkpoint_id: str) -> str:
    return f".{name}.{checkpoint_id}.pending"
