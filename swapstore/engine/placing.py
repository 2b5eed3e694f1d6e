"""Gives a model the precision, the store, the device and the shards that a config asks for."""

import contextlib
import re

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from swapstore.engine import launching, lockstep, sharding
from swapstore.engine.config import Config, fill
from swapstore.engine.stores import serve_metrics, store_for
from swapstore.log import logger
from swapstore.paging import internals, offload, store_of
from swapstore.paging.fsdp import has_shards
from swapstore.paging.models import accelerator_of
from swapstore.store import Store

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def place(model: nn.Module, config: Config, device: torch.device | None = None) -> Store:
    """Returns the model's own store if it has one, and else the config's."""
    if launching.world_size() > 1:
        launching.init_distributed()
        launching.share_threads()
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
        _cast(model, config)
        if shards:
            internals.apply_to_tensors(model, lambda t: t if t.is_meta else t.to(device))
            sharding.shard(model, device)
        budget = None if device.type == "cpu" else config.swapstore.device_memory
        offload(model, store, device, budget)
    lockstep.start_from_rank_0((*model.parameters(), *model.buffers()))
    return store


def device_for(model: nn.Module) -> torch.device:
    """As DeepSpeed does, this rank's GPU if there is one."""
    gpu = torch.device("cuda", launching.local_rank())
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


def _cast(model: nn.Module, config: Config) -> None:
    """Buffers keep their precision by default, since rotary tables and the like need it."""
    dtype = None if config.precision == "fp32" else DTYPES[config.precision]
    buffer_dtype = DTYPES.get(config.data_types.buffer_dtype or "")
    if not (dtype or buffer_dtype):
        return
    wanted: dict[int, torch.dtype | None] = {id(b): buffer_dtype for b in model.buffers()}
    for module in model.modules():
        if isinstance(module, _NormBase) and module.affine:  # torch wants these like the weights
            wanted |= {id(buffer): dtype for buffer in module.buffers()}
    for parameter in model.parameters():
        wanted[id(parameter)] = wanted[id(parameter.grad)] = dtype
    patterns = _kept_in_fp32(model, config)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.dtype == torch.float32 and any(re.search(p, name) for p in patterns):
            wanted[id(tensor)] = wanted[id(tensor.grad)] = None

    def cast(tensor: Tensor) -> Tensor:
        target = wanted.get(id(tensor))
        castable = tensor.is_floating_point() and tensor.itemsize > 1
        return tensor.to(target) if target and castable else tensor

    internals.apply_to_tensors(model, cast)


def _kept_in_fp32(model: nn.Module, config: Config) -> list[str]:
    """By default, those that transformers keeps when it loads the model in this precision."""
    names = config.data_types.keep_in_fp32_modules
    if names is None:
        lists = ["_keep_in_fp32_modules_strict"] + ["_keep_in_fp32_modules"] * config.fp16.enabled
        names = tuple(name for key in lists for name in getattr(model, key, None) or ())
    return [rf"(^|\.){re.escape(name)}($|\.)".replace(r"\*", ".*") for name in names]
