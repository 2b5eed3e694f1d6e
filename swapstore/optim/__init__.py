"""Optimizers on swapped-in state, and gradient clipping."""

from swapstore.optim.adam import Adam, AdamW
from swapstore.optim.clipping import clip_grad_norm_

__all__ = ["Adam", "AdamW", "clip_grad_norm_"]
