"""`init_inference`: an engine that trains nothing, for ZeRO-Inference."""

from typing import Any

from torch import nn

from swapstore.engine.config import Source
from swapstore.engine.config.reading import read_config
from swapstore.engine.config.sections import precision_named
from swapstore.engine.engine import Engine
from swapstore.engine.startup import initialize
from swapstore.errors import ConfigError
from swapstore.log import announce

_REFUSED = ("checkpoint", "quant", "moe", "ep_size")
_PASSED_ON = ("swapstore", "aio", "zero_optimization", "fp16", "bf16")


def init_inference(model: nn.Module, config: Source | None = None, **options: Any) -> Engine:
    """Pages the model as the `zero` section says, in eval mode. Keywords are more of the config.

    Without a `dtype` the model keeps its own, where DeepSpeed would take fp16.
    """
    given = read_config(config or {}) | {k: v for k, v in options.items() if v is not None}
    parallel = given.pop("tensor_parallel", None) or given.pop("tp", None) or {}
    if max(parallel.get("tp_size", 1), given.pop("mp_size", 1)) > 1:
        raise ConfigError("init_inference does not support tensor parallelism. Use a size of 1.")
    if refused := [key for key in _REFUSED if _is_on(given.pop(key, None))]:
        raise ConfigError(
            f"init_inference does not support {', '.join(refused)}. Load the model, quantized or "
            "not, with swapstore.hf.from_pretrained."
        )
    settings = {key: given.pop(key) for key in _PASSED_ON if key in given}
    if "zero" in given:
        settings["zero_optimization"] = given.pop("zero")
    dtype = precision_named(given.pop("dtype", "fp32"))
    if dtype in ("fp16", "bf16"):
        settings[dtype] = {"enabled": True}
    elif dtype != "fp32":
        raise ConfigError(f"init_inference's dtype is fp32, fp16 or bf16, not {dtype}.")
    if given:
        announce(f"swapstore: init_inference does not need {', '.join(given)}")
    return initialize(model=model, config=settings)[0].eval()


def _is_on(value: Any) -> bool:
    return value.get("enabled", True) if isinstance(value, dict) else value not in (None, False, 1)
