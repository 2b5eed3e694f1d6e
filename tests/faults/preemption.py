"""Runs the recipe for pre-emption in docs/faults.md, as it is printed there."""

import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import torch

import swapstore

_PAGE = Path(__file__).parents[2] / "docs/faults.md"


def run_recipe(folder, model, loss_of, steps, signal_at):
    """Returns the steps that it took. SIGTERM arrives in the forward pass of step `signal_at`."""
    taken = []

    def forward(step):
        taken.append(step)
        if step == signal_at:
            os.kill(os.getpid(), signal.SIGTERM)
        return SimpleNamespace(loss=loss_of(model, step))

    (code,) = re.findall(r"^```python\n(.*?)^```", _PAGE.read_text(), re.S | re.M)
    names = {"swapstore": swapstore, "torch": torch, "model": model, "forward": forward}
    names["optimizer"] = swapstore.AdamW(model.parameters())
    names["loader"] = [{"step": step} for step in range(steps)]
    code = code.replace("model(**batch)", "forward(**batch)")
    exec(code.replace("run/preempted", str(folder)), names)
    return taken
