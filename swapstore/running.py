"""Whether this process stands in for DeepSpeed, and what `swapstore run` has told it."""

import json
import os
from typing import Any

VARIABLE = "SWAPSTORE_RUN"  # JSON: the config's dotted keys that the options override
USE_DEEPSPEED = "ACCELERATE_USE_DEEPSPEED"  # `accelerate launch` sets it from its yaml

is_standing_in = False  # `import deepspeed` gives swapstore


def overrides() -> dict[str, Any]:
    given: dict[str, Any] = json.loads(os.environ.get(VARIABLE) or "{}")
    return given


def accelerate_wants_deepspeed() -> bool:
    return os.environ.get(USE_DEEPSPEED, "").lower() == "true"
