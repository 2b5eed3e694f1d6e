"""A loop on Accelerate, with nothing of swapstore in it. Its one argument, if any, is a model.

swapstore run --nvme-path /mnt/nvme --host-memory 512MiB \\
    accelerate launch --config_file examples/zero3.yaml examples/accelerate_loop.py
"""

import sys

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXTS = [f"The square of {n} is {n * n}." for n in range(10, 22)]


def main(name: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    accelerator = Accelerator(gradient_accumulation_steps=2)  # first, so that loading streams
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    rows = AutoTokenizer.from_pretrained(name)(TEXTS, return_tensors="pt").input_ids
    loader = torch.utils.data.DataLoader(rows, batch_size=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for ids in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(input_ids=ids, labels=ids).loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print(f"loss {loss.item():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
