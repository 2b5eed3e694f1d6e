"""The Trainer does its moving, wrapping, clipping and stepping through accelerate. These take that
over by way of accelerate's public methods, which change less often than the Trainer's private."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from swapstore.engine.optimizers import move_to_fast_path
from swapstore.engine.scaling import LossScaler
from swapstore.engine.sharding import rebind
from swapstore.engine.stepping import Stepper
from swapstore.errors import ConfigError


class SteppedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    def __init__(self, optimizer: Optimizer, scaler: LossScaler) -> None:
        super().__init__(optimizer, device_placement=False)
        rebind(optimizer)
        move_to_fast_path(optimizer)
        self.stepper = Stepper(optimizer, scaler)

    def step(self, closure: Any = None) -> None:
        if self.gradient_state.sync_gradients:
            self._is_overflow = not self.stepper.step()


class PagedAccelerator(Accelerator):  # type: ignore[misc]
    loss_scaler: LossScaler
    stepper: Stepper | None = None

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """It is where it belongs already. `torch.compile` would run its operations eagerly."""
        if model not in self._models:
            self._models.append(model)
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Optimizer:
        if not isinstance(optimizer, SteppedOptimizer):
            optimizer = SteppedOptimizer(optimizer, self.loss_scaler)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        self.stepper = optimizer.stepper
        return optimizer

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if "learning_rate" in kwargs:
            raise ConfigError("Optimizers that step during backward, like LOMO, are not supported.")
        scale = self.loss_scaler.scale
        loss = loss / self.gradient_accumulation_steps
        (loss if scale == 1 else loss.float() * scale).backward(**kwargs)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        if norm_type != 2 or self.stepper is None:
            raise ConfigError("The Trainer clips only by the 2-norm, and only while it trains.")
        return torch.tensor(self.stepper.clip(parameters, max_norm, self.loss_scaler.scale))

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        yield
