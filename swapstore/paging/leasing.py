"""Real memory for several storages at once: in a pool, on a device, or where their location has it.

A *lease* keeps that memory in place until it ends. A *lasting* one may be held across other work.
"""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from swapstore.paging.device.tier import Tier
from swapstore.paging.locations import transition
from swapstore.paging.storage import PagedStorage
from swapstore.paging.tensor import PagedTensor
from swapstore.store import Access, Block, Blocks

Accesses = dict[PagedStorage, Access]


def can_lease(tensors: Iterable[PagedTensor]) -> bool:
    """Whether they all fit at once."""
    storages = {tensor._storage for tensor in tensors}
    for storage in storages:
        if storage.location.memory is not None:
            storage.prepare()  # now, or its block could need room that was not counted
    stores: dict[Blocks, list[Block]] = {}
    tiers: dict[Tier, int] = {}
    for storage in storages:
        if storage.location.memory is not None:
            continue
        if storage.block.footprint > storage.blocks.capacity:
            return False
        if storage.tier:  # then they pass through the pool one at a time
            tiers[storage.tier] = tiers.get(storage.tier, 0) + storage.nbytes
        else:
            stores.setdefault(storage.blocks, []).append(storage.block)
    on_devices = all(nbytes <= tier.budget for tier, nbytes in tiers.items())
    return on_devices and all(store.fits(blocks) for store, blocks in stores.items())


@contextlib.contextmanager
def lease(accesses: Accesses, lasting: bool = False) -> Iterator[dict[PagedStorage, Tensor]]:
    """Gives each storage's flat bytes, on the device where its operations run."""
    memories = {}
    with contextlib.ExitStack() as stack:
        for storage, access in accesses.items():
            if storage.prepare(access) is not None:
                with transition:
                    if storage.location.memory is not None:
                        memories[storage] = stack.enter_context(storage.location.using_memory())
        # The devices come first: their workers could be waiting for the room that a lease takes.
        for tier in {storage.tier for storage in accesses if storage.tier}:
            on_device = {s: a for s, a in accesses.items() if s.tier is tier and s not in memories}
            memories |= stack.enter_context(tier.lease(on_device, lasting))
        for blocks in sorted({s.blocks for s in accesses if s not in memories}, key=id):
            here = [s for s in accesses if s.blocks is blocks and s not in memories]
            offsets = blocks.lease({s.block: accesses[s] for s in here}, lasting)
            for storage, offset in zip(here, stack.enter_context(offsets), strict=True):
                span = blocks.memory[offset : offset + storage.block.nbytes]
                with torch.inference_mode(False):
                    memories[storage] = torch.frombuffer(span, dtype=torch.uint8)
        yield memories


def lease_offsets(accesses: Accesses) -> AbstractContextManager[list[int]] | None:
    """A cheaper lease, of places in one pool. Returns None unless they all compute in that pool."""
    blocks, wanted = next(iter(accesses)).blocks, {}
    for storage, access in accesses.items():
        if storage.tier or storage.blocks is not blocks or storage.prepare(access) is not None:
            return None
        wanted[storage.block] = access
    return blocks.lease(wanted)
