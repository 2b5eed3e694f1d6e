"""Trains a model many times its pool, alone or under torchrun, and reports or meets a fault."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import torch
import torch.distributed.fsdp
from configs import nvme_config
from torch import nn

import swapstore
from swapstore.store import blocks_of

BUDGET_MIB, LAYERS, WIDTH = 16, 24, 1024


def resident_mib(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def train(folder, fault=None):
    config = nvme_config(f"{folder}/{{local_rank}}", swapstore={"host_memory": BUDGET_MIB << 20})
    torch.optim.SGD([torch.zeros(1)])  # imports the rest of torch
    before = resident_mib("VmRSS")
    with swapstore.zero.Init(config=config):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    engine = swapstore.initialize(model=model, config=config)[0]
    moved = []
    for step in range(4):
        if fault and (step, engine.global_rank) == (2, 1):
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            os.ftruncate(blocks_of(engine.store).drives.files[0].fd, 0)
        engine.backward(engine(torch.ones(2, WIDTH)).sum())
        stats = engine.store.stats()
        moved.append(stats.read_bytes + stats.written_bytes)
        engine.step()
    return {
        "growth_mib": resident_mib("VmHWM") - before,
        "disk": stats.disk_bytes,
        "traffic": moved[3] - moved[1],
        "drive": stats.drives[0].path,
    }


if __name__ == "__main__":
    report = train(*sys.argv[1:])
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(report))
