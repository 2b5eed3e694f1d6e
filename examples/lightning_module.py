"""A LightningModule on the strategy. It needs the `lightning` and `hf` extras.

python examples/lightning_module.py [FOLDER [MODEL [POOL]]]
"""

import sys

import lightning
import torch
from transformers import AutoTokenizer

from swapstore.hf import from_pretrained
from swapstore.lightning import SwapStoreStrategy

TEXTS = [f"The square of {n} is {n * n}." for n in range(10, 22)]


class Module(lightning.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def configure_model(self) -> None:
        if not hasattr(self, "net"):
            store = self.trainer.strategy.store
            self.net = from_pretrained(self.name, store, dtype=torch.float32).train()

    def training_step(self, ids: torch.Tensor) -> torch.Tensor:
        loss = self.net(input_ids=ids, labels=ids).loss
        self.print(f"loss {loss.item():.4f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def fit(module: Module, strategy: SwapStoreStrategy | str) -> None:
    rows = AutoTokenizer.from_pretrained(module.name)(TEXTS, return_tensors="pt").input_ids
    trainer = lightning.Trainer(
        strategy=strategy, devices=1, max_epochs=1, accumulate_grad_batches=2, barebones=True
    )
    trainer.fit(module, torch.utils.data.DataLoader(rows, batch_size=2))


def main(
    folder: str = "/var/tmp", name: str = "HuggingFaceTB/SmolLM2-135M", pool: str = "512MiB"
) -> None:
    fit(Module(name), SwapStoreStrategy(folder, host_memory=pool))


if __name__ == "__main__":
    main(*sys.argv[1:])
