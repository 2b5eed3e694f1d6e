"""DeepSpeed-style configs, and the engine that `initialize` makes from them."""

from swapstore.engine.config import load_config
from swapstore.engine.startup import initialize

__all__ = ["initialize", "load_config"]
