"""Saving and loading 3 GiB of training state through a 256 MiB pool, beside the drive's speed.

The swap file and the checkpoint share the drive, so each byte crosses it twice, and a weight that
is loaded three times: it is verified before it may overwrite anything.
"""

import contextlib
import re
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import swapstore
from swapstore.cli.bandwidth import Rig
from swapstore.store import Access


def traffic():
    counts = re.findall(r"^(?:read|write)_bytes: (\d+)", Path("/proc/self/io").read_text(), re.M)
    return sum(map(int, counts))


@pytest.fixture
def run(folder):
    with swapstore.Store(folder, "256MiB") as store:
        with swapstore.building(store):
            model = nn.Sequential(*(nn.Linear(1024, 4096) for _ in range(64)))
        optimizer = swapstore.AdamW(model.parameters())
        sum(layer(torch.randn(4, 1024)).square().sum() for layer in model).backward()
        optimizer.step()
        optimizer.zero_grad()
        store.flush()
        yield Path(folder, "checkpoint"), model, optimizer


@pytest.mark.parametrize("action", ["save", "load"])
def test_checkpoint(versus, folder, run, action):
    path, model, _ = run
    swapstore.save_checkpoint(*run)
    size = sum(file.stat().st_size for file in path.iterdir())

    def ours():
        started, before = time.perf_counter(), traffic()
        if action == "save":
            swapstore.save_checkpoint(*run)
        else:
            swapstore.load_checkpoint(path, model, swapstore.AdamW(model.parameters()))
        seconds = time.perf_counter() - started
        print(f"{size / seconds / 1e9:.2f} GB/s of checkpoint")
        return (traffic() - before) / seconds / 1e9

    def drive():
        speeds = [rig.bandwidth(access, 1) for access in (Access.READ, Access.OVERWRITE)]
        return 2 / sum(1 / speed for speed in speeds)

    with contextlib.closing(Rig([Path(folder)], 2 << 30)) as rig:
        rig.lay_out(seconds=30)
        name = f"{action.capitalize()} a checkpoint, traffic"
        versus(name, "GB/s", ours, "the drive, read and write", drive, target=0.7)
