"""Turns a config file or dictionary into plain nested dictionaries."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hjson

from swapstore.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32

_TOO_DEEP = f"The config is nested more than {MAX_DEPTH} levels deep."
_OUTSIDE = "There is text outside the outer braces, such as a Markdown fence or a stray }"


def read_config(source: object) -> dict[str, Any]:
    if isinstance(source, str) and source.lstrip().startswith("{"):  # as command lines pass one
        source = _parse(source.encode(errors="replace"), "The config")
    elif isinstance(source, str | os.PathLike):
        source = _read(Path(os.path.expanduser(source)))
    if not isinstance(source, Mapping):
        raise ConfigError(f"A config is a dictionary or a path, not {type(source).__name__}.")
    plain: dict[str, Any] = _without_nulls(source, depth=1)
    return plain


def _read(path: Path) -> Mapping[str, Any]:
    name = f"The config file {str(path)!r}"
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{name} cannot be read: {error}.") from error
    return _parse(raw, name)


def _parse(raw: bytes, name: str) -> Mapping[str, Any]:
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{name} is over the limit of {MAX_BYTES:,} bytes.")
    try:
        # DeepSpeed reads Hjson too, which allows comments and trailing commas.
        parsed = hjson.loads(_decode(raw), object_pairs_hook=_refuse_repeats)
    except hjson.HjsonDecodeError as error:
        cause = error.msg.replace(" %r", "").replace("Extra data", _OUTSIDE)
        raise ConfigError(f"{name}, line {error.lineno}: {cause}.") from error
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except IndexError:
        last = len(raw.splitlines())
        raise ConfigError(f"{name}, line {last}: it ends too soon. Is a /* left open?") from None
    except (OverflowError, ValueError) as error:
        raise ConfigError(f"{name} cannot be parsed: {error}") from error
    if not isinstance(parsed, Mapping) or not parsed:
        raise ConfigError(f"{name} holds no settings.")
    return parsed


def _decode(raw: bytes) -> str:
    text = raw.decode(json.detect_encoding(raw))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if key in merged:
            raise ValueError(f"the key {key!r} appears twice.")
        merged[key] = value
    return merged


def _without_nulls(value: Any, depth: int) -> Any:
    if not isinstance(value, Mapping | list | tuple):
        return value
    if depth > MAX_DEPTH:
        raise ConfigError(_TOO_DEEP)
    if isinstance(value, Mapping):
        items = value.items()
        return {str(k): _without_nulls(v, depth + 1) for k, v in items if v is not None}
    return [_without_nulls(item, depth + 1) for item in value]
