"""One update, for the engine and the Trainer: unscale, clip, and step unless it overflowed."""

import math
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakMethod, ref

from torch import Tensor
from torch.optim import Optimizer

from swapstore.engine import lockstep
from swapstore.engine.scaling import LossScaler
from swapstore.optim import Adam
from swapstore.optim.adam import all_parameters, skip_step
from swapstore.optim.clipping import clip_factor, global_norm
from swapstore.optim.masters import step_on_masters
from swapstore.optim.state import MASTERS
from swapstore.paging.gradients import scale_gradient
from swapstore.store import signals

_STEPPING = "_in_stepper"


class Stepper:
    def __init__(self, optimizer: Optimizer, scaler: LossScaler) -> None:
        self.optimizer = optimizer
        self.scaler = scaler
        self.norm: float | None = None  # of the latest gradients, before clipping
        self._factor: float | None = None  # that the gradients are still owed, once measured
        self._publish(overflowed=False)

    def parameters(self) -> list[Tensor]:
        return all_parameters(self.optimizer)

    def clip(self, parameters: Iterable[Tensor], max_norm: float, excess: float) -> float:
        """Returns the norm. The gradients are `excess` times their true size."""
        lockstep.synchronize(parameters := list(parameters))
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        self.norm = norm = global_norm(gradients) / excess
        self._factor = (clip_factor(norm, max_norm) if max_norm else 1.0) / excess
        narrow = any(gradient.dtype in MASTERS for gradient in gradients)
        if math.isfinite(norm) and self._factor != 1 and excess == 1 and not narrow:
            for gradient in gradients:
                scale_gradient(gradient, self._factor)
            self._factor = 1.0
        return norm

    def step(self) -> bool:
        """Says whether the weights were updated."""
        if self._factor is None:
            self.clip(self.parameters(), 0, self.scaler.scale)
        assert self.norm is not None and self._factor is not None
        optimizer, factor, finite = self.optimizer, self._factor, math.isfinite(self.norm)
        self._factor = None
        if not finite:
            skip_step(optimizer, self.norm, expected=self.scaler.is_dynamic)
        else:
            self._apply(factor)
        self.scaler.update(overflowed=not finite)
        self._publish(overflowed=not finite)
        return finite

    def restore_scale(self, state: dict[str, float]) -> None:
        self.scaler.load_state_dict(state)
        self._publish(overflowed=False)

    def redirect(self, whole_step: Callable[[], None]) -> None:
        """Sends a script's own `optimizer.step()` to that method, which clips and calls `step`."""
        reference, method = ref(self.optimizer), WeakMethod(whole_step)
        patched = vars(self.optimizer).get("step")

        def step(*args: Any, **kwargs: Any) -> Any:
            optimizer: Any = reference()
            optimizer._opt_called = True  # which torch's schedulers look for
            if not (vars(optimizer).get(_STEPPING) or args or kwargs) and (whole := method()):
                return whole()
            return (patched or type(optimizer).step.__get__(optimizer))(*args, **kwargs)

        vars(step)["_wrapped_by_lr_sched"] = True
        vars(self.optimizer)["step"] = step

    def _apply(self, factor: float) -> None:
        optimizer = self.optimizer
        vars(optimizer).update({_STEPPING: True, "_gradient_factor": factor})
        try:
            with signals.Postponed():
                if isinstance(optimizer, Adam):
                    optimizer.step()
                else:
                    step_on_masters(optimizer, factor)
        finally:
            del vars(optimizer)[_STEPPING], vars(optimizer)["_gradient_factor"]

    def _publish(self, overflowed: bool) -> None:
        """DeepSpeed's scripts read these from the optimizer."""
        scale = self.scaler.scale
        vars(self.optimizer).update(cur_scale=scale, loss_scale=scale, overflow=overflowed)
