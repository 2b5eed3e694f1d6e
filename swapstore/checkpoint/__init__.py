"""Streams training state to and from safetensors. docs/checkpoints.md describes the format."""

from swapstore.checkpoint.export import export_weights
from swapstore.checkpoint.loading import load_checkpoint
from swapstore.checkpoint.saving import save_checkpoint

__all__ = ["export_weights", "load_checkpoint", "save_checkpoint"]
