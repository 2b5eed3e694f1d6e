"""TRL's SFTTrainer, with nothing of swapstore in it. Its one argument, if any, is a model.

swapstore run --nvme-path /mnt/nvme --host-memory 512MiB --interleave \\
    accelerate launch --config_file examples/zero3.yaml examples/trl_sft.py
"""

import sys

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

TEXTS = [f"The square of {n} is {n * n}." for n in range(10, 22)]


def main(name: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    config = SFTConfig(
        model_init_kwargs={"dtype": torch.float32},
        bf16=False,
        learning_rate=1e-4,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = SFTTrainer(name, config, train_dataset=Dataset.from_dict({"text": TEXTS}))
    trainer.train()
    for log in trainer.state.log_history[:-1]:
        print(f"loss {log['loss']:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
