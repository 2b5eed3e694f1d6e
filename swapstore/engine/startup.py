"""`initialize`: from a model and a config to an engine."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from swapstore.engine.config import Config, load_config
from swapstore.engine.engine import Engine
from swapstore.errors import ConfigError
from swapstore.optim import Adam, AdamW
from swapstore.paging import offload, store_of
from swapstore.store import Store
from swapstore.store.budget import DEFAULT_QUEUE_DEPTH


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    *,
    config: Any = None,
) -> tuple[Engine, torch.optim.Optimizer | None, None, Any]:
    """DeepSpeed's call. Returns the engine, the optimizer, the data loader and the scheduler.

    The model is paged into its own store if it has one, or else into one opened from the config.
    An optimizer passed in wins over the config's.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"initialize needs model=, a torch.nn.Module, not {model!r:.80}.")
    if training_data is not None:
        raise ConfigError("training_data= is not supported yet; iterate over a DataLoader.")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ConfigError("WORLD_SIZE is above 1, and several ranks are not supported yet.")
    source = config if config is not None else getattr(args, "deepspeed_config", None)
    if source is None:
        raise ConfigError("initialize needs config=, a dictionary or the path of a JSON file.")
    settings = load_config(source)

    store = store_of(model.parameters()) or _open_store(settings)
    if settings.bf16.enabled:
        model.bfloat16()
    offload(model, store)
    if optimizer is None:
        parameters = model.parameters() if model_parameters is None else model_parameters
        optimizer = _make_optimizer(parameters, settings)
    if callable(lr_scheduler) and not hasattr(lr_scheduler, "step"):
        lr_scheduler = lr_scheduler(optimizer)
    return Engine(model, optimizer, lr_scheduler, settings, store), optimizer, None, lr_scheduler


def _open_store(config: Config) -> Store:
    return Store(
        config.nvme_paths or None,
        config.swapstore.host_memory,
        request_size=config.aio.block_size,
        queue_depth=config.aio.queue_depth or DEFAULT_QUEUE_DEPTH,
    )


def _make_optimizer(parameters: Iterable[Any], config: Config) -> Adam | None:
    if config.optimizer is None:
        return None
    params = config.optimizer.params
    # DeepSpeed's "Adam" decays like AdamW unless told otherwise.
    decoupled = config.optimizer.type == "adamw" or params.adam_w_mode
    kind = AdamW if decoupled else Adam
    return kind(
        parameters, params.lr, params.betas, params.eps, params.weight_decay, params.amsgrad
    )
