"""Interleaves a Trainer's micro-batches, and leaves its loop as it is.

The loop calls `training_step` once for each. The first of those calls runs them all, through any
subclass's own `training_step`, and the others only collect their losses.
"""

from collections.abc import Sequence
from typing import Any

from swapstore.engine.engine import Engine
from swapstore.errors import ConfigError
from swapstore.training.interleaving.planning import interleave_one_update

# A counter of TRL's that is only logged, and a hook of which its DPO adds a copy in every step.
_HARMLESS = ("_total_train_tokens", "make_inputs_require_grads")


class _Replay:
    """Stands in for `training_step`, for one update."""

    def __init__(self, trainer: Any, batches: Sequence[Any]) -> None:
        self._trainer, self._batches = trainer, batches
        self._step = trainer.training_step
        self.replaced = vars(trainer).get("training_step")
        self._losses: list[Any] = []

    def __call__(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, batches, state = self._trainer, self._batches, self._trainer.accelerator
        if not self._losses:
            stop_interleaving(trainer)
            if inputs is not batches[0]:  # a loop of somebody else's
                return self._step(model, inputs, *args, **kwargs)

            def set_sync(index: int) -> None:
                state.sync_gradients = index == len(batches) - 1

            def step(batch: Any) -> Any:
                return self._step(model, batch, *args, **kwargs)

            model.train()  # as each step does, which after an evaluation would be a change
            inner = model.module if isinstance(model, Engine) else model
            self._losses = interleave_one_update(inner, step, batches, trainer, _HARMLESS, set_sync)
            set_sync(0)
            trainer.training_step = self
        if len(self._losses) == 1:
            stop_interleaving(trainer)
        return self._losses.pop(0)


def interleave_training_steps(trainer: Any, batches: Sequence[Any]) -> None:
    """Call it with the micro-batches that the loop is about to train on."""
    stop_interleaving(trainer)
    if getattr(trainer.args, "activation_offloading", False):
        raise ConfigError(
            "TRL's activation_offloading serves one micro-batch at a time, so it cannot go with "
            "swapstore.interleave, which offloads activations itself. Turn one of them off."
        )
    if batches:
        trainer.training_step = _Replay(trainer, batches)


def stop_interleaving(trainer: Any) -> None:
    if isinstance(replay := vars(trainer).get("training_step"), _Replay):
        del trainer.training_step
        if replay.replaced:
            trainer.training_step = replay.replaced
