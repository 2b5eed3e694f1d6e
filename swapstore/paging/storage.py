"""`PagedStorage`: the bytes that a paged tensor and its views share, and where they are.

It owns one block of a store, and on a GPU one slot of the device tier. Its `location` says whether
the values are there now. Each way of getting at them takes care of that, in any order:

    read, write, clear     copy a range out or in, or zero everything
    leasing.lease          real memory for one operation
    block_for_update       the block, for an optimizer's kernel to work on later
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import SupportsFloat
from weakref import ReferenceType, WeakSet, ref

import torch
from torch import Tensor

from swapstore.aio import Kernel
from swapstore.paging.device import resolve, tier_for
from swapstore.paging.device.tier import Slot, Tier
from swapstore.paging.layouts import CPU, TILE_BYTES, byte_tiles, bytes_at, new_bytes, tile_ranges
from swapstore.paging.locations import IN_BLOCK, Aliased, Location, Moved, Scaled, transition
from swapstore.paging.patches import heap
from swapstore.paging.reads import Watch
from swapstore.store import Access, Block, Blocks, Store, blocks_of
from swapstore.store.sources import Span


def copy_limit(blocks: Blocks) -> int:
    """The most that an operation may gather outside the pool when it cannot be leased."""
    return max(blocks.capacity, min(blocks.budget, 8 * TILE_BYTES))


class PagedStorage:
    __slots__ = (
        "__weakref__",
        "_reusable",
        "_reused",
        "_shared_copy",
        "_snapshots",
        "block",
        "blocks",
        "device",
        "is_gradient",
        "location",
        "nbytes",
        "oversize",
        "slices",
        "slot",
        "square_sum",
        "store",
        "tier",
        "unpadded_count",
        "unrounded",
        "version",
        "watch",
    )

    def __init__(
        self,
        store: Store,
        nbytes: int,
        name: str,
        group: str,
        tier: Tier | None = None,
        location: Location | None = None,
        reused: ReusedBlock | None = None,
    ) -> None:
        """By default all zeros. With a `tier`, operations on it run on that tier's device."""
        self.store = store  # keeps it open
        self.blocks = blocks = blocks_of(store)
        self.nbytes = nbytes
        limit = copy_limit(blocks)
        self.oversize = nbytes > limit - min(blocks.geometry.request_size, limit // 16)
        self.oversize |= tier is not None and nbytes > tier.budget
        self.tier = tier
        self.device = tier.device if tier else CPU
        self.location = location or IN_BLOCK
        self.version = 0  # unlike a tensor's, it counts writes through `.data` too
        self.watch: Watch | None = None
        self.is_gradient = group == "gradients"
        self.slices = 0  # how many experts it stacks, while they are leased one at a time
        self.unpadded_count: int | None = None  # the elements before the zeros that pad a shard
        # Three things that hold for the block's bytes, and are dropped when those change.
        self.square_sum: tuple[torch.dtype, SupportsFloat] | None = None
        self._shared_copy: ReferenceType[torch.UntypedStorage] | None = None
        self.unrounded: tuple[PagedStorage, Scaled] | None = None  # as before a factor was applied
        self._snapshots: WeakSet[StorageSnapshot] | None = None
        self._reused = reused
        self._reusable: dict[str, dict[tuple[int, Tier | None], ReusedBlock]] = {}
        block = slot = None
        if reused and reused.block:
            block, slot, reused.block, reused.slot = reused.block, reused.slot, None, None
        if tier:
            self.slot: Slot = tier.slot_for(self, slot, group)
        self.block: Block = block or blocks.allocate(nbytes, name, group)

    def __del__(self) -> None:
        if not hasattr(self, "block"):
            return
        reused = self._reused if self._reused and self._reused.is_vacant else None
        if self.tier:
            self.tier.abandon(self.slot, for_good=reused is None)
        if reused:
            self.blocks.clear(self.block)
            reused.slot, reused.block = self.slot if self.tier else None, self.block
        else:
            self.blocks.free(self.block)

    @property
    def name(self) -> str:
        return self.block.name

    def read(self, first: int, end: int, into: Tensor, cache: bool = True) -> None:
        """Copies bytes [first, end) to the memory that starts at `into`'s first element."""
        if self.watch:
            self.watch.note_read()
        if self.location is not IN_BLOCK:
            if self.location.read(first, end, into):
                return
            with transition:
                if (memory := self.prepare()) is not None:
                    bytes_at(into, end - first).copy_(memory[first:end])
                    return
        self.read_block(first, end, into, cache)

    def write(
        self,
        first: int,
        end: int,
        source: Tensor,
        cache: bool = True,
        inspect: Kernel | None = None,
    ) -> None:
        """The reverse of `read`. `inspect` runs on the bytes as they go into the block."""
        if cache:  # else it comes from a buffer that is used again, as a checkpoint's is
            heap.note_traffic(end - first)
        if self.prepare(Access.WRITE) is not None:
            with transition:
                if (memory := self.location.memory) is not None:
                    assert inspect is None
                    memory[first:end].copy_(bytes_at(source, end - first))
                    return
        self.write_block(first, end, source, cache, inspect)

    def clear(self) -> None:
        """Zeroes everything, with no I/O."""
        with transition:
            self._note_change()
            if self.location.memory is not None:
                self.location.memory.zero_()
                return
            if self.tier:
                self.tier.evict(self, keep_changes=False)
            self.blocks.clear(self.block)
            self.relocate(self.location.placeholder or IN_BLOCK)
            self.drop_device_copy()

    def block_for_update(self, access: Access) -> Block:
        """Once the update is queued, call `drop_device_copy` if it writes."""
        memory = self.prepare(access)
        assert memory is None
        if access is not Access.READ:
            self.drop_device_copy()
        elif self.tier:
            self.tier.sync_block(self)
        return self.block

    def defer_scale(self, factor: float, dtype: torch.dtype, exactly: bool = False) -> bool:
        """Multiplies the values, by leaving a pending factor, or returns False."""
        with transition:
            if self.unrounded and not self._snapshots:
                earlier, location = self.unrounded
                self.drop_device_copy()
                earlier.block, self.block = self.block, earlier.block
                self.relocate(location)
            scaled = None if self._snapshots else self.location.times(factor, dtype)
            if isinstance(scaled, Scaled):
                scaled.is_exact = exactly and dtype.itemsize == 2
            self.location = scaled or self.location
            return scaled is not None

    def alias_memory(self, memory: Tensor) -> None:
        """Makes an ordinary tensor's flat bytes the values of this new storage."""
        with transition:
            self.relocate(Aliased(self, memory))

    def derive(
        self,
        nbytes: int,
        role: str = "a copy of",
        group: str = "copies",
        recurs: bool = False,
        device: torch.device | None = None,
    ) -> PagedStorage:
        """New zeros in the same store, such as "the gradient of" this storage."""
        tier = self.tier
        if device is not None and device != self.device:
            tier = tier_for(self.store, resolve(device))
        name, location = f"{role} {self.name}", self.location.placeholder
        with transition:
            reused = self._reusable_for(role, nbytes, tier) if recurs else None
            return PagedStorage(self.store, nbytes, name, group, tier, location, reused)

    def duplicate(self, device: torch.device | None = None) -> PagedStorage:
        copy = self.derive(self.nbytes, device=device)
        buffer = new_bytes(min(self.nbytes, TILE_BYTES))
        for first, end in tile_ranges(0, 0 if self.location.placeholder else self.nbytes):
            self.read(first, end, buffer)
            copy.write(first, end, buffer)
        return copy

    def move_to(self, device: torch.device) -> PagedStorage:
        """A copy on another device. It takes the block, so no bytes move unless this storage is
        used again, which `Module.to` seldom leaves anyone the means to do."""
        with transition:
            self.prepare()
            if self.location is IN_BLOCK:
                moved = self.derive(self.nbytes, device=device)
                self.drop_device_copy()
                self.relocate(Moved(StorageSnapshot(moved)))
                moved.block, self.block = self.block, moved.block
            else:
                moved = self.duplicate(device)
        moved.is_gradient = self.is_gradient
        return moved

    def shared_copy(self) -> Tensor:
        """The bytes in RAM. Calls share one copy for as long as it lives and is up to date."""
        can_change_unseen = self.prepare() is not None
        known = self._shared_copy() if self._shared_copy else None
        memory = new_bytes(self.nbytes) if known is None else new_bytes(0).set_(known)
        if known is None or can_change_unseen:
            self.read(0, self.nbytes, memory, cache=False)
            self._shared_copy = ref(memory.untyped_storage())
        return memory

    # The rest is for `locations` and `leasing`.

    def prepare(self, access: Access = Access.READ) -> Tensor | None:
        """Moves the values to the block, or else returns the memory that they stay in."""
        if self.watch:
            self.watch.note_read()
        if self.location is not IN_BLOCK:
            with transition:
                self.location.move_to_block(self)
        if access is not Access.READ:
            self._note_change()
        return self.location.memory

    def relocate(self, location: Location) -> None:
        """Inside `transition`, as the last step of a move."""
        self.square_sum = self._shared_copy = self.unrounded = None
        self.location = location

    def read_in_place(self, spans: Sequence[Span]) -> None:
        """Inside `transition`. The block becomes these spans of files, and then zeros."""
        block = self.blocks.allocate_in_place(self.nbytes, self.name, spans)
        self.drop_device_copy()
        self.blocks.free(self.block)
        self.block = block
        self.drop_device_copy()

    def read_block(self, first: int, end: int, into: Tensor, cache: bool = True) -> None:
        if self.tier:
            self.tier.sync_block(self)
        if into.is_cpu:
            self.blocks.read(self.block, first, end, into.data_ptr(), into, cache)
            return
        for start, tile in byte_tiles(into, first, end):
            self.read_block(start, start + len(tile), staged := new_bytes(len(tile)), cache)
            tile.copy_(staged)

    def write_block(
        self,
        first: int,
        end: int,
        source: Tensor,
        cache: bool = True,
        inspect: Kernel | None = None,
    ) -> None:
        if source.is_cpu:
            self.drop_device_copy()
            self.blocks.write(self.block, first, end, source.data_ptr(), source, cache, inspect)
            self.drop_device_copy()
            return
        assert inspect is None
        for start, tile in byte_tiles(source, first, end):
            self.write_block(start, start + len(tile), tile.cpu(), cache)

    def drop_device_copy(self) -> None:
        """Writes it back first if it is newer. A change to the block calls this before, and again
        after, since a prefetch may have uploaded the old bytes meanwhile."""
        if self.tier and self.location.memory is None:
            self.tier.evict(self)

    def _note_change(self) -> None:
        """Detaches the snapshots, and drops what was worked out from the values."""
        self.square_sum = self._shared_copy = self.unrounded = None
        self.version += 1
        if self._snapshots:
            with transition:
                if snapshots := list(self._snapshots or ()):
                    copy = self.duplicate()
                    for snapshot in snapshots:
                        snapshot.storage = copy
                self._snapshots = None

    def _reusable_for(self, role: str, nbytes: int, tier: Tier | None) -> ReusedBlock:
        """A role keeps its latest sizes, up to this storage's own: slices may never recur."""
        kept, key = self._reusable.setdefault(role, {}), (nbytes, tier)
        reused = kept[key] = kept.pop(key) if key in kept else ReusedBlock(self.blocks, tier)
        while len(kept) > 1 and sum(size for size, _ in kept) > self.nbytes:
            del kept[next(iter(kept))]
        return reused


class StorageSnapshot:
    """A storage's present values. They are copied only if that storage is about to change."""

    __slots__ = ("__weakref__", "storage")

    def __init__(self, storage: PagedStorage) -> None:
        self.storage = storage
        with transition:
            if storage.location.memory is not None:
                self.storage = storage.duplicate()
            elif storage._snapshots is None:
                storage._snapshots = WeakSet([self])
            else:
                storage._snapshots.add(self)


class ReusedBlock:
    """A block that passes from each step's gradient or cast to the next step's, so that the store
    can tell when it will be needed. It holds the block only between the two."""

    __slots__ = ("block", "blocks", "is_finalized", "slot", "tier")

    def __init__(self, blocks: Blocks, tier: Tier | None) -> None:
        self.blocks = blocks
        self.tier = tier
        self.slot: Slot | None = None
        self.block: Block | None = None
        self.is_finalized = False  # in a cycle, the collector may do so before the storage

    @property
    def is_vacant(self) -> bool:
        return not (self.block or self.is_finalized)

    def __del__(self) -> None:
        self.is_finalized = True
        if self.block:
            self.blocks.free(self.block)
            if self.tier and self.slot:
                self.tier.abandon(self.slot, for_good=True)
