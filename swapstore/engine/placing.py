"""Finds the store and the precision that a config asks for, and places a model accordingly."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from swapstore.distributed import launching
from swapstore.engine import saving
from swapstore.engine.config import Config, fill
from swapstore.engine.stores import serve_metrics, store_for
from swapstore.log import logger
from swapstore.paging import store_of
from swapstore.paging.patches.guards import refuse_partitioned
from swapstore.store import Store
from swapstore.training.placing import device_for, place
from swapstore.training.precision import Precision, accumulate_in_fp32

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def place_by_config(
    model: nn.Module, config: Config, device: torch.device | None = None, store: Store | None = None
) -> Store:
    """Returns the model's own store if it has one, and else the given one or the config's."""
    refuse_partitioned(model)
    if launching.world_size() > 1:
        launching.init_distributed()
        launching.share_threads()
    if config.checkpoint.use_node_local_storage:
        saving.require_one_node("checkpoint.use_node_local_storage")
    serve_metrics(config)
    store = store_of(model.parameters()) or store or store_for(config)
    if config.nvme_paths and not store.stats().drives:
        logger.warning(
            "The config's nvme_path is not used: the model is already in a store with no drive."
        )
    budget = config.swapstore.device_memory
    place(model, store, precision_of(config), device or device_for(model), budget)
    follow_accumulation_dtype(model.parameters(), config)
    return store


def follow_accumulation_dtype(parameters: Iterable[Tensor], config: Config) -> None:
    """Even with one micro-batch a step, since a loop may still add up many backward passes."""
    if config.data_types.grad_accum_dtype == "fp32":
        accumulate_in_fp32(parameters)


def precision_of(config: Config) -> Precision:
    weights = None if config.precision == "fp32" else DTYPES[config.precision]
    buffers = DTYPES.get(config.data_types.buffer_dtype or "")
    return Precision(weights, buffers, config.data_types.keep_in_fp32_modules)


def with_precision_of(model: nn.Module, config: Config) -> Config:
    """Fills an "auto" precision from the model's weights. It must come after placing, which then
    casts nothing: fp32 adapters on a 16-bit model stay as they are."""
    if not config.precision_is_auto:
        return config
    dtypes = {parameter.dtype for parameter in model.parameters()}
    for name in ("fp16", "bf16"):
        if f"{name}.enabled" in config.auto and DTYPES[name] in dtypes:
            return fill(config, {f"{name}.enabled": True})
    return config
