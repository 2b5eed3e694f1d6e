"""Reads the checkpoints of DeepSpeed's ZeRO, at stage 1, 2 or 3 and from any number of ranks.

pickles   one of their files, with its tensors left on disk
layout    where each parameter's values are among the ranks' flat partitions
loading   matching them with a model and an optimizer, and copying them in
"""

from swapstore.checkpoint.zero.layout import ZeroCheckpoint, is_zero
from swapstore.checkpoint.zero.loading import load_zero

__all__ = ["ZeroCheckpoint", "is_zero", "load_zero"]
