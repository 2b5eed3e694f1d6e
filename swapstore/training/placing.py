"""Gives a model its precision, its device and its shards, and pages it."""

import contextlib

import torch
from torch import nn

from swapstore import internals
from swapstore.distributed import launching, lockstep, sharding
from swapstore.paging import offload
from swapstore.paging.models import accelerator_of
from swapstore.paging.patches.fsdp import has_shards
from swapstore.paging.patches.quantized import is_quantized
from swapstore.store import Store
from swapstore.training.precision import Precision, cast_model


def place(
    model: nn.Module,
    store: Store,
    precision: Precision,
    device: torch.device,
    device_memory: int | str | None = None,
) -> None:
    """With several ranks, all call it, and each ends with its share of rank 0's weights."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # which collectives on objects use
    shards = launching.world_size() > 1 and not has_shards(model)
    with sharding.standing_in(model) if shards else contextlib.nullcontext():
        cast_model(model, precision)
        if shards:
            internals.apply_to_tensors(model, lambda t: t if t.is_meta else t.to(device))
            sharding.shard(model, device)
        offload(model, store, device, None if device.type == "cpu" else device_memory)
    tensors = *model.parameters(), *model.buffers()
    lockstep.start_from_rank_0(tensor for tensor in tensors if not is_quantized(tensor))


def device_for(model: nn.Module) -> torch.device:
    """As DeepSpeed does, this rank's GPU if there is one."""
    gpu = torch.device("cuda", launching.gpu_index())
    return accelerator_of(model) or (gpu if torch.cuda.is_available() else torch.device("cpu"))
