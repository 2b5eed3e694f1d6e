"""`TrainingArguments` whose `deepspeed=` goes to swapstore, and fills the config's "auto"."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import transformers

from swapstore.engine.config import Config, fill, load_config
from swapstore.engine.stores import store_for
from swapstore.errors import ConfigError
from swapstore.store import Store


class ArgumentsMixin:
    """Put it first among the bases of any subclass of `transformers.TrainingArguments`."""

    def __post_init__(self) -> None:
        # transformers would import DeepSpeed for it.
        source = vars(self)["deepspeed"]
        self.deepspeed = None
        try:
            super().__post_init__()  # type: ignore[misc]
        finally:
            self.deepspeed = source
        if source:
            vars(self).pop("_config", None)
            config_of(self)

    @property
    def store(self) -> Store:
        """The config's store, for a model that is too large to make before the Trainer pages it."""
        return store_for(config_of(self))

    @functools.cached_property
    def _config(self) -> Config:
        return load_config(self.deepspeed or {})

    def __getstate__(self) -> dict[str, Any]:
        """Saved with each model, which should not depend on our classes' layout."""
        return {name: value for name, value in vars(self).items() if name != "_config"}


@dataclass
class TrainingArguments(ArgumentsMixin, transformers.TrainingArguments):
    """transformers' own, except that `deepspeed=` needs no DeepSpeed."""


def config_of(args: Any, total_steps: int | None = None) -> Config:
    """With "auto" filled from the arguments. Any other value has to agree with them."""
    config: Config = args._config if isinstance(args, ArgumentsMixin) else load_config({})
    micro, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    required = {
        "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", micro),
        "gradient_accumulation_steps": ("gradient_accumulation_steps", accumulation),
        "train_batch_size": ("the batch over all ranks", micro * accumulation * args.world_size),
        "gradient_clipping": ("max_grad_norm", args.max_grad_norm or 0),
        "fp16.enabled": ("fp16", args.fp16 or args.fp16_full_eval),
        "bf16.enabled": ("bf16", args.bf16 or args.bf16_full_eval),
    }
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


def _look_up(settings: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        settings = settings.get(key) if isinstance(settings, Mapping) else None
    return settings


def _agree(ours: Any, theirs: Any) -> bool:
    numbers = isinstance(ours, float) and isinstance(theirs, int | float)
    return math.isclose(ours, theirs) if numbers else bool(ours == theirs)
