"""What a checkpoint holds, and whether it can be streamed, known before its weights download."""

from typing import Any

import transformers
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.utils.hub import cached_file

from swapstore.errors import ConfigError

_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_CODE_OPTIONS = ("code_revision", "trust_remote_code")


def refuse_deepspeeds_loader() -> None:
    if is_deepspeed_zero3_enabled():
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
    for part in (config, config.get_text_config(decoder=True)):
        if getattr(part, "quantization_config", None):
            raise ConfigError(
                f"{name!r} is quantized, and quantized weights cannot be paged. "
                "Load the model that it was made from."
            )
    return config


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
