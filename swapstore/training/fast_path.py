"""Puts the optimizer of an engine or a trainer on the fast path."""

import torch
from torch.optim import Optimizer

from swapstore.optim import Adam, AdamW
from swapstore.optim.base import take_over


def move_to_fast_path(optimizer: Optimizer) -> None:
    """Turns a plain torch Adam into ours, in place, so that all references to it stay good."""
    ours = {torch.optim.Adam: Adam, torch.optim.AdamW: AdamW}.get(type(optimizer))
    groups = optimizer.param_groups
    if ours and not any(group.get("capturable") or group.get("differentiable") for group in groups):
        take_over(optimizer, ours)
