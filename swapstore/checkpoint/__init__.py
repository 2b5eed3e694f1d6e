"""Streams training state to and from safetensors, as docs/checkpoint-format.md describes."""

import importlib

from swapstore.checkpoint.export import export_weights
from swapstore.checkpoint.loading import load_checkpoint
from swapstore.checkpoint.saving import save_checkpoint

__all__ = ["export_weights", "load_checkpoint", "save_checkpoint"]


def __getattr__(name: str) -> object:
    if name != "utils":  # DeepSpeed's
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
