"""fp16's loss scale, which moves as DeepSpeed's does."""

from typing import Any, Protocol

from torch import Tensor

from swapstore.errors import SwapError
from swapstore.log import logger


class ScaleSettings(Protocol):
    """As in the `fp16` section of a config."""

    enabled: bool
    loss_scale: float
    initial_scale_power: int
    loss_scale_window: int
    hysteresis: int
    consecutive_hysteresis: bool
    min_loss_scale: float


class LossScaler:
    """Halves the scale when gradients overflow, and doubles it after a window without."""

    def __init__(self, settings: ScaleSettings) -> None:
        self.is_dynamic = settings.enabled and not settings.loss_scale
        self.scale = 1.0
        if settings.enabled:
            self.scale = float(settings.loss_scale or 2**settings.initial_scale_power)
        self._settings = settings
        self._tolerance = settings.hysteresis  # the overflows that it takes to halve it
        self._good_steps = 0

    def apply(self, loss: Tensor) -> Tensor:
        return loss if self.scale == 1 else loss.float() * self.scale

    def update(self, overflowed: bool) -> None:
        settings = self._settings
        if not self.is_dynamic:
            return
        if not overflowed:
            grows = self._good_steps > 0 and self._good_steps % settings.loss_scale_window == 0
            if grows or settings.consecutive_hysteresis:
                self._tolerance = settings.hysteresis
            self.scale *= 2 if grows else 1
            self._good_steps += 1
            return
        self._good_steps = 0
        least = max(settings.min_loss_scale, 2**-24)  # fp16 has nothing smaller
        if self._tolerance > 1:
            self._tolerance -= 1
        elif self.scale <= least:
            raise SwapError(
                f"The gradients overflow fp16 even at the least loss scale, {self.scale:g}. The "
                "loss may be NaN: check the data and the learning rate, or train in bf16."
            )
        else:
            self.scale = max(self.scale / 2, least)
        logger.info("fp16 overflow: skipping a step. The loss scale is now %g.", self.scale)

    def state_dict(self) -> dict[str, Any]:
        if not self.is_dynamic:
            return {}
        return {"scale": self.scale, "tolerance": self._tolerance, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.is_dynamic and state:
            self.scale = state["scale"]
            self._tolerance, self._good_steps = state["tolerance"], state["good_steps"]
