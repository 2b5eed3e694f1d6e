"""SGD, as torch's with `SGDRule` for its arithmetic."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from swapstore.errors import ConfigError
from swapstore.kernels.arrays import MOMENTUM
from swapstore.kernels.rules import SGDRule, UpdateRule
from swapstore.optim.base import RuleOptimizer


class SGD(RuleOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, with the additions of `swapstore.Adam`."""

    _may_lack_count = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        if options.get("differentiable"):
            raise ConfigError("differentiable=True is not supported; use torch.optim.SGD for it.")
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov, **options)

    def _rule_for(self, dtype: str, group: dict[str, Any], step: float, scale: float) -> SGDRule:
        lr, momentum, dampening, decay = (
            float(group[name]) for name in ("lr", "momentum", "dampening", "weight_decay")
        )
        nesterov = bool(group["nesterov"])
        return SGDRule(dtype, step, lr, momentum, dampening, decay, nesterov, gradient_scale=scale)

    def _rule_of(
        self, parameter: Tensor, group: dict[str, Any], step: float = 1, scale: float = 1
    ) -> UpdateRule:
        names = self.state.get(parameter, {}).keys() & {MOMENTUM.name, MOMENTUM.coded[0].name}
        if step == 1 or not names:  # torch's buffer starts as the whole first gradient
            group = group | {"dampening": 0}
        return super()._rule_of(parameter, group, step, scale)

    def _update_with_torch(self, operands: list[Tensor], rule: SGDRule) -> None:
        weight, gradient, *buffers = operands
        change = (gradient * rule.gradient_scale).add_(weight, alpha=rule.weight_decay)
        for buffer in buffers:
            buffer.mul_(rule.momentum).add_(change, alpha=1 - rule.dampening)
            change = change.add_(buffer, alpha=rule.momentum) if rule.nesterov else buffer
        weight.add_(change, alpha=-rule.lr)
