"""Tensors whose bytes live in a store. `docs/how-it-works.md` follows one through these files.

    tensor      `PagedTensor`, the subclass that a paged parameter is
    storage     `PagedStorage`, which owns its bytes; `locations` and `leasing` are its parts
    models      `offload`, `building` and `materialize`
    residency   `resident`, and the copies that an `autograd.Function` is lent
    gradients   paging and scaling them; `norms` has their sums of squares
    access      what optimizers and checkpoints do with paged tensors
    reads       when a weight was read, for the update in backward
    layouts     strides, spans and tiles; `shards` has the same for a rank's part of a tensor

Other packages use the names below, and the functions of `gradients`, `norms`, `layouts`, `shards`,
`models`, `reads`, `files` and `patches`. They never touch a `PagedStorage`.
"""

from swapstore.paging.access import (
    Snapshot,
    TensorUpdate,
    cache_bytes,
    can_queue,
    difference,
    finish_updates,
    identity_of,
    is_in_file,
    leave_device,
    load_part,
    memory_of,
    overwriting,
    paged_zeros,
    queue_updates,
    read_bytes,
    versions_of,
    watch_of,
    write_bytes,
    zeros_for,
)
from swapstore.paging.activations.offloading import offload_activations
from swapstore.paging.activations.waiting import WaitingTensors
from swapstore.paging.device.trial import time_copies
from swapstore.paging.models import building, materialize, offload, store_of
from swapstore.paging.residency import resident
from swapstore.paging.tensor import can_be_paged, is_paged, user_attributes

__all__ = [
    "Snapshot",
    "TensorUpdate",
    "WaitingTensors",
    "building",
    "cache_bytes",
    "can_be_paged",
    "can_queue",
    "difference",
    "finish_updates",
    "identity_of",
    "is_in_file",
    "is_paged",
    "leave_device",
    "load_part",
    "materialize",
    "memory_of",
    "offload",
    "offload_activations",
    "overwriting",
    "paged_zeros",
    "queue_updates",
    "read_bytes",
    "resident",
    "store_of",
    "time_copies",
    "user_attributes",
    "versions_of",
    "watch_of",
    "write_bytes",
    "zeros_for",
]
