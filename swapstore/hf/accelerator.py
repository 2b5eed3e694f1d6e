"""The Trainer does its moving, wrapping, clipping and stepping through accelerate. These take that
over by way of accelerate's public methods, which change less often than the Trainer's private."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from swapstore.distributed.sharding import rebind
from swapstore.errors import ConfigError
from swapstore.optim.base import all_parameters
from swapstore.training.accumulation import Accumulator
from swapstore.training.scaling import LossScaler
from swapstore.training.updater import Updater


class SteppedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    def __init__(self, optimizer: Optimizer, gradients: Accumulator) -> None:
        super().__init__(optimizer, device_placement=False)
        self.updater = Updater(optimizer, gradients)
        state = self.gradient_state
        gradients.is_boundary = lambda: bool(state.sync_gradients)

    def step(self, closure: Any = None) -> None:
        if self.gradient_state.sync_gradients:
            self._is_overflow = not self.updater.step()


class PagedAccelerator(Accelerator):  # type: ignore[misc]
    loss_scaler: LossScaler
    adopt: Callable[[Optimizer], None]  # applies the config to an optimizer
    place_other: Callable[[nn.Module], None]  # pages a reference, reward or teacher model
    updater: Updater | None = None

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """It is not wrapped. `torch.compile` would run its operations eagerly."""
        if model not in self._models:
            self.place_other(model)
            self._models.append(model)
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Optimizer:
        if not isinstance(optimizer, SteppedOptimizer):
            rebind(optimizer)
            self.adopt(optimizer)
            parameters = functools.partial(_parameters_of, self._models, optimizer)
            optimizer = SteppedOptimizer(optimizer, Accumulator(parameters, self.loss_scaler))
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        self.updater = optimizer.updater
        return optimizer

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if "learning_rate" in kwargs:
            raise ConfigError("Optimizers that step during backward, like LOMO, are not supported.")
        share = loss / self.gradient_accumulation_steps
        if self.updater is None:  # a script calls `training_step` itself
            parameters = functools.partial(_parameters_of, self._models, None)
            Accumulator(parameters, self.loss_scaler).backward(share, **kwargs)
        else:
            self.updater.gradients.backward(share, **kwargs)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        if norm_type != 2 or self.updater is None:
            raise ConfigError("The Trainer clips only by the 2-norm, and only while it trains.")
        return torch.tensor(self.updater.clip(parameters, max_norm))

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        yield


def _parameters_of(models: list[nn.Module], optimizer: Optimizer | None) -> list[Tensor]:
    """The Trainer clips all of the model's, whether the optimizer has them or not."""
    stepped = [] if optimizer is None else all_parameters(optimizer)
    return [*(parameter for model in models for parameter in model.parameters()), *stepped]
