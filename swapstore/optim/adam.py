"""Adam and AdamW, as torch's with `AdamRule` for their arithmetic."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from swapstore.errors import ConfigError
from swapstore.kernels.rules import AdamRule
from swapstore.optim.base import RuleOptimizer


class Adam(RuleOptimizer, torch.optim.Adam):
    """`torch.optim.Adam` for paged weights. 16-bit ones get an fp32 master.

    `max_grad_norm` clips by the global norm in the same pass. `state_bits` is the width of the
    moments: 32, 16 or 8. With `update_in_backward`, each weight is updated as soon as its gradient
    is complete. A step whose gradients are not finite is skipped, with a warning. `foreach` and
    `fused` are accepted and change nothing.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        update_in_backward: bool = False,
        **options: Any,
    ) -> None:
        for name in ("capturable", "differentiable"):
            if options.get(name):
                raise ConfigError(f"{name}=True is not supported; use torch.optim.Adam for it.")
        super().__init__(
            *(params, lr, (float(betas[0]), float(betas[1])), eps, weight_decay, amsgrad),
            max_grad_norm=max_grad_norm,
            state_bits=state_bits,
            update_in_backward=update_in_backward,
            **options,
        )

    def _rule_for(self, dtype: str, group: dict[str, Any], step: float, scale: float) -> AdamRule:
        lr, beta1, beta2 = map(float, (group["lr"], *group["betas"]))
        eps, decay = float(group["eps"]), float(group["weight_decay"])
        decoupled, amsgrad = bool(group["decoupled_weight_decay"]), bool(group["amsgrad"])
        settings = lr, beta1, beta2, eps, decay, decoupled, amsgrad
        return AdamRule(dtype, step, *settings, gradient_scale=scale)

    def _update_with_torch(self, operands: list[Tensor], rule: AdamRule) -> None:
        weight, gradient, mean, square, *maximum = (
            torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in operands
        )
        gradient = gradient * rule.gradient_scale
        if rule.decoupled:
            weight.mul_(1 - rule.lr * rule.weight_decay)
        elif rule.weight_decay:
            gradient.add_(weight, alpha=rule.weight_decay)
        mean.lerp_(gradient, 1 - rule.beta1)
        square.mul_(rule.beta2).addcmul_(gradient, gradient, value=1 - rule.beta2)
        if maximum:
            square = torch.maximum(maximum[0], square, out=maximum[0])
        root = square.sqrt() / math.sqrt(1 - rule.beta2**rule.step)
        step_size = rule.lr / (1 - rule.beta1**rule.step)
        weight.addcdiv_(mean, root.add_(rule.eps), value=-step_size)


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with the additions of `swapstore.Adam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)
