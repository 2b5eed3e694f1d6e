"""Lightning modules, and as a program, their comparison with plain Lightning on two ranks."""

import sys

import lightning as L
import torch
from oracle import mlp
from torch import nn
from torch.utils.data import DataLoader

import swapstore
from swapstore.lightning import SwapStoreStrategy

DATA = torch.randn(16, 128, generator=torch.Generator().manual_seed(0))
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Regression(L.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.losses = None, []

    def configure_model(self):
        if self.net is None:
            self.net = mlp(depth=4, seed=self.hparams.seed)
            self.gain = nn.Parameter(torch.ones(128))

    def forward(self, batch):
        return self.net(batch) * self.gain

    def training_step(self, batch):
        loss = (self(batch) - batch.flip(1)).float().square().mean()
        self.losses.append(self.trainer.strategy.reduce(loss.detach().clone()).item())
        return loss

    def validation_step(self, batch):
        self.log("error", (self(batch) - batch.flip(1)).float().square().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2, eps=1e-5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Adversaries(Regression):
    """Two optimizers, stepped by hand."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.automatic_optimization = False

    def configure_model(self):
        if self.net is None:
            super().configure_model()
            self.critic = mlp(depth=2, seed=self.hparams.seed + 5)

    def training_step(self, batch):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            with self.toggled_optimizer(optimizer):
                loss = sign * (self.critic(self(batch)) - batch).square().mean()
                optimizer.zero_grad()
                self.manual_backward(loss)
                self.clip_gradients(optimizer, 0.1)
                optimizer.step()
            self.losses.append(self.trainer.strategy.reduce(loss.detach().clone()).item())

    def configure_optimizers(self):
        return [
            torch.optim.Adam([*self.net.parameters(), self.gain], lr=1e-2, eps=1e-5),
            torch.optim.RMSprop(self.critic.parameters(), lr=1e-3, eps=1e-5),
        ]


def paged(folder, **options):
    return SwapStoreStrategy(folder / "swap", "256KiB", **options)


def fit(model, strategy="auto", devices=1, epochs=2, resume=None, callback=None, **options):
    trainer = L.Trainer(
        accelerator="cpu",
        strategy=strategy,
        devices=devices,
        max_epochs=epochs,
        callbacks=callback,
        enable_checkpointing=bool(callback),
        use_distributed_sampler=devices == 1,
        **QUIET | options,
    )
    share = DATA[trainer.global_rank :: devices]
    loader = DataLoader(share, batch_size=4 // devices)
    trainer.fit(model, loader, loader, ckpt_path=resume)
    return trainer


def checkpointing(folder):
    return L.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", "error", save_last=True)


if __name__ == "__main__":
    from pathlib import Path

    folder = Path(sys.argv[1])
    cases = {Regression: {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}, Adversaries: {}}
    for cls, options in cases.items():
        saves = folder / cls.__name__
        fit(first := cls(), paged(folder), 2, 1, callback=checkpointing(saves), **options)
        trainer = fit(second := cls(1), paged(folder), 2, resume=saves / "last.ckpt", **options)
        assert trainer.strategy.store.stats().read_bytes
        assert second.net[0].weight.to_local().shape == (64, 128)
        swapstore.export_weights(saves / "final", second)
        torch.save(first.losses + second.losses, saves / f"losses{trainer.global_rank}.pt")
