"""Adapters on a 4-bit base that is larger than the pool. It needs peft and bitsandbytes.

python examples/qlora.py [FOLDER [MODEL [POOL]]]
"""

import sys

import peft
import torch
from transformers import AutoTokenizer, BitsAndBytesConfig, PreTrainedModel

import swapstore

TEXTS = [f"The square of {n} is {n * n}." for n in range(10, 22)]
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def with_adapters(base: PreTrainedModel) -> peft.PeftModel:
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).train()


def train(model: peft.PeftModel, name: str) -> None:
    # The adapters are small, so they stay in RAM, with any optimizer.
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for ids in AutoTokenizer.from_pretrained(name)(TEXTS, return_tensors="pt").input_ids.split(3):
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.4f}")


def main(
    folder: str = "/var/tmp", name: str = "HuggingFaceTB/SmolLM2-135M", pool: str = "64MiB"
) -> None:
    with swapstore.Store(folder, host_memory=pool) as store:
        quantization = BitsAndBytesConfig(**NF4)
        base = swapstore.hf.from_pretrained(name, store, quantization_config=quantization)
        train(with_adapters(base), name)
        print(f"{store.stats().read_bytes:,} bytes were read from the drive.")


if __name__ == "__main__":
    main(*sys.argv[1:])
