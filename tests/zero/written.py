"""The runs in `saved/`, which DeepSpeed 0.20.3 itself trained and saved.

Each has a checkpoint after three steps, and in `later.pt` the masters then and after three more.
To write one again, with DeepSpeed installed:

    torchrun --standalone --nproc-per-node RANKS tests/zero/written.py NAME
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

SAVED = Path(__file__).with_name("saved")
# The ranks that wrote it, its stage, its precision, and where its optimizer was.
RUNS = {
    "stage1": (3, 1, "fp32", "none"),
    "stage2": (2, 2, "bf16", "cpu"),
    "stage2-fp16": (1, 2, "fp16", "none"),
    "stage3": (3, 3, "fp32", "cpu"),
    "stage3-nvme": (2, 3, "bf16", "nvme"),
}
CLIENT_STATE = {"epoch": 2, "args": argparse.Namespace(seed=1), "seen": torch.arange(6)[::2]}


class Model(nn.Module):
    """With tied and frozen weights, a buffer, and sizes that no number of ranks divides."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(23, 47)
        self.frozen = nn.Linear(47, 47).requires_grad_(False)
        self.hidden = nn.Linear(47, 47)
        self.head = nn.Linear(47, 23, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("order", torch.randperm(47))

    def forward(self, ids):
        hidden = self.hidden(self.frozen(self.embedding(ids))[:, self.order]).tanh()
        return nn.functional.cross_entropy(self.head(hidden).float(), (3 * ids) % 23)


def config_of(name, folder):
    _, stage, precision, device = RUNS[name]
    zero = {"stage": stage, "sub_group_size": 500}
    if device != "none":
        zero["offload_optimizer"] = {"device": device}
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 0,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 9}},
        "zero_optimization": zero,
    }
    if device == "none":
        config["optimizer"]["params"]["torch_adam"] = True
    if device == "nvme":
        zero["offload_optimizer"] |= {"nvme_path": str(folder), "buffer_count": 8}
        config["aio"] = {"block_size": 4096}
    if precision == "fp16":
        config["fp16"] = {"enabled": True, "initial_scale_power": 17, "hysteresis": 1}  # it falls
    return config | ({"bf16": {"enabled": True}} if precision == "bf16" else {})


def start(library, config, seed):
    model = Model(seed)
    groups = [
        {"params": [model.embedding.weight, model.hidden.weight]},
        {"params": [model.hidden.bias], "weight_decay": 0.0},
    ]
    return library.initialize(model=model, model_parameters=groups, config=config)[0]


def train(engine, steps):
    """All ranks see the same batch, so their number does not matter."""
    for step in steps:
        engine.backward(engine(torch.arange(step, step + 8)))
        engine.step()


def outcome(library, engine):
    trained = [(name, p) for name, p in engine.module.named_parameters() if p.requires_grad]
    return {
        "masters": {n: library.utils.safe_get_full_fp32_param(p).clone() for n, p in trained},
        "lr": engine.get_lr(),
        "scale": engine.optimizer.cur_scale,
    }


if __name__ == "__main__":
    import deepspeed

    # So that it swaps tensors this small, and trains in fp16 on any CPU.
    sys.modules["deepspeed.runtime.swap_tensor.optimizer_utils"].MIN_AIO_BYTES = 1024
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    name, folder = sys.argv[1], SAVED.resolve() / sys.argv[1]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # so that no path of this machine is saved
        engine = start(deepspeed, config_of(name, "swap"), seed=0)
        assert engine.world_size == RUNS[name][0]
        train(engine, range(3))
        engine.save_checkpoint(folder, client_state=CLIENT_STATE)
        saved = outcome(deepspeed, engine)
        train(engine, range(3, 6))
        later = outcome(deepspeed, engine)
        if not engine.global_rank:
            torch.save({"saved": saved, "later": later}, folder / "later.pt")
            for script in folder.glob("*.py"):
                script.unlink()
