"""The state of the global random generators: torch's, Python's and numpy's."""

import random
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

# Puts the program's own generators back, where a micro-batch has been given others.
before_capture: ContextVar[Callable[[], object]] = ContextVar("before_capture", default=bool)


def capture() -> dict[str, Any]:
    before_capture.get()()
    state = {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state_all()
    return state


def check(state: dict[str, Any]) -> None:
    """Raises if `restore` would, and changes nothing."""
    generator = state["numpy"]
    # numpy takes any position, and would then read outside its state.
    if generator["bit_generator"] == "MT19937" and not 0 <= generator["state"]["pos"] <= 624:
        raise ValueError("numpy's generator is at an impossible position")
    present = capture()
    try:
        restore(state)
    finally:
        restore(present)


def restore(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    for device, generator in enumerate(state.get("cuda", [])[: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(generator, device)
