"""LoRA on an fp16 model, from a config full of "auto" and with no Trainer. It needs peft."""

import sys
import tempfile

import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import swapstore as deepspeed

SEQUENCES = [torch.arange(start, start + 16) for start in range(32)]


def make_config(folder: str) -> dict:
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "fp16": {"enabled": "auto"},  # on, because the model is fp16
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "eps": 1e-6}},
        "zero_optimization": {
            "stage": 3,
            "offload_param": {"device": "nvme", "nvme_path": folder},
            "reduce_bucket_size": "auto",
            "stage3_prefetch_bucket_size": "auto",
        },
        "swapstore": {"host_memory": "512KiB"},
    }


def make_base() -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=4, **sizes)).half()


def make_model() -> peft.PeftModel:
    return peft.get_peft_model(make_base(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))


def start(model: peft.PeftModel, folder: str):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    engine, _, loader, _ = deepspeed.initialize(
        model=model, model_parameters=trainable, training_data=SEQUENCES, config=make_config(folder)
    )
    return engine, loader


def loss_of(model, ids: torch.Tensor) -> torch.Tensor:
    ids = ids.to(model.device)
    return model(input_ids=ids, labels=ids).loss


def main(folder: str) -> None:
    engine, loader = start(make_model(), folder)
    sample = torch.stack(SEQUENCES[:4])
    print(f"Before training: {loss_of(engine, sample).item():.4f}")
    for ids in loader:
        engine.backward(loss_of(engine, ids))
        engine.step()
    print(f"After training:  {loss_of(engine, sample).item():.4f}")

    engine.save_pretrained(f"{folder}/adapter")
    reloaded = peft.PeftModel.from_pretrained(make_base().to(engine.device), f"{folder}/adapter")
    print(f"Saved adapter:   {loss_of(reloaded, sample).item():.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else "/var/tmp") as swap:
        main(swap)
