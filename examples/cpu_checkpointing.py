"""A BERT on one device, with and without `cpu_checkpointing`, and what each keeps for backward."""

import sys
import tempfile

import torch
from torch.profiler import profile
from transformers import BertConfig, BertForSequenceClassification

import swapstore as deepspeed


def make_config(folder: str, cpu_checkpointing: bool) -> dict:
    return {
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "zero_optimization": {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": folder}},
        "activation_checkpointing": {"cpu_checkpointing": cpu_checkpointing},
        "swapstore": {"host_memory": "4MiB"},
    }


def make_model() -> BertForSequenceClassification:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=256, num_hidden_layers=8, **sizes))
    model.gradient_checkpointing_enable()
    return model


def loss_of(model) -> torch.Tensor:
    ids = torch.randint(256, (64, 64)).to(model.device)
    return model(input_ids=ids, labels=ids[:, 0] % 2).loss


def measured_step(engine) -> tuple[float, int]:
    """The loss, and the bytes that the forward pass left allocated on the device."""
    with profile(profile_memory=True) as trace:
        loss = loss_of(engine)
    engine.backward(loss)
    engine.step()
    usage = "self_cpu_memory_usage" if loss.is_cpu else "self_device_memory_usage"
    return loss.item(), sum(getattr(event, usage) for event in trace.events())


def main(folder: str) -> None:
    for cpu_checkpointing in (False, True):
        config = make_config(folder, cpu_checkpointing)
        with deepspeed.initialize(model=make_model(), config=config)[0] as engine:
            loss, kept = measured_step(engine)
        print(f"cpu_checkpointing={cpu_checkpointing}: loss {loss:.4f}, {kept:,} bytes kept")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else "/var/tmp") as swap:
        main(swap)
