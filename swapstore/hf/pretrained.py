"""`from_pretrained`. Importing this module imports neither torch nor transformers."""

import importlib.metadata
import importlib.util
import os
from typing import TYPE_CHECKING, Any

from swapstore.errors import ConfigError

if TYPE_CHECKING:
    from swapstore.store import Store

_PLACEMENT = "the store decides where the weights live"
_QUANTIZED = "pass a transformers.BitsAndBytesConfig as quantization_config"
_REFUSED = {
    "device_map": _PLACEMENT,
    "max_memory": _PLACEMENT,
    "offload_folder": _PLACEMENT,
    "distributed_config": _PLACEMENT,
    "tp_plan": _PLACEMENT,
    "tp_size": _PLACEMENT,
    "load_in_4bit": _QUANTIZED,
    "load_in_8bit": _QUANTIZED,
    "gguf_file": "only safetensors weights can be streamed",
    "state_dict": "weights that are in RAM already are paged with swapstore.offload",
}


def from_pretrained(
    name: str | os.PathLike[str],
    store: "Store",
    *,
    model_class: type[Any] | None = None,
    in_place: bool | None = None,
    **options: Any,
) -> Any:
    """Loads a transformers model into the store, without ever holding it in RAM.

    `name` is a model on the hub or a folder, with safetensors weights. `model_class` is a model
    class or an Auto class; by default it is the architecture that the checkpoint's config names.
    Other options, such as `dtype` and `revision`, go to that class's own `from_pretrained`, and
    the result equals what that returns, bit for bit.

    With `in_place`, weights that load unchanged are read from the model's own files for as long as
    nothing writes to them. By default that is so for the Hugging Face cache, if it is on the file
    system of a swap folder. Others are copied a few MiB at a time. Only one that is quantized,
    split or transposed as it loads passes through RAM whole.
    """
    _check_options(options)
    require_transformers(minor=3)  # earlier loaders take each weight's address
    from swapstore.hf import checkpoint, internals
    from swapstore.paging import building

    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise ConfigError(f"name={name!r} is neither a model on the hub nor a folder.")
    if model_class is not None and not hasattr(model_class, "from_pretrained"):
        raise ConfigError(
            f"model_class={model_class!r} is not a transformers class, "
            "such as transformers.AutoModelForCausalLM."
        )
    name, given = os.fspath(name), options.get("quantization_config")
    checkpoint.is_quantized(name, [given])  # to refuse it before anything is downloaded
    is_in_place = checkpoint.choose_in_place(in_place, store)
    checkpoint.refuse_deepspeeds_loader()
    # Nothing is mapped anyway, and transformers would take this as leave to read whole files.
    options.pop("disable_mmap", None)
    with internals.loading_into(store, is_in_place), building(store):
        config = checkpoint.read_config(name, options)
        loader = model_class or checkpoint.architecture_of(name, config)
        checkpoint.require_safetensors(name, config, options)
        if checkpoint.is_quantized(name, [given, *checkpoint.quantizations_in(config)]):
            options["device_map"] = {"": "cpu"}  # or a quantizer would fill the GPU
        return loader.from_pretrained(name, **options)


def _check_options(options: dict[str, Any]) -> None:
    for option, reason in _REFUSED.items():
        if options.get(option) is not None and options[option] is not False:
            raise ConfigError(f"from_pretrained does not take {option}: {reason}.")
    if options.get("use_safetensors") is False:
        raise ConfigError("use_safetensors=False: only safetensors weights can be streamed.")


def require_transformers(minor: int = 0) -> None:
    advice = "Install swapstore with its `hf` extra, or run: pip install 'transformers>=5.3'"
    if importlib.util.find_spec("transformers") is None:
        raise ConfigError(f"swapstore.hf needs transformers, which is not installed. {advice}")
    version = importlib.metadata.version("transformers")
    if tuple(map(int, version.split(".")[:2])) < (5, minor):
        raise ConfigError(f"This needs transformers 5.{minor} or later, not {version}. {advice}")
