"""Gives a model the precision, the store, the device and the shards that a config asks for."""

import contextlib

import torch
from torch import nn

from swapstore.engine import launching, lockstep, saving, sharding
from swapstore.engine.config import Config, fill
from swapstore.engine.precision import DTYPES, cast_model
from swapstore.engine.stores import serve_metrics, store_for
from swapstore.log import logger
from swapstore.paging import internals, offload, store_of
from swapstore.paging.fsdp import has_shards
from swapstore.paging.guards import refuse_partitioned
from swapstore.paging.models import accelerator_of
from swapstore.store import Store


def place(model: nn.Module, config: Config, device: torch.device | None = None) -> Store:
    """Returns the model's own store if it has one, and else the config's."""
    refuse_partitioned(model)
    if launching.world_size() > 1:
        launching.init_distributed()
        launching.share_threads()
    if config.checkpoint.use_node_local_storage:
        saving.require_one_node("checkpoint.use_node_local_storage")
    serve_metrics(config)
    store = store_of(model.parameters()) or store_for(config)
    if config.nvme_paths and not store.stats().drives:
        logger.warning(
            "The config's nvme_path is not used: the model is already in a store with no drive."
        )
    device = device or device_for(model)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # which collectives on objects use
    shards = launching.world_size() > 1 and not has_shards(model)
    with sharding.standing_in(model) if shards else contextlib.nullcontext():
        cast_model(model, config)
        if shards:
            internals.apply_to_tensors(model, lambda t: t if t.is_meta else t.to(device))
            sharding.shard(model, device)
        budget = None if device.type == "cpu" else config.swapstore.device_memory
        offload(model, store, device, budget)
    lockstep.start_from_rank_0((*model.parameters(), *model.buffers()))
    return store


def device_for(model: nn.Module) -> torch.device:
    """As DeepSpeed does, this rank's GPU if there is one."""
    gpu = torch.device("cuda", launching.gpu_index())
    return accelerator_of(model) or (gpu if torch.cuda.is_available() else torch.device("cpu"))


def with_precision_of(model: nn.Module, config: Config) -> Config:
    """Fills an "auto" precision from the model's weights. It must come after `place`, which then
    casts nothing: fp32 adapters on a 16-bit model stay as they are."""
    if not config.precision_is_auto:
        return config
    dtypes = {parameter.dtype for parameter in model.parameters()}
    for name in ("fp16", "bf16"):
        if f"{name}.enabled" in config.auto and DTYPES[name] in dtypes:
            return fill(config, {f"{name}.enabled": True})
    return config
