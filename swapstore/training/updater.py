"""One update, for the engine and every trainer: reduce, clip, and step unless it overflowed."""

import math
from collections.abc import Iterable
from typing import Any
from weakref import WeakMethod, ref

from torch import Tensor
from torch.optim import Optimizer

from swapstore.distributed import lockstep
from swapstore.errors import ConfigError
from swapstore.optim.base import RuleOptimizer, all_parameters, skip_step
from swapstore.optim.clipping import clip_factor, global_norm
from swapstore.optim.in_backward import check_no_clipping
from swapstore.optim.masters import step_on_masters
from swapstore.optim.passes import watch_weights
from swapstore.store import signals
from swapstore.training.accumulation import Accumulator, scale_gradients

_STEPPING = "_in_updater"  # on the optimizer, which several engines may share


class Updater:
    """It also takes over `optimizer.step()`, so that a script's own call makes a whole update."""

    def __init__(self, optimizer: Optimizer, gradients: Accumulator, max_norm: float = 0) -> None:
        self.optimizer = optimizer
        self.gradients = gradients
        self.scaler = gradients.scaler
        self.max_norm = max_norm  # unless the loop calls `clip`; 0 is off
        self.norm: float | None = None  # of the latest gradients, before clipping
        self.was_applied = False  # whether the latest `step` updated the weights
        self._is_clipped = False
        self._publish(overflowed=False)
        self._redirect_step()
        self._check_settings(max_norm)
        if isinstance(optimizer, RuleOptimizer):
            optimizer._in_backward.ask_owner = WeakMethod(gradients.is_last_pass)
            if optimizer.update_in_backward:  # it may be older than the model's paging
                watch_weights(optimizer)

    def clip(self, parameters: Iterable[Tensor], max_norm: float) -> float:
        """Returns the norm that the gradients had."""
        self._clip(list(parameters), max_norm)
        assert self.norm is not None
        self._is_clipped = True
        return self.norm

    def step(self) -> bool:
        """Says whether the weights were updated."""
        optimizer, parameters = self.optimizer, all_parameters(self.optimizer)
        with signals.Postponed():
            factor = 1.0 if self._is_clipped else self._clip(parameters, self.max_norm)
            assert self.norm is not None
            finite, self._is_clipped = math.isfinite(self.norm), False
            applies = finite or _has_begun(optimizer)
            try:
                vars(optimizer)[_STEPPING] = True
                if not applies:
                    skip_step(optimizer, self.norm, expected=self.scaler.is_dynamic)
                elif isinstance(optimizer, RuleOptimizer):
                    optimizer.step()
                else:
                    step_on_masters(optimizer)
            except BaseException:
                scale_gradients(parameters, 1 / factor)  # so that the call can be repeated
                raise
            finally:
                vars(optimizer).pop(_STEPPING, None)
            self.scaler.update(overflowed=not finite)
            self._publish(overflowed=not finite)
            self.was_applied, self.gradients.passes = applies, 0
        return applies

    def restore_scale(self, state: dict[str, float]) -> None:
        self.scaler.load_state_dict(state)
        self._publish(overflowed=False)

    def _clip(self, parameters: list[Tensor], max_norm: float) -> float:
        """Returns the factor that it has multiplied the gradients by."""
        self._check_settings(max_norm)
        with self.gradients.scaled() as scale:
            lockstep.synchronize(parameters)
            self.norm = norm = global_norm(parameters) / scale
        factor = clip_factor(norm, max_norm) if max_norm and math.isfinite(norm) else 1.0
        scale_gradients(parameters, factor)
        return factor

    def _check_settings(self, max_norm: float) -> None:
        if isinstance(self.optimizer, RuleOptimizer) and self.optimizer.update_in_backward:
            check_no_clipping(max_norm, "gradient_clipping or max_grad_norm")
            if self.scaler.is_dynamic or self.scaler.scale != 1:
                raise ConfigError(
                    "update_in_backward cannot go with fp16's loss scale, which has to see all "
                    "gradients before any is applied. Train in bf16, or turn the setting off."
                )

    def _redirect_step(self) -> None:
        reference, updater = ref(self.optimizer), ref(self)
        patched = vars(self.optimizer).get("step")

        def step(*args: Any, **kwargs: Any) -> Any:
            optimizer: Any = reference()
            optimizer._opt_called = True  # which torch's schedulers look for
            if (owner := updater()) and not (_STEPPING in vars(optimizer) or args or kwargs):
                owner.step()
                return None
            return (patched or type(optimizer).step.__get__(optimizer))(*args, **kwargs)

        vars(step)["_wrapped_by_lr_sched"] = True
        vars(self.optimizer)["step"] = step

    def _publish(self, overflowed: bool) -> None:
        """DeepSpeed's scripts read these from the optimizer."""
        scale = self.scaler.scale
        vars(self.optimizer).update(cur_scale=scale, loss_scale=scale, overflow=overflowed)


def _has_begun(optimizer: Optimizer) -> bool:
    """Whether backward has done part of the step, which then skips tensor by tensor."""
    return isinstance(optimizer, RuleOptimizer) and optimizer._in_backward.step is not None
