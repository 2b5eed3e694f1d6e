"""Lion (Chen et al., 2023), which moves each weight by the sign of its momentum."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from swapstore.errors import ConfigError
from swapstore.kernels.rules import LionRule
from swapstore.optim.base import RuleOptimizer


class Lion(RuleOptimizer):
    """Lion with decoupled weight decay, and with the additions of `swapstore.Adam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Any,
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0):
            raise ConfigError(f"lr={lr} and weight_decay={weight_decay} must not be negative.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ConfigError(f"betas={betas!r} must be two numbers from 0 up to 1.")
        defaults = {"lr": lr, "betas": tuple(map(float, betas)), "weight_decay": weight_decay}
        super().__init__(params, defaults, **options)

    def _rule_for(self, dtype: str, group: dict[str, Any], step: float, scale: float) -> LionRule:
        lr, beta1, beta2, decay = map(float, (group["lr"], *group["betas"], group["weight_decay"]))
        return LionRule(dtype, step, lr, beta1, beta2, decay, gradient_scale=scale)

    def _update_with_torch(self, operands: list[Tensor], rule: LionRule) -> None:
        weight, gradient, mean = operands
        gradient = gradient * rule.gradient_scale
        direction = mean.lerp(gradient, 1 - rule.beta1).sgn_()
        weight.mul_(1 - rule.lr * rule.weight_decay).add_(direction, alpha=-rule.lr)
        mean.lerp_(gradient, 1 - rule.beta2)
