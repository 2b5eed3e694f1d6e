"""How a new checkpoint replaces the old one in a folder, relying only on atomic renames of files.

A save writes its files under *pending* names, which carry its id. The first of them, made empty and
only once, is its manifest. Renaming that into place is the commit, and removing it cancels the
save; the file system lets only one of the two happen. The data files then get their plain names,
and a reader who comes in between finds them by the id.

Any saver may stall before any call while others come and go, so each call is harmless however late:

- Pending data is removed only once its save has no pending manifest and is then seen not to be the
  current one, which it can no longer become.
- A file gets its plain name only after the pending files of earlier commits have gone. A late
  rename of one of those finds nothing to rename.
- A plain file that is no longer needed is not unlinked, but moved into a *trash* folder. Those too
  are removed before any file gets its plain name, so a late move has nowhere to go.

A save cannot tell a killed one from one on another node, so it cancels all that it finds. It does
so before it makes anything itself, which lets the last to start succeed.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from swapstore import leftovers, paths
from swapstore.checkpoint import manifest as manifests
from swapstore.checkpoint.folder import PENDING, is_checkpoint, pending, read_manifest
from swapstore.errors import ConfigError, CorruptionError, StorageError
from swapstore.log import logger

_STAGING = ".swapstore-partial"
_TRASH = ".swapstore-trash"


class Draft:
    """A checkpoint on its way into a folder."""

    def __init__(self, folder: Path, checkpoint_id: str) -> None:
        self.folder = folder
        self.id = checkpoint_id
        self.is_committed = False

    def path_of(self, name: str) -> Path:
        return self.folder / pending(name, self.id)

    def create(self, name: str) -> int:
        return os.open(self.path_of(name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def holds(self, name: str) -> bool:
        return self.path_of(name).exists()

    def commit(self, text: bytes) -> None:
        # Without O_CREAT, so that a cancelled save stays cancelled.
        with open(os.open(self.path_of(manifests.NAME), os.O_WRONLY | os.O_TRUNC), "wb") as file:
            file.write(text)
            file.flush()
            paths.sync(file.fileno())
        paths.sync_folder(self.folder)
        os.replace(self.path_of(manifests.NAME), self.folder / manifests.NAME)
        self.is_committed = True
        paths.sync_folder(self.folder)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Draft]:
    """Yields a draft for `path`, which is left with one whole checkpoint or as it was.

    Locks only let the savers of one node take turns, instead of cancelling each other.
    """
    checkpoint_id = secrets.token_hex(8)
    if os.path.lexists(path):
        if not path.is_dir():
            raise ConfigError(f"Cannot save to {str(path)!r}: it is not a folder.")
        with paths.locked(path):
            _refuse_foreign(path)
            for name in os.listdir(path):
                if (match := PENDING.fullmatch(name)) and match[1] == manifests.NAME:
                    (path / name).unlink(missing_ok=True)
            _tidy(path)
            with contextlib.suppress(OSError):  # the parent may be somebody else's
                _clear_staging(path)
            with _draft_in(path, checkpoint_id, path) as draft:
                yield draft
        return
    # A new folder is filled under another name, so that it appears only when it is whole.
    path.parent.mkdir(parents=True, exist_ok=True)
    _clear_staging(path)
    staging = leftovers.beside(path, _STAGING)
    try:
        staging.mkdir()
        with contextlib.ExitStack() as stack:
            with _noticing_removal(staging, path):
                stack.enter_context(paths.locked(staging))
            with _draft_in(staging, checkpoint_id, path) as draft:
                yield draft
            try:
                os.rename(staging, path)
            except OSError:  # folders cannot be renamed here, or another save has made this one
                _move_in(draft, path)
        paths.sync_folder(path.parent)
    finally:
        _remove(staging)


@contextlib.contextmanager
def _draft_in(folder: Path, checkpoint_id: str, target: Path) -> Iterator[Draft]:
    draft = Draft(folder, checkpoint_id)
    try:
        with _noticing_removal(folder, target):
            os.close(draft.create(manifests.NAME))
        try:
            yield draft
        except Exception as error:
            if folder.exists() if draft.is_committed else draft.holds(manifests.NAME):
                raise
            raise _cancelled(target) from error
    finally:
        try:
            draft.path_of(manifests.NAME).unlink(missing_ok=True)
            _tidy(folder)
        except FileNotFoundError:
            pass  # another save has removed the folder
        except OSError as error:
            logger.warning("Could not tidy %r, which the next save will do: %s", str(target), error)


def _move_in(staged: Draft, path: Path) -> None:
    """Commits, file by file, a checkpoint that is whole in its staging folder."""
    try:
        text = read_manifest(staged.folder)
    except CorruptionError as error:
        raise _cancelled(path) from error
    path.mkdir(exist_ok=True)
    try:
        with paths.locked(path):
            _refuse_foreign(path)
            with _draft_in(path, staged.id, path) as draft:
                for name in manifests.summarize(text, repr(str(path))).files:
                    source = staged.path_of(name) if staged.holds(name) else staged.folder / name
                    with _noticing_removal(source, path):
                        os.replace(source, draft.path_of(name))
                draft.commit(text)
    except StorageError:
        raise  # the save that has cancelled this one may be about to use the folder
    except BaseException:
        with contextlib.suppress(OSError):
            path.rmdir()  # only if it is empty, when it would pass for a checkpoint
        raise


@contextlib.contextmanager
def _noticing_removal(needed: Path, target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if os.path.lexists(needed):
            raise
        raise _cancelled(target) from error


def _cancelled(path: Path) -> StorageError:
    return StorageError(
        f"Nothing was saved to {str(path)!r}: another save has taken this one's place, or its "
        "files were removed. Let one process save to a folder at a time."
    )


def _refuse_foreign(path: Path) -> None:
    others = [name for name in os.listdir(path) if not PENDING.fullmatch(name)]
    if others and not is_checkpoint(path):
        raise ConfigError(
            f"Will not save to {str(path)!r}: it is not a checkpoint, and holds {min(others)!r}. "
            "Choose a new or empty folder."
        )


def _tidy(path: Path) -> None:
    """Completes the last commit, and removes the files of saves that have ended."""
    while True:
        current = _current(path)
        _tidy_after(current, path)
        if current == _current(path):
            return


def _tidy_after(current: manifests.Summary | None, path: Path) -> None:
    names = os.listdir(path)
    finishing, ended = [], []
    for match in filter(None, map(PENDING.fullmatch, names)):
        if current and match[2] == current.id and match[1] in current.files:
            finishing.append(match)
        elif not Draft(path, match[2]).holds(manifests.NAME):
            ended.append(match[0])
    data = [name for name in names if re.fullmatch(manifests.DATA_FILE, name)]
    unneeded = [name for name in data if current and name not in current.files]
    trash = path / f".{secrets.token_hex(8)}{_TRASH}"
    try:
        if unneeded:
            trash.mkdir()
        if current != _current(path):
            return
        for name in ended:
            (path / name).unlink(missing_ok=True)
        if not all(_remove(path / name) for name in names if name.endswith(_TRASH)):
            return
        moves = [(match[0], path / match[1]) for match in finishing]
        for name, destination in moves + [(name, trash / name) for name in unneeded]:
            with contextlib.suppress(FileNotFoundError):  # another saver has seen to it
                os.replace(path / name, destination)
    finally:
        _remove(trash)


def _current(path: Path) -> manifests.Summary | None:
    try:
        return manifests.summarize(read_manifest(path), repr(str(path / manifests.NAME)))
    except CorruptionError:
        return None


def _clear_staging(path: Path) -> None:
    """Removes the staging folders of other saves to `path`, and the abandoned ones beside it."""
    for name in os.listdir(path.parent):
        if not (name.startswith(".") and name.endswith(_STAGING)):
            continue
        staging = path.parent / name
        with contextlib.suppress(OSError), paths.locked(staging, wait=False) as locked:
            # A name without an owner is from version 0.1.0, whose saves only held the lock.
            abandoned = leftovers.is_abandoned(staging) if leftovers.has_owner(staging) else locked
            if abandoned or name.startswith(leftovers.prefix(path)):
                # Its saver may be alive after all, and must not publish it half removed.
                with contextlib.suppress(OSError):
                    staging = staging.rename(leftovers.beside(path, _STAGING))
                _remove(staging)


def _remove(folder: Path) -> bool:
    """Removes a folder of files if it can. Unlike `rmtree`, it stops if the folder is renamed."""
    with contextlib.suppress(OSError):
        names = [] if folder.is_symlink() else os.listdir(folder)
        for name in sorted(names, key=lambda name: manifests.NAME not in name):  # which cancels
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()
    return not os.path.lexists(folder)
