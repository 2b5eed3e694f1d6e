"""`TrainingArguments` whose `deepspeed=` goes to swapstore, and fills the config's "auto"."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from swapstore import running
from swapstore.distributed import launching
from swapstore.engine.config import Config, fill, load_config
from swapstore.engine.stores import store_for
from swapstore.errors import ConfigError
from swapstore.running import USE_DEEPSPEED, accelerate_wants_deepspeed
from swapstore.store import Store
from swapstore.store.launchers import local_ranks

CLAIMED = "_has_swapstore_trainer"
_LOADED = "_swapstore_config"  # kept, so that what it has to report is logged once


class ArgumentsMixin:
    """Put it first among the bases of any subclass of `transformers.TrainingArguments`."""

    def __post_init__(self) -> None:
        # transformers would import DeepSpeed for it.
        source = vars(self)["deepspeed"] or _from_accelerate(self)
        if source and running.overrides().get("gradient_clipping") == 0:
            self.max_grad_norm = 0.0
        self.deepspeed = None
        if source and not torch.accelerator.is_available():
            self.use_cpu = True  # or else accelerate would not see the other ranks
        try:
            with _as_under_torchrun() if source else contextlib.nullcontext(), without_plugin():
                super().__post_init__()  # type: ignore[misc]
        finally:
            self.deepspeed = source
        if source:
            filled_from(self, config_of(self))

    @property
    def store(self) -> Store:
        """The config's store, for a model that is too large to make before the Trainer pages it."""
        return store_for(config_of(self))

    @property
    def place_model_on_device(self) -> Any:
        """Every Trainer asks as it starts, and only ours has made itself known by then."""
        if self.deepspeed and not vars(self).get(CLAIMED):
            raise ConfigError(
                "These TrainingArguments need swapstore.hf.Trainer, or a trainer with "
                "swapstore.hf.TrainerMixin. Any other would ignore the config."
            )
        return super().place_model_on_device  # type: ignore[misc]

    def __getstate__(self) -> dict[str, Any]:
        """They are saved with each model, and should then hold nothing but their values."""
        return {name: value for name, value in vars(self).items() if name not in (CLAIMED, _LOADED)}


@dataclass
class TrainingArguments(ArgumentsMixin, transformers.TrainingArguments):
    """transformers' own, except that `deepspeed=` needs no DeepSpeed."""


def config_of(args: Any) -> Config:
    """As it is given, with "auto" unfilled."""
    config = vars(args)[_LOADED] = load_config(args.deepspeed or {})
    return config


def filled_from(args: Any, config: Config, total_steps: int | None = None) -> Config:
    """With "auto" filled from the arguments as they are now. Other values have to agree."""
    micro, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    required = {
        "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", micro),
        "gradient_accumulation_steps": ("gradient_accumulation_steps", accumulation),
        "train_batch_size": ("the batch over all ranks", micro * accumulation * args.world_size),
        "gradient_clipping": ("max_grad_norm", args.max_grad_norm or 0),
    }
    for name in ("fp16", "bf16"):
        # As under DeepSpeed, evaluating in 16 bits turns on a switch that the config has.
        has_switch = f"{name}.enabled" in config.auto or getattr(config, name).enabled
        wanted = getattr(args, name) or (has_switch and getattr(args, f"{name}_full_eval"))
        required[f"{name}.enabled"] = name, wanted
    offered: dict[str, tuple[str, Any]] = {}
    if config.optimizer:
        adam = {
            "optimizer.params.betas": (
                "adam_beta1, adam_beta2",
                [args.adam_beta1, args.adam_beta2],
            ),
            "optimizer.params.eps": ("adam_epsilon", args.adam_epsilon),
        }
        (required if config.optimizer.type in ("Adam", "AdamW") else offered).update(adam)
        required["optimizer.params.lr"] = "learning_rate", args.learning_rate
        offered["optimizer.params.weight_decay"] = "weight_decay", args.weight_decay
    if config.scheduler:
        offered["scheduler.params.warmup_max_lr"] = "learning_rate", args.learning_rate
    if config.scheduler and total_steps is not None:
        warmup = max(1, args.get_warmup_steps(total_steps))
        offered["scheduler.params.total_num_steps"] = "the number of steps", total_steps
        offered["scheduler.params.warmup_num_steps"] = "warmup_steps", warmup

    given, values, clashes = config.model_dump(exclude_unset=True), {}, []
    for key, (name, value) in (required | offered).items():
        ours = _look_up(given, key)
        if ours is None and (key in config.auto or key in required):
            values[key] = value
        elif ours is not None and not _agree(ours, value):
            clashes.append(f"{key} is {ours}, but {name} is {value}")
    if clashes:
        raise ConfigError(
            f"The config contradicts the TrainingArguments: {'; '.join(clashes)}. "
            'Set those keys to "auto".'
        )
    return fill(config, values)


def _from_accelerate(args: Any) -> dict[str, Any] | None:
    """The config that `accelerate launch` describes in the environment, if its yaml has one."""
    if not accelerate_wants_deepspeed():
        return None
    from accelerate import DeepSpeedPlugin

    precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if precision in ("bf16", "fp16") and not (args.bf16 or args.fp16):
        setattr(args, precision, True)
    return dict(DeepSpeedPlugin().deepspeed_config)


@contextlib.contextmanager
def without_plugin() -> Iterator[None]:
    """Hides the variable by which accelerate and transformers would start DeepSpeed itself."""
    value = os.environ.pop(USE_DEEPSPEED, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[USE_DEEPSPEED] = value


@contextlib.contextmanager
def _as_under_torchrun() -> Iterator[None]:
    """accelerate knows few launchers. It would miss the other ranks, or leave a LOCAL_WORLD_SIZE
    of 1 behind, by which each rank would take the pool of a whole node."""
    launching.export_place()
    with contextlib.ExitStack() as stack:
        if "LOCAL_WORLD_SIZE" not in os.environ and local_ranks() > 1:
            os.environ["LOCAL_WORLD_SIZE"] = str(local_ranks())
            stack.callback(os.environ.pop, "LOCAL_WORLD_SIZE")
        yield


def _look_up(settings: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        settings = settings.get(key) if isinstance(settings, Mapping) else None
    return settings


def _agree(ours: Any, theirs: Any) -> bool:
    numbers = isinstance(ours, float) and isinstance(theirs, int | float)
    return math.isclose(ours, theirs) if numbers else bool(ours == theirs)
