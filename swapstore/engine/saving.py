"""An engine's checkpoints: one folder for each tag, and a file `latest` that names the newest."""

import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swapstore.checkpoint import folder
from swapstore.distributed import launching
from swapstore.errors import ConfigError, StorageError
from swapstore.log import logger
from swapstore.paths import advice_for, replacing

_LATEST = "latest"
_MAX_TAG = 255
_NAMESPACE = "argparse.Namespace"


def folder_for(directory: folder.Location, tag: object, as_latest: bool = False) -> Path:
    name = str(tag)
    parts = name.split("/")
    if (
        {"", ".", ".."} & {*parts}
        or (as_latest and parts[0] == _LATEST)
        or "\0" in name
        or name != name.strip()
    ):
        raise ConfigError(f"The tag {name!r:.80} cannot name a folder in {os.fspath(directory)!r}.")
    return folder.resolve(directory) / name


def require_one_node(setting: str) -> None:
    """Refuses, on several nodes, a setting for a checkpoint on each. All ranks call it."""
    if launching.spans_nodes():
        raise ConfigError(
            f"{setting} is not supported on several nodes: the ranks write one checkpoint "
            "together, and any of them may need any of its files. Turn it off, and save to a "
            "folder that all nodes share."
        )


def note_latest(directory: folder.Location, tag: object) -> None:
    latest = folder.resolve(directory) / _LATEST
    try:
        with replacing(latest) as file:
            file.write(str(tag).encode())
    except OSError as error:
        raise StorageError(f"Cannot write {str(latest)!r}: {error}.{advice_for(error)}") from error


def find(directory: folder.Location, tag: object) -> Path | None:
    """The tag's folder. With no tag it is the latest, or as in DeepSpeed None if there is none."""
    if tag is None:
        latest = folder.resolve(directory) / _LATEST
        try:
            with latest.open(encoding="utf-8", errors="replace") as file:
                tag = file.read(_MAX_TAG + 1).strip()
        except FileNotFoundError:
            logger.warning("Nothing was loaded: there is no %r, and no tag.", str(latest))
            return None
        except OSError as error:
            raise ConfigError(f"Cannot read {str(latest)!r}: {error}.") from error
    return folder_for(directory, tag)


def to_plain(client_state: Mapping[str, Any]) -> dict[str, Any]:
    """Scripts save their parsed arguments, for which the format has no type."""
    items = client_state.items()
    return {key: {_NAMESPACE: vars(v)} if type(v) is Namespace else v for key, v in items}


def from_plain(client_state: dict[str, Any]) -> dict[str, Any]:
    def restored(value: Any) -> Any:
        is_marked = type(value) is dict and value.keys() == {_NAMESPACE}
        return Namespace(**value[_NAMESPACE]) if is_marked else value

    return {key: restored(value) for key, value in client_state.items()}
