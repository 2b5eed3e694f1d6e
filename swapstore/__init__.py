"""Train PyTorch models whose state is far larger than GPU memory and RAM."""

import importlib
from typing import TYPE_CHECKING, Any

from swapstore.errors import BudgetError, ConfigError, CorruptionError, StorageError, SwapError

if TYPE_CHECKING:
    from swapstore.checkpoint import export_weights, load_checkpoint, save_checkpoint
    from swapstore.engine import (
        DeepSpeedEngine,
        add_config_arguments,
        checkpointing,
        init_distributed,
        initialize,
        load_config,
        zero,
    )
    from swapstore.metrics import start_metrics_server
    from swapstore.optim import Adam, AdamW, clip_grad_norm_
    from swapstore.paging import building, materialize, offload, offload_activations, resident
    from swapstore.service import connect
    from swapstore.store import Store

__version__ = "0.1.0"

__all__ = [
    "Adam",
    "AdamW",
    "BudgetError",
    "ConfigError",
    "CorruptionError",
    "DeepSpeedEngine",
    "StorageError",
    "Store",
    "SwapError",
    "add_config_arguments",
    "building",
    "checkpointing",
    "clip_grad_norm_",
    "connect",
    "export_weights",
    "init_distributed",
    "initialize",
    "load_checkpoint",
    "load_config",
    "materialize",
    "offload",
    "offload_activations",
    "resident",
    "save_checkpoint",
    "start_metrics_server",
    "zero",
]

# These need torch, which takes seconds to import, so they are loaded on first use.
_PACKAGES = {
    "checkpoint": ("save_checkpoint", "load_checkpoint", "export_weights"),
    "engine": (
        "DeepSpeedEngine",
        "initialize",
        "load_config",
        "add_config_arguments",
        "init_distributed",
        "checkpointing",
        "zero",
    ),
    "optim": ("Adam", "AdamW", "clip_grad_norm_"),
    "paging": ("building", "offload", "offload_activations", "resident", "materialize"),
    "metrics": ("start_metrics_server",),
    "service": ("connect",),
    "store": ("Store",),
}
_INSTEAD = {
    "comm": "torch.distributed",
    "get_accelerator": "torch.accelerator",
    "ops": "torch.optim",
}


def __getattr__(name: str) -> Any:
    if name == "hf":
        return importlib.import_module("swapstore.hf")
    for package, names in _PACKAGES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"swapstore.{package}"), name)
            return value
    hint = f". In place of DeepSpeed's, use {_INSTEAD[name]}" if name in _INSTEAD else ""
    raise AttributeError(f"module 'swapstore' has no attribute {name!r}{hint}")


def __dir__() -> list[str]:
    return [*__all__, "hf"]
