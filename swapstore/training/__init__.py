"""What the engine and every trainer share: placing a model, accumulation, and the update."""
