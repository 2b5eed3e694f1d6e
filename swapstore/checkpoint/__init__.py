"""Streams training state to and from safetensors, as docs/checkpoint-format.md describes."""

from swapstore.checkpoint.export import export_weights
from swapstore.checkpoint.loading import load_checkpoint
from swapstore.checkpoint.saving import save_checkpoint

__all__ = ["export_weights", "load_checkpoint", "save_checkpoint"]
