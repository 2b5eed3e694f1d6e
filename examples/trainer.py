"""The Trainer with an all-"auto" config, saving at every step and keeping the best model."""

import os
import sys
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from swapstore.hf import Trainer, TrainingArguments  # instead of transformers' own

DATA = [{"input_ids": ids, "labels": ids} for ids in torch.arange(64).unfold(0, 16, 1)]
OPTIONS = {
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "learning_rate": 1e-3,
    "weight_decay": 0.1,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "save_steps": 1,
    "save_total_limit": 2,
    "load_best_model_at_end": True,
    "disable_tqdm": True,
}


def make_config(folder: str) -> dict:
    params = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
    return {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": params},
        "zero_optimization": {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": folder}},
        "swapstore": {"host_memory": "1MiB"},
    }


def make_model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=3, **sizes))


def main(folder: str) -> None:
    is_alone = os.environ.get("WORLD_SIZE", "1") == "1"  # Adafactor cannot be sharded
    for optim in ["adamw_torch", "adafactor"] if is_alone else ["adamw_torch"]:
        output = f"{folder}/{optim}"
        args = TrainingArguments(output, deepspeed=make_config(folder), optim=optim, **OPTIONS)
        trainer = Trainer(make_model(), args, train_dataset=DATA[:40], eval_dataset=DATA[40:])
        trainer.train()
        print(f"{optim}: the best model's loss is {trainer.evaluate()['eval_loss']:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else "/var/tmp") as swap:
        main(swap)
