"""Optimizers on swapped-in state, and gradient clipping."""

from swapstore.optim.adam import Adam, AdamW
from swapstore.optim.clipping import clip_grad_norm_
from swapstore.optim.lion import Lion
from swapstore.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Lion", "clip_grad_norm_"]
