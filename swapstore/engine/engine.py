"""The object that a DeepSpeed script trains through."""

from typing import Any

import torch
from torch import Tensor, nn

from swapstore.engine.config import Config
from swapstore.errors import ConfigError
from swapstore.optim import clip_grad_norm_
from swapstore.store import Store


class Engine(nn.Module):
    """Call it for the forward pass, then `backward(loss)` and `step()`, once per micro-batch."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        lr_scheduler: Any,
        config: Config,
        store: Store,
    ) -> None:
        super().__init__()
        self.module = module
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.store = store
        self.micro_steps = 0
        self.global_steps = 0
        self._config = config

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> Tensor:
        """Accumulates this micro-batch's share of the gradient; returns its share of the loss."""
        share = loss / self._config.accumulation_steps
        share.backward(retain_graph=retain_graph)
        return share

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` will update the weights."""
        return (self.micro_steps + 1) % self._config.accumulation_steps == 0

    def step(self) -> None:
        if self.optimizer is None:
            raise ConfigError(
                'There is no optimizer. Add an "optimizer" section to the config, '
                "or pass `optimizer=` to initialize."
            )
        if self.is_gradient_accumulation_boundary():
            if max_norm := self._config.gradient_clipping:
                groups = self.optimizer.param_groups
                clip_grad_norm_([p for group in groups for p in group["params"]], max_norm)
            self.optimizer.step()
            self.optimizer.zero_grad()
            if self.lr_scheduler is not None:
                self.lr_scheduler.step()
            self.global_steps += 1
        self.micro_steps += 1
