"""The settings that swapstore honours. Their keys are DeepSpeed's; ours are under "swapstore"."""

import math
import os
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from swapstore.engine import optimizers, schedules
from swapstore.engine.arguments import Rate
from swapstore.errors import ConfigError
from swapstore.sizes import parse_size

_DTYPE_NAMES = {"float32": "fp32", "float": "fp32", "float16": "fp16", "half": "fp16"}


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def precision_named(value: object) -> str:
    name = str(_lowered(value)).removeprefix("torch.")
    return (_DTYPE_NAMES | {"bfloat16": "bf16"}).get(name, name)


def _as_path(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"expected a path, not {value!r:.80}")
    return str(os.path.abspath(os.path.expanduser(value)))


def _as_folders(value: object) -> list[str]:
    return [_as_path(f) for f in (value if isinstance(value, list | tuple) else [value]) if f != ""]


def _as_interval(value: object) -> object:
    return None if value in (0, math.inf) else value


Size = Annotated[int, BeforeValidator(lambda value, info: parse_size(value, info.field_name))]
Dtype = Annotated[Literal["fp32", "fp16", "bf16"], BeforeValidator(precision_named)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Unpickles it. Keys that were added after it was pickled get their defaults."""
        defaults = self.model_construct().__getstate__()
        for part in ("__dict__", "__pydantic_private__"):
            if defaults[part]:
                state[part] = defaults[part] | (state[part] or {})
        super().__setstate__(state)


class Offload(Section):
    device: Annotated[Literal["none", "cpu", "nvme"], BeforeValidator(_lowered)] = "none"
    nvme_path: Annotated[tuple[str, ...], BeforeValidator(_as_folders)] = ()


class Zero(Section):
    stage: Annotated[int, Field(ge=0, le=3)] = 0
    offload_param: Offload = Offload()
    offload_optimizer: Offload = Offload()

    def offloads(self) -> dict[str, Offload]:
        return {"offload_param": self.offload_param, "offload_optimizer": self.offload_optimizer}


class Optimizer(Section):
    type: Annotated[str, BeforeValidator(optimizers.proper_name)] = "AdamW"
    params: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        optimizers.check(self.type, self.params)
        return self


class Scheduler(Section):
    type: Annotated[str, BeforeValidator(schedules.proper_name)]
    params: dict[str, Any] = Field(default_factory=dict)


class Bf16(Section):
    enabled: bool = False
    bf16_optimizer_states: bool | None = None


class Fp16(Section):
    enabled: bool = False
    auto_cast: bool = False
    loss_scale: Rate = 0  # which means dynamic
    initial_scale_power: Annotated[int, Field(ge=0, le=127)] = 16
    loss_scale_window: PositiveInt = 1000
    hysteresis: int = 2
    consecutive_hysteresis: bool = False
    min_loss_scale: Annotated[float, Field(allow_inf_nan=False)] = 1


class DataTypes(Section):
    grad_accum_dtype: Dtype | None = None
    param_dtype: Dtype | None = None
    buffer_dtype: Dtype | None = None
    keep_in_fp32_modules: tuple[str, ...] | None = None


class ActivationCheckpointing(Section):
    cpu_checkpointing: bool = False


class Checkpoint(Section):
    use_node_local_storage: bool = False


class Aio(Section):
    block_size: Size | None = None
    queue_depth: PositiveInt | None = None


class Swapstore(Section):
    host_memory: Size | None = None
    device_memory: Size | None = None
    server: Annotated[str, BeforeValidator(_as_path)] | None = None
    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    interleave: bool = False
    # Left out, these two are the optimizer's own choice.
    state_bits: Literal[32, 16, 8] | None = None
    update_in_backward: bool | None = None


class StateChoice(NamedTuple):
    bits: int
    key: str  # the one that chose


class Batches(NamedTuple):
    total: int
    micro: int
    accumulation: int


@dataclass(frozen=True)
class AsWritten:
    """A config's keys and values as they were given. Configs that mean the same are still equal."""

    settings: dict[str, Any] = field(default_factory=dict, compare=False)


class Config(Section):
    train_batch_size: PositiveInt | None = None
    train_micro_batch_size_per_gpu: PositiveInt | None = None
    gradient_accumulation_steps: PositiveInt | None = None
    managed_gradient_accumulation: bool = True
    gradient_clipping: Annotated[float, Field(ge=0)] = 1.0
    dataloader_drop_last: bool = False
    steps_per_print: Annotated[PositiveInt | None, BeforeValidator(_as_interval)] = None
    wall_clock_breakdown: bool = False
    bf16: Bf16 = Bf16()
    fp16: Fp16 = Fp16()
    data_types: DataTypes = DataTypes()
    optimizer: Optimizer | None = None
    scheduler: Scheduler | None = None
    zero_optimization: Zero = Zero()
    activation_checkpointing: ActivationCheckpointing = ActivationCheckpointing()
    checkpoint: Checkpoint = Checkpoint()
    aio: Aio = Aio()
    swapstore: Swapstore = Swapstore()

    # The dotted keys that were "auto". They have their defaults until they are filled.
    auto: tuple[str, ...] = ()
    _written: AsWritten = PrivateAttr(AsWritten())

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.fp16.enabled and self.bf16.enabled:
            raise ValueError("fp16.enabled and bf16.enabled cannot both be true")
        for name, offload in self.zero_optimization.offloads().items():
            if offload.device == "nvme" and not (offload.nvme_path or self.swapstore.server):
                raise ValueError(
                    f'zero_optimization.{name}.device is "nvme", so nvme_path must name a folder'
                )
        types = self.data_types
        if types.param_dtype not in (None, self.precision) and not self.precision_is_auto:
            raise ValueError(
                f"data_types.param_dtype is {types.param_dtype}, but fp16.enabled and "
                f"bf16.enabled choose {self.precision}"
            )
        bits = self.swapstore.state_bits
        if self.bf16.bf16_optimizer_states and bits not in (None, 16):
            raise ValueError(
                f"bf16.bf16_optimizer_states means 16 bits, but swapstore.state_bits is {bits}"
            )
        if bits == 32 and self._declines_fp32_state:
            raise ValueError(
                "optimizer.params.fp32_optimizer_states is false, but swapstore.state_bits is 32"
            )
        if self.scheduler:
            auto = self.auto_in("scheduler.params")
            schedules.check(self.scheduler.type, self.scheduler.params, auto)
        return self

    @property
    def precision(self) -> str:
        return "fp16" if self.fp16.enabled else "bf16" if self.bf16.enabled else "fp32"

    @property
    def precision_is_auto(self) -> bool:
        return self.precision == "fp32" and bool({"fp16.enabled", "bf16.enabled"} & {*self.auto})

    @property
    def _declines_fp32_state(self) -> bool:
        return bool(self.optimizer and not self.optimizer.params.get("fp32_optimizer_states", True))

    def state_choice(self, precision: str, with_optimizer: bool = False) -> StateChoice | None:
        """The width asked for. DeepSpeed's keys for it only act on 16-bit weights, and the
        `optimizer` section's only `with_optimizer`."""
        if self.swapstore.state_bits:
            return StateChoice(self.swapstore.state_bits, "swapstore.state_bits")
        if self.bf16.bf16_optimizer_states and precision == "bf16":
            return StateChoice(16, "bf16.bf16_optimizer_states")
        if with_optimizer and self._declines_fp32_state and precision != "fp32":
            return StateChoice(16, "optimizer.params.fp32_optimizer_states")
        return None

    @property
    def nvme_paths(self) -> list[str]:
        sections = self.zero_optimization.offloads().values()
        return list(dict.fromkeys(p for s in sections if s.device == "nvme" for p in s.nvme_path))

    def folders_for(self, local_rank: int) -> list[str]:
        return [path.replace("{local_rank}", str(local_rank)) for path in self.nvme_paths]

    def auto_in(self, section: str) -> set[str]:
        parts = (key.rpartition(".") for key in self.auto)
        return {name for parent, _, name in parts if parent == section}

    def batches(self, ranks: int) -> Batches:
        """Works out the sizes that were left out. The total is over all ranks."""
        total, micro = self.train_batch_size, self.train_micro_batch_size_per_gpu
        steps = self.gradient_accumulation_steps
        if total is None:
            return Batches((micro or 1) * (steps or 1) * ranks, micro or 1, steps or 1)
        if micro is None:
            micro = total // ((steps or 1) * ranks)
        if steps is None:
            steps = total // (micro * ranks) if micro else 1
        if total != micro * steps * ranks:
            given = self.train_micro_batch_size_per_gpu, self.gradient_accumulation_steps
            shown = [value or "any whole number" for value in given]
            raise ConfigError(
                f"train_batch_size ({total}) must be train_micro_batch_size_per_gpu ({shown[0]}) "
                f"times gradient_accumulation_steps ({shown[1]}) times the ranks ({ranks})."
            )
        return Batches(total, micro, steps)
