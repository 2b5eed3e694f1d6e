"""Objects that users pickle. Run with the release first on PYTHONPATH, it writes `released/`."""

from pathlib import Path

import torch
from torch import nn

import swapstore

FOLDER = Path(__file__).parent / "released"
CONFIG = {
    "train_batch_size": "auto",
    "bf16": {"enabled": False},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
    "zero_optimization": {"stage": 3, "overlap_comm": True, "offload_param": {"device": "cpu"}},
    "swapstore": {"host_memory": "4MiB"},
}
SCHEDULES = {
    "LRRangeTest": {},
    "OneCycle": {"cycle_min_lr": 0.001, "cycle_max_lr": 0.01},
    "WarmupLR": {},
    "WarmupDecayLR": {"total_num_steps": 9, "warmup_num_steps": 2},
    "WarmupCosineLR": {"total_num_steps": 9, "warmup_num_steps": 2},
}
ERRORS = ("SwapError", "ConfigError", "BudgetError", "StorageError", "CorruptionError")
OPTIMIZERS = {
    "adam": (swapstore.Adam, torch.float32),
    "adamw-bf16": (swapstore.AdamW, torch.bfloat16),
    "adamw-fp16": (swapstore.AdamW, torch.float16),
    "torch-adamw": (torch.optim.AdamW, torch.float32),
}


def new_model(dtype=torch.float32):
    model = nn.Linear(4, 2, bias=False, dtype=dtype)
    with torch.no_grad():
        model.weight.copy_(torch.arange(8).view(2, 4) / 8)
    return model


def step(model, optimizer):
    optimizer.zero_grad()
    (model.weight**2).sum().backward()
    optimizer.step()


def trained(name, store):
    """A paged model and its optimizer, after one step."""
    kind, dtype = OPTIMIZERS[name]
    model = swapstore.offload(new_model(dtype), store, "cpu")
    step(model, optimizer := kind(model.parameters(), lr=0.01))
    return model, optimizer


def scheduler(name):
    """After one step."""
    config = {"scheduler": {"type": name, "params": SCHEDULES[name]}}
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters())
    engine, *_, made = swapstore.initialize(model=model, optimizer=optimizer, config=config)
    made.step()
    return engine, made


def training_arguments():
    return swapstore.hf.TrainingArguments(
        "output", deepspeed=CONFIG, use_cpu=True, max_steps=4, learning_rate=0.01, report_to=[]
    )


if __name__ == "__main__":
    with swapstore.Store(None, "4MiB") as store:
        torch.save({name: trained(name, store) for name in OPTIMIZERS}, FOLDER / "training.pt")
        torch.save(store.stats(), FOLDER / "stats.pt")
    engines, schedulers = zip(*map(scheduler, SCHEDULES), strict=True)
    torch.save(dict(zip(SCHEDULES, schedulers, strict=True)), FOLDER / "schedulers.pt")
    torch.save(engines[0].module, FOLDER / "module.pt")
    torch.save(swapstore.load_config(CONFIG), FOLDER / "config.pt")
    torch.save([getattr(swapstore, name)("Why.") for name in ERRORS], FOLDER / "errors.pt")
    trainer = swapstore.hf.Trainer(new_model(), training_arguments())
    torch.save(trainer.args, FOLDER / "training_args.bin")
