"""`load_config`, and the filling of "auto" values."""

import os
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

from pydantic import ValidationError

from swapstore import running
from swapstore.distributed.launching import world_size
from swapstore.engine.config.keys import Sorted, sort_keys, suggestion_for
from swapstore.engine.config.reading import read_config
from swapstore.engine.config.sections import AsWritten, Config
from swapstore.errors import ConfigError
from swapstore.log import announce, logger

Source = str | os.PathLike[str] | Mapping[str, Any] | Config

_MOST_SUGGESTIONS = 20

# A script may hand one config to several calls, and should hear about it once.
_in_use: WeakValueDictionary[str, Config] = WeakValueDictionary()
_said: set[str] = set()


def load_config(path_or_dict: Source) -> Config:
    """Reads and validates a DeepSpeed-style config, and logs the keys that will have no effect."""
    return load_for(path_or_dict, world_size())


def load_for(source: Source, ranks: int) -> Config:
    if isinstance(source, Config):
        return source
    keys, config = _read(source)
    config.batches(ranks)
    known = _in_use.setdefault(repr((keys, config, config._written)), config)
    for text, matters in _remarks(keys, config) if known is config else ():
        if not (running.is_standing_in and text in _said):  # trainers fill in a config bit by bit
            logger.warning(text) if matters else announce(f"swapstore: {text}")
        _said.update([text] * running.is_standing_in)
    return known


def remarks_on(source: Source) -> list[tuple[str, bool]]:
    """What loading it logs, and whether each is a warning."""
    return list(_remarks(*_read(source)))


def fill(config: Config, values: Mapping[str, Any]) -> Config:
    """Gives the dotted keys those values, whether or not they were "auto"."""
    settings = _with(config.model_dump(exclude_unset=True), values)
    filled = _validate(settings | {"auto": [key for key in config.auto if key not in values]})
    filled._written = config._written
    return filled


def as_dictionary(config: Config) -> dict[str, Any]:
    """The values in force, and every other key that the user wrote."""
    in_force = config.model_dump(exclude={"auto"}, exclude_none=True)
    return _merged(read_config(config._written.settings), in_force)  # which copies


def _merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    nested = (k for k in over if isinstance(over[k], dict) and isinstance(under.get(k), dict))
    return under | over | {key: _merged(under[key], over[key]) for key in nested}


def _read(source: Source) -> tuple[Sorted, Config]:
    keys = sort_keys(written := read_config(source))
    if keys.refused:
        raise ConfigError(
            f"The config asks for {', '.join(keys.refused)}, which swapstore does not support. "
            "Ignoring that would change the results, so remove it or turn it off."
        )
    overrides = running.overrides()
    auto = sorted(key for key in keys.auto if not key.startswith(tuple(overrides)))
    config = _validate(_overridden(keys.settings, overrides) | {"auto": auto}, _unknown(keys))
    config._written = AsWritten(written)
    return keys, config


def _with(settings: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    for dotted, value in values.items():
        *parents, key = dotted.split(".")
        section = settings
        for parent in parents:
            section = section.setdefault(parent, {})
        section[key] = value
    return settings


def _overridden(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """With the options of `swapstore run`, and without the keys that would undo them."""
    try:
        if "swapstore.state_bits" in overrides:
            settings.get("bf16", {}).pop("bf16_optimizer_states", None)
            settings.get("optimizer", {}).get("params", {}).pop("fp32_optimizer_states", None)
        if {"swapstore.host_memory", "zero_optimization.offload_param"} & overrides.keys():
            settings.get("swapstore", {}).pop("server", None)
        return _with(settings, overrides)
    except (AttributeError, TypeError):  # something is not a section, which validating will say
        return settings


def _validate(settings: dict[str, Any], unknown: str = "") -> Config:
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        problems = "; ".join(map(_describe, error.errors()[:10])).rstrip(".")
        hint = f" Unknown keys: {unknown}." if unknown else ""
        raise ConfigError(f"Bad config: {problems}.{hint}") from None


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        message = "expected a section, in braces"
    if problem["type"] not in ("value_error", "missing"):
        message += f" (got {problem['input']!r:.80})"
    return f"{key}: {message}" if key else str(message)


def _unknown(keys: Sorted) -> str:
    described = [
        f"{key!r:.200}" + (f" (did you mean {near!r}?)" if (near := suggestion_for(key)) else "")
        for key in keys.unknown[:_MOST_SUGGESTIONS]
    ]
    more = len(keys.unknown) - len(described)
    return ", ".join(described) + (f" and {more:,} more" if more else "")


def _remarks(keys: Sorted, config: Config) -> Iterator[tuple[str, bool]]:
    if keys.unknown:
        yield f"Ignoring unknown config keys: {_unknown(keys)}", True
    if keys.ignored:
        yield f"Ignoring {', '.join(keys.ignored)}: swapstore has no such reports.", True
    if config.swapstore.server and (config.nvme_paths or config.swapstore.host_memory):
        yield "With swapstore.server, the service's own drives and host_memory apply.", True
    for name, section in config.zero_optimization.offloads().items():
        if unused := [path for path in section.nvme_path if path not in config.nvme_paths]:
            text = (
                f"zero_optimization.{name}.nvme_path ({', '.join(map(repr, unused))}) is not used"
            )
            yield f'{text}, because its device is "{section.device}" and not "nvme".', True
    if keys.not_needed:
        yield f"These config keys are not needed: {', '.join(keys.not_needed)}", False
