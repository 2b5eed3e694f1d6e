"""Train PyTorch models whose state is far larger than GPU memory and RAM."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from swapstore.deepspeed import importing as _importing
from swapstore.deepspeed import names as _names
from swapstore.errors import BudgetError as BudgetError
from swapstore.errors import ConfigError as ConfigError
from swapstore.errors import CorruptionError as CorruptionError
from swapstore.errors import StorageError as StorageError
from swapstore.errors import SwapError as SwapError

if TYPE_CHECKING:
    from swapstore.checkpoint import export_weights as export_weights
    from swapstore.checkpoint import load_checkpoint as load_checkpoint
    from swapstore.checkpoint import save_checkpoint as save_checkpoint
    from swapstore.engine import DeepSpeedEngine as DeepSpeedEngine
    from swapstore.engine import add_config_arguments as add_config_arguments
    from swapstore.engine import checkpointing as checkpointing
    from swapstore.engine import init_distributed as init_distributed
    from swapstore.engine import init_inference as init_inference
    from swapstore.engine import initialize as initialize
    from swapstore.engine import load_config as load_config
    from swapstore.engine import zero as zero
    from swapstore.metrics import start_metrics_server as start_metrics_server
    from swapstore.optim import SGD as SGD
    from swapstore.optim import Adam as Adam
    from swapstore.optim import AdamW as AdamW
    from swapstore.optim import Lion as Lion
    from swapstore.optim import clip_grad_norm_ as clip_grad_norm_
    from swapstore.paging import building as building
    from swapstore.paging import materialize as materialize
    from swapstore.paging import offload as offload
    from swapstore.paging import offload_activations as offload_activations
    from swapstore.paging import resident as resident
    from swapstore.service import connect as connect
    from swapstore.store import Store as Store
    from swapstore.training import interleave as interleave

__version__ = "0.1.0"

# These need torch, which takes seconds to import, so they are loaded on first use.
_PACKAGES = {
    "checkpoint": ("save_checkpoint", "load_checkpoint", "export_weights"),
    "engine": (
        "DeepSpeedEngine",
        "initialize",
        "load_config",
        "add_config_arguments",
        "init_distributed",
        "init_inference",
    ),
    "optim": ("Adam", "AdamW", "SGD", "Lion", "clip_grad_norm_"),
    "paging": ("building", "offload", "offload_activations", "resident", "materialize"),
    "metrics": ("start_metrics_server",),
    "service": ("connect",),
    "store": ("Store",),
    "training": ("interleave",),
}
__all__ = ["BudgetError", "ConfigError", "CorruptionError", "StorageError", "SwapError"]
__all__ += [name for names in _PACKAGES.values() for name in names]
__all__ += ["checkpointing", "zero"]

# For `import swapstore.zero` and the rest of DeepSpeed's modules. It is asked last.
sys.meta_path.append(_importing.Aliases())


def __getattr__(name: str) -> Any:
    if name in ("hf", "lightning"):
        return importlib.import_module(f"swapstore.{name}")
    for package, names in _PACKAGES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"swapstore.{package}"), name)
            return value
    if name in _names.MODULES or name in _names.MODULES[""] or name in _names.INSTEAD:
        return _importing.resolve("swapstore", "", name)
    raise AttributeError(f"module 'swapstore' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "hf"]
