"""Sharded tensors: `DTensor`s, of which each rank has a *local* part that may be paged.

FSDP2 gives all ranks equally long memory for a parameter, so on the last ranks a local part is
followed by zeros. Its gradient and state get the same padding, and whole blocks stay the unit.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swapstore.errors import ConfigError
from swapstore.paging.storage import PagedStorage
from swapstore.paging.tensor import PagedTensor, alias, is_paged


class Rows(NamedTuple):
    first: int
    end: int
    is_replica: bool  # a rank before this one has the same rows


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def local_of(tensor: Tensor) -> Tensor:
    """Any other tensor is its own local part."""
    return getattr(tensor, "_local_tensor", tensor)


def set_local(sharded: Any, local: Tensor) -> None:
    sharded._local_tensor = local


def sharded_like(local: Tensor, like: Any, whole: Tensor | None = None) -> Tensor:
    """The result is laid out like `whole`, by default `like`."""
    if not is_sharded(like):
        return local
    whole = like if whole is None else whole
    with torch.no_grad():
        layout = {"shape": whole.shape, "stride": whole.stride()}
        sharded: Tensor = type(like).from_local(local, like.device_mesh, like.placements, **layout)
    set_local(sharded, local)
    return sharded


def groups_sharing(sharded: Any) -> tuple[Any, ...]:
    """The process groups across which the parts add up to the whole."""
    placements = enumerate(sharded.placements)
    return tuple(sharded.device_mesh.get_group(i) for i, p in placements if not p.is_replicate())


def is_by_rows(sharded: Any) -> bool:
    split = [repr(placement) for placement in sharded.placements if not placement.is_replicate()]
    is_on_all = sharded.device_mesh.size() == torch.distributed.get_world_size()
    return is_on_all and split in ([], ["Shard(dim=0)"])


def rows_of(sharded: Any, name: str, rank: int | None = None) -> Rows:
    """Those that a rank has; by default, this one."""
    mesh = sharded.device_mesh
    split = [i for i, placement in enumerate(sharded.placements) if not placement.is_replicate()]
    if not is_by_rows(sharded):
        raise ConfigError(
            f"{name} is sharded as {sharded.placements} over {mesh.size()} ranks, and not by rows "
            "over all of them. Use torch.distributed.checkpoint for this model."
        )
    place = mesh.get_coordinate() if rank is None else (mesh.mesh == rank).nonzero()[0].tolist()
    is_replica = any(index for dim, index in enumerate(place) if dim not in split)
    count = len(sharded) if sharded.dim() else 1
    index, parts = (place[split[0]], mesh.size(split[0])) if split else (0, 1)
    size = -(-count // parts)
    return Rows(min(count, index * size), min(count, (index + 1) * size), is_replica)


def own_part(value: Tensor, like: Tensor) -> Tensor:
    """A whole tensor of a sharded one's shape, cut down to this rank's rows. Others are left."""
    if is_sharded(value) or not is_sharded(like) or value.shape != like.shape:
        return value
    first, end, _ = rows_of(like, "A tensor that is being loaded")
    return sharded_like(value.detach()[first:end].to(like.device), like)


def padded_count(tensor: Tensor) -> int:
    """The elements of a local part with its padding."""
    padded = is_paged(tensor) and tensor._storage.unpadded_count == tensor.numel()
    if not (padded and tensor.is_contiguous() and not tensor.storage_offset()):
        return tensor.numel()
    return tensor._storage.nbytes // tensor.itemsize  # type: ignore[attr-defined,no-any-return]


def with_padding(tensor: Tensor) -> Tensor:
    if not is_paged(tensor) or tensor._storage.unpadded_count is None:
        return tensor
    count = padded_count(tensor)
    return tensor if count == tensor.numel() else alias(tensor._storage, tensor.dtype, [count], [1])


def without_padding(storage: PagedStorage, dtype: torch.dtype, like: Tensor) -> PagedTensor:
    storage.unpadded_count = like.numel()
    return alias(storage, dtype, like.shape, like.stride())
