"""DeepSpeed's config and calls."""

from swapstore.engine import checkpointing, zero
from swapstore.engine.config import load_config
from swapstore.engine.engine import Engine as DeepSpeedEngine
from swapstore.engine.launching import add_config_arguments, init_distributed
from swapstore.engine.startup import initialize

__all__ = [
    "DeepSpeedEngine",
    "add_config_arguments",
    "checkpointing",
    "init_distributed",
    "initialize",
    "load_config",
    "zero",
]
