"""`load_config`, and the filling of "auto" values."""

import os
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from pydantic import ValidationError

from swapstore.engine.config.keys import Sorted, sort_keys, suggestion_for
from swapstore.engine.config.reading import read_config
from swapstore.engine.config.sections import Config
from swapstore.engine.launching import world_size
from swapstore.errors import ConfigError
from swapstore.log import announce, logger

Source = str | os.PathLike[str] | Mapping[str, Any] | Config

_MOST_SUGGESTIONS = 20

# A script may hand one config to several calls, and should hear about it once.
_in_use: WeakValueDictionary[str, Config] = WeakValueDictionary()


def load_config(path_or_dict: Source) -> Config:
    """Reads and validates a DeepSpeed-style config, and logs the keys that will have no effect."""
    if isinstance(path_or_dict, Config):
        return path_or_dict
    keys = sort_keys(read_config(path_or_dict))
    if keys.refused:
        raise ConfigError(
            f"The config asks for {', '.join(keys.refused)}, which swapstore does not support. "
            "Ignoring that would change the results, so remove it or turn it off."
        )
    config = _validate(keys.settings | {"auto": sorted(keys.auto)}, _unknown(keys))
    config.batches(world_size())
    known = _in_use.setdefault(repr((keys, config)), config)
    if known is config:
        _report(keys, config)
    return known


def fill(config: Config, values: Mapping[str, Any]) -> Config:
    """Gives the dotted keys those values, whether or not they were "auto"."""
    settings = config.model_dump(exclude_unset=True)
    for dotted, value in values.items():
        *parents, key = dotted.split(".")
        section = settings
        for parent in parents:
            section = section.setdefault(parent, {})
        section[key] = value
    return _validate(settings | {"auto": [key for key in config.auto if key not in values]})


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


def _report(keys: Sorted, config: Config) -> None:
    if keys.unknown:
        logger.warning("Ignoring unknown config keys: %s", _unknown(keys))
    if keys.ignored:
        logger.warning("Ignoring %s: swapstore has no such reports.", ", ".join(keys.ignored))
    if config.swapstore.server and (config.nvme_paths or config.swapstore.host_memory):
        logger.warning("With swapstore.server, the service's own drives and host_memory apply.")
    for name, section in config.zero_optimization.offloads().items():
        if unused := [path for path in section.nvme_path if path not in config.nvme_paths]:
            logger.warning(
                'zero_optimization.%s.nvme_path (%s) is not used, because its device is "%s". '
                'Set it to "nvme" to swap there.',
                *(name, ", ".join(map(repr, unused)), section.device),
            )
    if keys.not_needed:
        announce(f"swapstore: these config keys are not needed: {', '.join(keys.not_needed)}")
