"""Turns another library's optimizer into ours, in place, so that references to it stay good."""

from typing import Any

import torch
from torch.optim import Optimizer

from swapstore.optim import SGD, Adam, AdamW, Lion
from swapstore.optim.base import RuleOptimizer, configure, take_over

_FOR_TORCH: dict[type, type[RuleOptimizer]] = {
    torch.optim.Adam: Adam,
    torch.optim.AdamW: AdamW,
    torch.optim.SGD: SGD,
}
# By module. bitsandbytes' Adam decays as AdamW does.
_FOR_BITSANDBYTES: dict[str, type[RuleOptimizer]] = {
    "bitsandbytes.optim.adam": AdamW,
    "bitsandbytes.optim.adamw": AdamW,
    "bitsandbytes.optim.lion": Lion,
}


def is_from_bitsandbytes(cls: type) -> bool:
    return any(base.__module__.startswith("bitsandbytes.") for base in cls.__mro__)


def state_bits_of(optimizer: Any) -> int:
    """The width that it was made with."""
    if is_from_bitsandbytes(type(optimizer)):
        return int(optimizer.args.optim_bits)
    return optimizer.state_bits if isinstance(optimizer, RuleOptimizer) else 32


def obstacle_to_fast_path(optimizer: Optimizer) -> str | None:
    """Why it cannot become ours, if it cannot."""
    if isinstance(optimizer, RuleOptimizer):
        return None
    if _ours_for(optimizer) is None:
        return "only Adam, AdamW, SGD and Lion have a fast path, and not their subclasses"
    for name in ("capturable", "differentiable"):
        if any(group.get(name) for group in optimizer.param_groups):
            return f"it has {name}=True"
    patched = vars(optimizer).get("step")
    if patched and not hasattr(patched, "_wrapped_by_lr_sched"):
        return "its `step` has been replaced"
    return _obstacle_in_bitsandbytes(optimizer) if is_from_bitsandbytes(type(optimizer)) else None


def move_to_fast_path(optimizer: Any) -> RuleOptimizer:
    """Call it only if there is no obstacle."""
    if not isinstance(optimizer, RuleOptimizer) and (ours := _ours_for(optimizer)):
        bits, is_foreign = state_bits_of(optimizer), is_from_bitsandbytes(type(optimizer))
        if is_foreign:
            defaults = ours([{"params": []}]).defaults
            for settings in (optimizer.defaults, *optimizer.param_groups):
                settings.update(defaults | settings)
        for state in optimizer.state.values():
            if "momentum_buffer" in state:  # torch's SGD does not count its steps
                state.setdefault("step", torch.ones((), dtype=torch.float32, device="cpu"))
        take_over(optimizer, ours)
        configure(optimizer, bits, False)
    assert isinstance(optimizer, RuleOptimizer)
    return optimizer


def _ours_for(optimizer: Optimizer) -> type[RuleOptimizer] | None:
    cls = type(optimizer)
    return _FOR_TORCH.get(cls) or _FOR_BITSANDBYTES.get(cls.__module__)


def _obstacle_in_bitsandbytes(optimizer: Any) -> str | None:
    if any(optimizer.state.values()):
        return "it already has state in bitsandbytes' format"
    extras = {"max_unorm": 0, "skip_zeros": False, "percentile_clipping": 100}
    for name, off in extras.items():
        if getattr(optimizer.args, name, off) != off:
            return f"it has {name}={getattr(optimizer.args, name)}"
    manager = optimizer.mng
    overrides = [
        *manager.pid2config.values(),
        *(c for *_, c in manager.module_weight_config_triple),
    ]
    if names := sorted({name for override in overrides for name in override} - {"optim_bits"}):
        return f"bitsandbytes' GlobalOptimManager overrides {', '.join(names)}"
    return None
