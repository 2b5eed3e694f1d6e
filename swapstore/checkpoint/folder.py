"""A checkpoint's folder, and how a new checkpoint replaces the old one in it.

Files are written under *pending* names that carry the new checkpoint's id, and synced. Renaming the
manifest into place is the commit. The files then get their plain names, and a reader who comes in
between finds them by the id. A folder that does not exist yet is filled under another name first.
"""

import contextlib
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from swapstore import paths
from swapstore.checkpoint import manifest as manifests
from swapstore.checkpoint.manifest import Manifest
from swapstore.errors import ConfigError, CorruptionError

Location = str | os.PathLike[str]

_PENDING = re.compile(r"\.(.+)\.([0-9a-f]{16})\.pending")
_STAGING = ".swapstore-partial"


def resolve(path: object) -> Path:
    return Path(os.path.realpath(paths.absolute(path, "folder")))


class Draft:
    """A checkpoint on its way into a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.id = secrets.token_hex(8)

    def create(self, name: str) -> int:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        return os.open(self.folder / _pending(name, self.id), flags, 0o666)

    def holds(self, name: str) -> bool:
        return (self.folder / _pending(name, self.id)).exists()

    def commit(self, text: bytes) -> None:
        with open(self.create(manifests.NAME), "wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file)
        _sync(self.folder)
        os.replace(self.folder / _pending(manifests.NAME, self.id), self.folder / manifests.NAME)
        _sync(self.folder)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Draft]:
    """Whatever happens inside, the folder is left with one whole checkpoint, or as it was."""
    with contextlib.ExitStack() as stack:
        if os.path.lexists(path):
            if not path.is_dir():
                raise ConfigError(f"Cannot save to {str(path)!r}: it is not a folder.")
            stack.enter_context(paths.locked(path))
            _refuse_foreign(path)
            _tidy(path)
            stack.callback(_tidy, path)
            with contextlib.suppress(OSError):  # the parent may be somebody else's
                _clear_staging(path)
            yield Draft(path)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        staging = path.with_name(f"{_staging_prefix(path)}{secrets.token_hex(8)}{_STAGING}")
        _clear_staging(path)
        staging.mkdir()
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        stack.enter_context(paths.locked(staging))
        yield Draft(staging)
        _tidy(staging)
        _sync(staging)
        staging.rename(path)
        _sync(path.parent)


def is_checkpoint(path: Path) -> bool:
    try:
        return manifests.looks_like_ours(_read_manifest(path))
    except (CorruptionError, NotADirectoryError):
        return False


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[Manifest, dict[str, int]]]:
    """The manifest, and a descriptor of each file, which a later save cannot take away."""
    if not path.is_dir():
        problem = "it is not a folder" if path.exists() else "there is no such folder"
        raise ConfigError(f"Cannot open the checkpoint {str(path)!r}: {problem}.")
    while True:
        text = _read_manifest(path)
        manifest = manifests.parse(text, repr(str(path / manifests.NAME)))
        with contextlib.ExitStack() as stack:
            try:
                files = {name: _open_data(path, name, manifest, stack) for name in manifest.files}
            except CorruptionError:
                if text == _read_manifest(path):
                    raise
                continue
            if text == _read_manifest(path):  # or else a save has just replaced the files
                yield manifest, files
                return


def _open_data(path: Path, name: str, manifest: Manifest, stack: contextlib.ExitStack) -> int:
    try:
        fd = _open_regular(path / _pending(name, manifest.id))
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


def _read_manifest(path: Path) -> bytes:
    with open(_open_regular(path / manifests.NAME), "rb") as file:
        return file.read(min(os.fstat(file.fileno()).st_size, manifests.MAX_BYTES + 1))


def _pending(name: str, checkpoint_id: str) -> str:
    return f".{name}.{checkpoint_id}.pending"


def _refuse_foreign(path: Path) -> None:
    others = [name for name in os.listdir(path) if not _PENDING.fullmatch(name)]
    if others and not is_checkpoint(path):
        raise ConfigError(
            f"Will not save to {str(path)!r}: it is not a checkpoint, and holds {min(others)!r}. "
            "Choose a new or empty folder."
        )


def _tidy(path: Path) -> None:
    """Completes the last commit, and removes the files of all other saves."""
    current = None
    with contextlib.suppress(CorruptionError):
        current = manifests.parse(_read_manifest(path), repr(str(path / manifests.NAME)))
    for name in os.listdir(path):
        if pending := _PENDING.fullmatch(name):
            if current and pending[2] == current.id and pending[1] in current.files:
                os.replace(path / name, path / pending[1])
            else:
                os.unlink(path / name)
        elif current and name not in current.files and re.fullmatch(manifests.DATA_FILE, name):
            os.unlink(path / name)


def _staging_prefix(path: Path) -> str:
    return f".{path.name:.40}."


def _clear_staging(path: Path) -> None:
    """Removes what killed saves left beside `path`. A live save holds its folder's lock."""
    for name in os.listdir(path.parent):
        if name.startswith(".") and name.endswith(_STAGING):
            with (
                contextlib.suppress(OSError),
                paths.locked(path.parent / name, wait=False) as locked,
            ):
                # An empty one may be about to be locked.
                abandoned = locked and os.listdir(path.parent / name)
                if abandoned or name.startswith(_staging_prefix(path)):
                    shutil.rmtree(path.parent / name)


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
