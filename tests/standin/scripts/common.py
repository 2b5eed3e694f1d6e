"""Shared by these scripts, which know nothing of swapstore."""

import json
import os
from pathlib import Path

import torch

DATA = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 46).unfold(0, 12, 1)]


def losses_of(trainer, key="loss"):
    return [log[key] for log in trainer.state.log_history if key in log]


def report(folder, engine, **results):
    if hasattr(engine, "store"):
        stats = engine.store.stats()
        results |= {"written": stats.written_bytes, "read": stats.read_bytes}
        if tier := getattr(getattr(next(engine.parameters()), "_storage", None), "tier", None):
            results["uploaded"] = {str(tier.device): tier.uploads.moved_bytes}
    if not int(os.environ.get("RANK", 0)):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "result.json").write_text(json.dumps(results))
