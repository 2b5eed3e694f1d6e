"""Our optimizers, with the arguments and the defaults of `deepspeed.ops`."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from swapstore.errors import ConfigError
from swapstore.optim import Adam, Lion

Betas = tuple[float, float]


class _Adam(Adam):
    def __init__(self, params: ParamsT, bias_correction: bool, decoupled: bool, **rest: Any):
        super().__init__(params, decoupled_weight_decay=decoupled, **rest)
        if not all(group.get("bias_correction", bias_correction) for group in self.param_groups):
            raise ConfigError("swapstore's Adam does not support bias_correction=False.")


class DeepSpeedCPUAdam(_Adam):
    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(model_params, bias_correction, adamw_mode, amsgrad=amsgrad, **settings)
        _choose_width(self, fp32_optimizer_states)


class FusedAdam(_Adam):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, bias_correction, adam_w_mode, amsgrad=amsgrad, **settings)


def DeepSpeedCPULion(
    model_params: ParamsT,
    lr: float = 1e-3,
    betas: Betas = (0.9, 0.999),
    weight_decay: float = 0,
    fp32_optimizer_states: bool = True,
) -> Lion:
    optimizer = Lion(model_params, lr, betas, weight_decay)
    _choose_width(optimizer, fp32_optimizer_states)
    return optimizer


def FusedLion(
    params: ParamsT,
    lr: float = 1e-3,
    betas: Betas = (0.9, 0.999),
    weight_decay: float = 0,
    set_grad_none: bool = True,
) -> Lion:
    return Lion(params, lr, betas, weight_decay)


def DeepSpeedCPUAdagrad(
    model_params: ParamsT,
    lr: float = 1e-2,
    eps: float = 1e-10,
    weight_decay: float = 0,
    amsgrad: bool = False,
    fp32_optimizer_states: bool = True,
) -> torch.optim.Adagrad:
    return torch.optim.Adagrad(model_params, lr, weight_decay=weight_decay, eps=eps)


def _choose_width(optimizer: Adam | Lion, is_fp32: bool) -> None:
    """Otherwise the state is as wide as the weights."""
    weights = (p for group in optimizer.param_groups for p in group["params"])
    if not is_fp32 and all(p.itemsize == 2 for p in weights):
        optimizer.state_bits = 16
