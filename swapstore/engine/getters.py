"""The settings that DeepSpeed's scripts ask an engine for."""

from typing import Any

from swapstore.engine.config import Batches, Config, as_dictionary


class Getters:
    _config: Config
    _batches: Batches

    @property
    def config(self) -> dict[str, Any]:
        return as_dictionary(self._config)

    def train_batch_size(self) -> int:
        return self._batches.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._batches.micro

    def gradient_accumulation_steps(self) -> int:
        return self._batches.accumulation

    def get_batch_info(self) -> tuple[int, int, int]:
        return self._batches

    def gradient_clipping(self) -> float:
        return self._config.gradient_clipping

    def steps_per_print(self) -> int | None:
        return self._config.steps_per_print

    def wall_clock_breakdown(self) -> bool:
        return self._config.wall_clock_breakdown

    def fp16_enabled(self) -> bool:
        return self._config.fp16.enabled

    def bfloat16_enabled(self) -> bool:
        return self._config.bf16.enabled

    def dynamic_loss_scale(self) -> bool:
        return not self._config.fp16.loss_scale

    def loss_scale(self) -> float:
        """The config's, where 0 means dynamic. The present one is `optimizer.cur_scale`."""
        return self._config.fp16.loss_scale

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_stage(self) -> int:
        return self._config.zero_optimization.stage

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """Whatever the config says: they are streamed, and without this the Trainer saves none."""
        return True

    def optimizer_name(self) -> str | None:
        return self._config.optimizer.type.lower() if self._config.optimizer else None

    def optimizer_params(self) -> dict[str, Any] | None:
        return dict(self._config.optimizer.params) if self._config.optimizer else None

    def scheduler_params(self) -> dict[str, Any] | None:
        return dict(self._config.scheduler.params) if self._config.scheduler else None

    def dataloader_drop_last(self) -> bool:
        return self._config.dataloader_drop_last

    def scheduler_name(self) -> str | None:
        return self._config.scheduler.type if self._config.scheduler else None
