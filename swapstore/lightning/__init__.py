"""PyTorch Lightning support. It needs the `lightning` extra."""

import importlib.util

from swapstore.errors import ConfigError

if importlib.util.find_spec("lightning") is None:
    raise ConfigError(
        "swapstore.lightning needs Lightning, which is not installed. Install swapstore with its "
        "`lightning` extra, or run: pip install lightning"
    )

from swapstore.lightning.strategy import SwapStoreStrategy

__all__ = ["SwapStoreStrategy"]
