"""What the engine and every trainer share: placing a model, accumulation, and the update."""

from swapstore.training.interleaving.planning import interleave

__all__ = ["interleave"]
