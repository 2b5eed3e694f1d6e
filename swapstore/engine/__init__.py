"""DeepSpeed's config and calls."""

from swapstore.distributed.launching import init_distributed
from swapstore.engine import checkpointing, zero
from swapstore.engine.config import load_config
from swapstore.engine.engine import Engine as DeepSpeedEngine
from swapstore.engine.inference import init_inference
from swapstore.engine.startup import add_config_arguments, initialize

__all__ = [
    "DeepSpeedEngine",
    "add_config_arguments",
    "checkpointing",
    "init_distributed",
    "init_inference",
    "initialize",
    "load_config",
    "zero",
]
