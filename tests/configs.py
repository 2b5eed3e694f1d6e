"""Configs for the engine's and the Trainer's tests."""

import os
from pathlib import Path

import pytest

from swapstore.engine.config.reading import read_config

# A folder of other people's configs, which are not ours to include.
_COLLECTION = Path(os.environ.get("REAL_CONFIGS", Path(__file__).parents[2] / "shared/configs"))
REAL = [pytest.param(path, id=path.stem) for path in sorted(_COLLECTION.glob("*.json"))]

ADAMW = {"lr": 1e-3, "weight_decay": 0.1, "eps": 1e-6}


def nvme_config(folder, **more):
    offload = {"device": "nvme", "nvme_path": str(folder)}
    return {
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "gradient_clipping": 0,
        "zero_optimization": {"stage": 3, "offload_param": offload, "offload_optimizer": offload},
        "swapstore": {"host_memory": "1MiB"},
        **more,
    }


def redirected(path, folder):
    config = read_config(path)
    for section in config["zero_optimization"].values():
        if isinstance(section, dict) and section.get("device") == "nvme":
            section["nvme_path"] = str(folder)
            config["swapstore"] = {"host_memory": "1MiB"}
    return config
