"""DeepSpeed-style configs: reading them, sorting their keys, and validating what is honoured."""

from swapstore.engine.config.loading import Source, as_dictionary, fill, load_config
from swapstore.engine.config.sections import Batches, Config

__all__ = ["Batches", "Config", "Source", "as_dictionary", "fill", "load_config"]
