"""Brings a sharded model's weights together on rank 0, in its store, for files of whole tensors."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from swapstore.paging import is_paged, paged_zeros
from swapstore.paging.layouts import TILE_BYTES
from swapstore.paging.shards import is_sharded, local_of, rows_of


def gathered(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All ranks call it. Only rank 0 gets the values of the sharded ones."""
    wholes: dict[int, Tensor] = {}
    with torch.no_grad():
        for name, tensor in tensors.items():
            if id(tensor) not in wholes:
                wholes[id(tensor)] = _gather(tensor, name) if is_sharded(tensor) else tensor
    return {name: wholes[id(tensor)] for name, tensor in tensors.items()}


def _gather(sharded: Tensor, name: str) -> Tensor:
    local, me = local_of(sharded).detach(), dist.get_rank()
    whole = torch.empty(sharded.shape, dtype=sharded.dtype, device="meta")
    if me == 0 and is_paged(local):
        whole = paged_zeros(local, whole, "all of")
    elif me == 0:
        whole = torch.empty_like(whole, device="cpu")
    step = TILE_BYTES // sharded.itemsize
    for rank in range(dist.get_world_size()):
        first, end, is_replica = rows_of(sharded, name, rank)
        if is_replica or me not in (0, rank) or first == end:
            continue
        part = (torch.atleast_1d(whole)[first:end] if me == 0 else local).reshape(-1)
        if rank == 0:
            part.copy_(local.reshape(-1))
            continue
        for tile in part.split(step):
            staged = torch.empty(tile.shape, dtype=tile.dtype, device=local.device)
            if me == 0:
                dist.recv(staged.view(torch.uint8), rank)
                tile.copy_(staged)
            else:
                dist.send(staged.copy_(tile).view(torch.uint8), 0)
    return whole
