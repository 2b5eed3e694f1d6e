"""DeepSpeed-style configs: reading them, sorting their keys, and validating what is honoured."""

from swapstore.engine.config.loading import Source, fill, load_config
from swapstore.engine.config.sections import Batches, Config

__all__ = ["Batches", "Config", "Source", "fill", "load_config"]
