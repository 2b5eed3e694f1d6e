"""A language model on NVMe from a minimal config, which shows what lives where as it trains."""

import sys
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import swapstore as deepspeed


def make_config(folder: str) -> dict:
    return {
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
        "zero_optimization": {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": folder}},
        "steps_per_print": 2,
        # What fits in the pool stays in RAM, and this model would fit in the default one.
        "swapstore": {"host_memory": "2MiB"},
    }


def make_model() -> GPT2LMHeadModel:
    torch.manual_seed(0)
    sizes = {"n_embd": 128, "n_layer": 4, "n_head": 4, "n_positions": 64}
    return GPT2LMHeadModel(GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes))


def loss_of(model, step: int) -> torch.Tensor:
    ids = torch.tensor([list(f"Step {step}: the weights live on a drive.".encode())])
    return model(input_ids=ids.to(model.device), labels=ids.to(model.device)).loss


def main(folder: str) -> None:
    config = make_config(folder)
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = make_model()
    engine, *_ = deepspeed.initialize(model=model, config=config)
    for step in range(6):
        engine.backward(loss_of(engine, step))
        engine.step()
    stats = engine.store.stats()
    print(f"{stats.stored_bytes:,} bytes of state, of which {stats.resident_bytes:,} are in RAM")
    engine.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else "/var/tmp") as swap:
        main(swap)
