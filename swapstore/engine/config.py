"""The validated config. Its keys are DeepSpeed's; our own are under "swapstore"."""

import difflib
import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from swapstore.engine.reading import read_config
from swapstore.errors import ConfigError
from swapstore.log import logger
from swapstore.sizes import parse_size

Lowered = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Size = Annotated[int, BeforeValidator(lambda value, info: parse_size(value, info.field_name))]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Beta = Annotated[float, Field(ge=0, lt=1)]


def _as_folders(value: object) -> object:
    folders = [value] if isinstance(value, str | os.PathLike) else value
    if not isinstance(folders, list) or not all(isinstance(f, str | os.PathLike) for f in folders):
        raise ValueError("expected a folder or a list of folders")
    return [os.path.abspath(os.path.expanduser(folder)) for folder in folders if os.fspath(folder)]


class Section(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)

    # Keys that tune DeepSpeed's buffers and logs, and so have nothing to do here.
    not_needed: ClassVar[str] = ""

    @model_validator(mode="before")
    @classmethod
    def _auto_means_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if not (isinstance(v, str) and v.lower() == "auto")}

    def unknown_keys(self, prefix: str = "") -> Iterator[str]:
        known = [*type(self).model_fields, *self.not_needed.split()]
        for key in self.model_extra or ():
            if key not in known:
                near = difflib.get_close_matches(key, known, 1)
                yield f"{prefix + key!r}" + (f" (did you mean {near[0]!r}?)" if near else "")
        for name, value in self:
            if isinstance(value, Section):
                yield from value.unknown_keys(f"{prefix}{name}.")


class Offload(Section):
    not_needed = """buffer_count buffer_size max_in_cpu pin_memory fast_init pipeline_read
        pipeline_write ratio"""

    device: Annotated[Literal["none", "cpu", "nvme"], Lowered] = "none"
    nvme_path: Annotated[tuple[str, ...], BeforeValidator(_as_folders)] = ()

    @model_validator(mode="after")
    def _nvme_needs_a_path(self) -> Self:
        if self.device == "nvme" and not self.nvme_path:
            raise ValueError('device is "nvme", so nvme_path must name a folder')
        return self


class Zero(Section):
    not_needed = """allgather_bucket_size allgather_partitions contiguous_gradients overlap_comm
        reduce_bucket_size reduce_scatter round_robin_gradients sub_group_size
        stage3_gather_16bit_weights_on_model_save stage3_max_live_parameters
        stage3_max_reuse_distance stage3_param_persistence_threshold stage3_prefetch_bucket_size"""

    stage: Annotated[int, Field(ge=0, le=3)] = 0
    offload_param: Offload = Offload()
    offload_optimizer: Offload = Offload()


class AdamParams(Section):
    model_config = ConfigDict(extra="forbid")

    lr: Rate = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Rate = 1e-8
    weight_decay: Rate = 0.0
    amsgrad: bool = False
    adam_w_mode: bool = True
    bias_correction: Literal[True] = True
    torch_adam: bool = False


class Optimizer(Section):
    type: Annotated[Literal["adam", "adamw"], Lowered]
    params: AdamParams = AdamParams()


class Precision(Section):
    not_needed = """auto_cast consecutive_hysteresis hysteresis initial_scale_power loss_scale
        loss_scale_window min_loss_scale"""

    enabled: bool = False


class Aio(Section):
    not_needed = "intra_op_parallelism overlap_events single_submit thread_count use_gds"

    block_size: Size | None = None
    queue_depth: PositiveInt | None = None


class Swapstore(Section):
    host_memory: Size | None = None


class Config(Section):
    not_needed = """steps_per_print wall_clock_breakdown zero_allow_untested_optimizer
        zero_force_ds_cpu_optimizer"""

    train_batch_size: PositiveInt | None = None
    train_micro_batch_size_per_gpu: PositiveInt | None = None
    gradient_accumulation_steps: PositiveInt | None = None
    gradient_clipping: Rate = 0.0
    bf16: Precision = Precision()
    fp16: Precision = Precision()
    optimizer: Optimizer | None = None
    zero_optimization: Zero = Zero()
    aio: Aio = Aio()
    swapstore: Swapstore = Swapstore()

    @model_validator(mode="after")
    def _check(self) -> Self:
        extra = self.model_extra or {}
        # Ignoring any of these would change the mathematics.
        refused = ["fp16.enabled"] * self.fp16.enabled + ["scheduler"] * ("scheduler" in extra)
        for key in ("amp", "bfloat16", "torch_autocast"):
            if isinstance(extra.get(key), dict) and extra[key].get("enabled") is True:
                refused.append(f"{key}.enabled")
        if refused:
            raise ValueError(f"not supported yet: {', '.join(refused)}")
        total, micro = self.train_batch_size, self.train_micro_batch_size_per_gpu
        steps = self.gradient_accumulation_steps
        step = (micro or 1) * (steps or 1)
        if total and (total % step or (micro and steps and total != step)):
            raise ValueError(
                f"train_batch_size ({total}) must be train_micro_batch_size_per_gpu ({micro}) "
                f"times gradient_accumulation_steps ({steps})"
            )
        return self

    @property
    def accumulation_steps(self) -> int:
        total, micro = self.train_batch_size, self.train_micro_batch_size_per_gpu
        return self.gradient_accumulation_steps or (total // micro if total and micro else 1)

    @property
    def nvme_paths(self) -> list[str]:
        sections = self.zero_optimization.offload_param, self.zero_optimization.offload_optimizer
        return list(dict.fromkeys(p for s in sections if s.device == "nvme" for p in s.nvme_path))


def load_config(path_or_dict: str | os.PathLike[str] | Mapping[str, Any] | Config) -> Config:
    """Reads and validates a DeepSpeed-style config. Unknown keys are warned about."""
    if isinstance(path_or_dict, Config):
        return path_or_dict
    try:
        config = Config.model_validate(read_config(path_or_dict))
    except ValidationError as error:
        raise ConfigError(f"Bad config: {'; '.join(map(_describe, error.errors()))}") from None
    if unknown := list(config.unknown_keys()):
        logger.warning("Ignoring unknown config keys: %s", ", ".join(unknown))
    return config


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] not in ("value_error", "missing"):
        message += f" (got {problem['input']!r:.80})"
    return f"{key}: {message}" if key else str(message)
