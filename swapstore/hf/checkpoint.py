"""What a checkpoint holds, and whether it can be streamed, known before its weights download."""

import contextlib
import os
import re
from collections.abc import Callable
from typing import Any

import transformers
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.utils.hub import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from swapstore import running
from swapstore.errors import ConfigError
from swapstore.store import Store, blocks_of

_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_CODE_OPTIONS = ("code_revision", "trust_remote_code")
QUANTIZERS = ("bitsandbytes", "torchao")
_QUANTIZATION = "quantization_config"
_IN_CACHE = re.compile(r"(^|/)models--[^/]+/snapshots/")  # whose files are never written twice


def refuse_deepspeeds_loader() -> None:
    if is_deepspeed_zero3_enabled() and not running.is_standing_in:
        raise ConfigError(
            "An HfDeepSpeedConfig, or transformers' own TrainingArguments with `deepspeed=`, would "
            "have DeepSpeed partition the weights as they load. Remove the first, and replace "
            "the second with swapstore.hf.TrainingArguments."
        )


def read_config(name: str, options: dict[str, Any]) -> Any:
    config = options.get("config")
    if not isinstance(config, transformers.PreTrainedConfig):
        given = _pick(options, _HUB_OPTIONS + _CODE_OPTIONS)
        config = transformers.AutoConfig.from_pretrained(config or name, **given)
    return config


def choose_in_place(in_place: object, store: Store) -> Callable[[str], bool]:
    """Says for the path of a file of weights whether to read it in place."""
    folders = blocks_of(store).folders
    if in_place is not None and not isinstance(in_place, bool):
        raise ConfigError(f"in_place={in_place!r} is not True, False or None.")
    if in_place and not folders:
        raise ConfigError("in_place=True needs a store with an nvme_path, for what is changed.")
    if in_place is not None:
        return lambda path: in_place
    devices = set()
    for folder in folders:
        with contextlib.suppress(OSError):  # the service's may be in another container
            devices.add(os.stat(folder).st_dev)
    return lambda path: bool(_IN_CACHE.search(path)) and os.stat(path).st_dev in devices


def quantizations_in(config: Any) -> list[Any]:
    parts = config, config.get_text_config(decoder=True)
    return [getattr(part, "quantization_config", None) for part in parts]


def is_quantized(name: str, quantizations: list[Any]) -> bool:
    """Whether the weights are, or will be. Raises if it is in a way that cannot be paged."""
    chosen = [settings for settings in quantizations if settings is not None]
    for settings in chosen:
        if not isinstance(settings, dict | QuantizationConfigMixin):
            raise ConfigError(f"quantization_config={settings!r} is not one of transformers'.")
        if (method := _method_of(settings)) not in QUANTIZERS:
            raise ConfigError(
                f"By its quantization_config, {name!r} is quantized with "
                f"{method}, and only weights of bitsandbytes and torchao "
                "can be paged. Use one of those on the model that it was made from."
            )
    return bool(chosen)


def quantizers_of(name: Any, options: dict[str, Any]) -> set[str | None]:
    """For any call of transformers' `from_pretrained`, whose `name` may be None."""
    config = options.get("config") or name
    if isinstance(config, str | os.PathLike):
        hub = _pick(options, _HUB_OPTIONS)
        own = [transformers.PreTrainedConfig.get_config_dict(config, **hub)[0].get(_QUANTIZATION)]
    else:
        own = quantizations_in(config) if config else []
    return {_method_of(each) for each in (options.get(_QUANTIZATION), *own) if each is not None}


def _method_of(settings: Any) -> str | None:
    fields = settings if isinstance(settings, dict) else vars(settings)
    is_bnb = fields.get("load_in_4bit") or fields.get("load_in_8bit")
    method = fields.get("quant_method") or ("bitsandbytes" if is_bnb else None)
    return getattr(method, "value", method)


def architecture_of(name: str, config: Any) -> Any:
    """The class that saved the checkpoint, or the Auto class that fetches its custom code."""
    custom = getattr(config, "auto_map", None) or {}
    for architecture in config.architectures or ():
        for auto, target in custom.items():
            if str(target).endswith(f".{architecture}") and hasattr(transformers, auto):
                return getattr(transformers, auto)
        if hasattr(transformers, architecture):
            return getattr(transformers, architecture)
    raise ConfigError(
        f"The config of {name!r} names no class that transformers has "
        f"(architectures={config.architectures!r}). "
        "Choose one, such as model_class=transformers.AutoModelForCausalLM."
    )


def require_safetensors(name: str, config: Any, options: dict[str, Any]) -> None:
    variant = options.get("variant")
    tag = f".{variant}" if variant else ""
    files = [f"model{tag}.safetensors", f"model.safetensors.index{tag}.json"]
    if explicit := getattr(config, "transformers_weights", None):
        files = [explicit]
    hub = _pick(options, _HUB_OPTIONS)
    for file in files:
        if cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub):
            return
    raise ConfigError(
        f"{name!r} has no {' or '.join(files)}, and only safetensors weights can be streamed. "
        "Convert a .bin checkpoint once, by loading it with transformers and calling "
        "save_pretrained; or load it with transformers and call swapstore.offload."
    )


def _pick(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}
