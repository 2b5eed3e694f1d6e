"""`initialize`: from a model and a config to an engine."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from swapstore import running
from swapstore.distributed import launching, sharding
from swapstore.engine import adopting, optimizers, placing, schedules, stores
from swapstore.engine.config import Config, Source, load_config
from swapstore.engine.engine import Engine
from swapstore.errors import ConfigError
from swapstore.log import announce
from swapstore.optim.base import all_parameters


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: None = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    config: Source | None = None,
    mesh_param: None = None,
    config_params: Source | None = None,
) -> tuple[Engine, Optimizer | None, DataLoader[Any] | None, Any]:
    """DeepSpeed's call. Returns the engine, the optimizer, the data loader and the scheduler.

    The model is paged into its own store if it has one, or else into one opened from the config.
    An optimizer or a scheduler passed in, or a function that makes one, wins over the config's.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"initialize needs model=, a torch.nn.Module, not {model!r:.80}.")
    if mpu is not None or mesh_param is not None:
        raise ConfigError("mpu= and mesh_param= are for model parallelism, which is not supported.")
    if not (optimizer is None or isinstance(optimizer, Optimizer) or callable(optimizer)):
        raise ConfigError(f"optimizer= must be a torch optimizer, not {type(optimizer).__name__}.")
    source = _choose_config(args, config, config_params)
    if running.is_standing_in:
        launching.export_any_place(distributed_port)
    if launching.was_launched():
        launching.init_distributed(
            distributed_port=distributed_port, dist_init_required=dist_init_required
        )
    if hasattr(args, "local_rank"):
        args.local_rank = launching.local_rank()
    settings = load_config(source)
    is_configs = optimizer is None
    if running.is_standing_in and is_configs and not settings.optimizer:
        settings = stores.beside_the_policy(settings)
    if settings.swapstore.update_in_backward and (optimizer is not None or settings.optimizer):
        adopting.check_update_in_backward(settings, adopting.ENGINE)  # before the model changes
    parameters = _listed(model.parameters() if model_parameters is None else model_parameters)

    store = placing.place_by_config(model, settings)
    settings = placing.with_precision_of(model, settings)
    check_accumulation(settings)
    parameters = sharding.successor_of(parameters)
    if optimizer is None and (section := settings.optimizer):
        optimizer = optimizers.from_config(section.type, section.params, parameters)
    elif optimizer is not None and not isinstance(optimizer, Optimizer):
        optimizer = optimizer(parameters)
    if optimizer is not None:
        sharding.rebind(optimizer)
        # Some may be from outside the model.
        placing.follow_accumulation_dtype(all_parameters(optimizer), settings)
        adopting.adopt(optimizer, settings, is_configs=is_configs)
        adopting.summarize(optimizer, settings)
        if lr_scheduler is None:
            lr_scheduler = scheduler_from(settings, optimizer)
        elif callable(lr_scheduler) and not hasattr(lr_scheduler, "step"):
            lr_scheduler = lr_scheduler(optimizer)
        if "gradient_clipping" not in settings.model_fields_set:
            announce("swapstore: gradient_clipping is 1.0 by default, as in DeepSpeed; 0 is off")

    engine = Engine(model, optimizer, lr_scheduler, settings, store, collate_fn)
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, optimizer, engine.training_dataloader, lr_scheduler


def scheduler_from(config: Config, optimizer: Optimizer) -> Any:
    if not (section := config.scheduler):
        return None
    auto = config.auto_in("scheduler.params")
    return schedules.from_config(section.type, section.params, auto, optimizer)


def check_accumulation(config: Config) -> None:
    dtype = config.data_types.grad_accum_dtype
    accumulates = config.batches(launching.world_size()).accumulation > 1
    if accumulates and dtype not in (None, "fp32", config.precision):
        raise ConfigError(
            f"data_types.grad_accum_dtype is {dtype}, which is not supported: gradients "
            f"accumulate in the weights' precision, {config.precision}, or in fp32."
        )


def _choose_config(args: Any, config: Source | None, config_params: Source | None) -> Source:
    flag = getattr(args, "deepspeed_config", None) or getattr(args, "deepscale_config", None)
    sources = {"config=": config, "config_params=": config_params, "args.deepspeed_config": flag}
    given = {name: source for name, source in sources.items() if source is not None}
    if not given:
        raise ConfigError("initialize needs config=, a dictionary or the path of a JSON file.")
    first, *others = given.values()
    if any(other != first for other in others):
        raise ConfigError(f"initialize got different configs in {' and '.join(given)}. Give one.")
    return first


def _listed(parameters: Iterable[Any]) -> list[Any]:
    """Generators over the model's parameters must be read before anything changes the model."""
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    return [
        item | {"params": _listed(item["params"])} if isinstance(item, dict) else item
        for item in listed
    ]


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds DeepSpeed's flags, which `initialize(args=...)` reads, and returns the parser."""
    group = parser.add_argument_group("swapstore", "Offloading")
    for prefix in ("deepspeed", "deepscale"):  # the second is the older name
        hidden = argparse.SUPPRESS if prefix == "deepscale" else None
        group.add_argument(f"--{prefix}", action="store_true", help=hidden or "for your script")
        group.add_argument(f"--{prefix}_config", help=hidden or "the config file")
    return parser
