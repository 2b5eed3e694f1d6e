"""A backing is to a paged tensor what a storage is to an ordinary one: the bytes views share.

Reading can move those bytes: it applies a pending scale, ends a loan or copies from a file. Several
threads may read at once, so every such move happens inside `transition`, and `is_unsettled` turns
false only as its last step. Bytes at rest in their block need no lock. Writes are not ordered
against other threads, as with ordinary memory.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import SupportsFloat
from weakref import ReferenceType, WeakSet, WeakValueDictionary, ref

import torch

from swapstore.aio import Kernel
from swapstore.errors import SwapError
from swapstore.paging import heap, internals
from swapstore.paging.device import resolve, tier_for
from swapstore.paging.device.tier import Slot, Tier
from swapstore.sizes import MIB
from swapstore.store import Block, Blocks, Store, blocks_of, signals

# Constant, so that a tiled result does not depend on the budget.
TILE_BYTES = 8 * MIB
CPU = torch.device("cpu")

_recent_loans: deque[ReferenceType[Backing]] = deque(maxlen=8)
# The backings that borrow from each ordinary storage.
_borrowers: WeakValueDictionary[int, WeakSet[Backing]] = WeakValueDictionary()


class _Transition:
    """One lock for all backings, since a move may involve several. Its holder may wait for room in
    a pool, so a thread must not take it while it holds a lease that is not lasting."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        signals.atomic.__enter__()
        self._lock.acquire()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._lock.release()
        signals.atomic.__exit__(None, None, None)


transition = _Transition()
os.register_at_fork(after_in_child=lambda: _Transition.__init__(transition))


def copy_limit(blocks: Blocks) -> int:
    """The most that an operation may gather outside the pool when it cannot be leased."""
    return max(blocks.capacity, min(blocks.budget, 8 * TILE_BYTES))


class Home:
    """Passes one block on from each step's gradient or cast to the next step's, so that the store
    can tell when it will be needed."""

    __slots__ = ("block", "blocks", "gone", "slot", "tier")

    def __init__(self, blocks: Blocks, tier: Tier | None) -> None:
        self.blocks = blocks
        self.tier = tier
        self.slot: Slot | None = None
        self.block: Block | None = None
        self.gone = False  # in a cycle, the collector may finalize a home before its tenant

    def __del__(self) -> None:
        self.gone = True
        if self.block:
            self.blocks.free(self.block)
            if self.tier and self.slot:
                self.tier.abandon(self.slot, for_good=True)


class Hollow:
    """Marks backings that forget what is written to them, since another rank's values will count.

    While their model is being built they read as zeros, and afterwards not at all.
    """

    sealed = False

    def raise_if_sealed(self) -> None:
        if self.sealed:
            raise SwapError(
                "Only rank 0 has the weights of a model from zero.Init until it is passed to "
                "initialize. Do this inside that context, or after that call."
            )


class Snapshot:
    """A backing's present contents. They are copied only if the backing is about to change."""

    __slots__ = ("__weakref__", "backing")

    def __init__(self, backing: Backing) -> None:
        self.backing = backing
        with transition:
            if backing.loan is not None:
                self.backing = backing.duplicate()
            elif backing.snapshots is None:
                backing.snapshots = WeakSet([self])
            else:
                backing.snapshots.add(self)


class Backing:
    __slots__ = (
        "__weakref__",
        "block",
        "blocks",
        "borrowers",
        "changes",
        "device",
        "heir",
        "hollow",
        "home",
        "homes",
        "is_gradient",
        "loan",
        "nbytes",
        "oversize",
        "pickled",
        "residents",
        "scale",
        "scale_dtype",
        "scaling",
        "slot",
        "snapshots",
        "source",
        "square_sum",
        "store",
        "tier",
        "unpadded_count",
    )

    def __init__(
        self,
        store: Store,
        nbytes: int,
        name: str,
        group: str,
        home: Home | None = None,
        tier: Tier | None = None,
    ) -> None:
        """All zeros. With a `tier`, operations on it run on that tier's device."""
        self.store = store  # keeps it open
        self.blocks = blocks = blocks_of(store)
        self.nbytes = nbytes
        limit = copy_limit(blocks)
        self.oversize = nbytes > limit - min(blocks.geometry.shard_size, limit // 16)
        self.oversize |= tier is not None and nbytes > tier.budget
        self.tier = tier
        self.device = tier.device if tier else CPU
        self.heir: Snapshot | None = None  # has the contents, since `move_to` gave it the block
        # Reads the contents from a file, until they are needed in the block.
        self.source: Callable[[int, int], torch.Tensor] | None = None
        self.hollow: Hollow | None = None
        self.unpadded_count: int | None = None  # the elements before the zeros that pad a shard
        self.is_gradient = group == "gradients"
        self.home = home
        self.homes: dict[str, dict[tuple[int, Tier | None], Home]] = {}
        self.changes = 0  # unlike a tensor's version, it counts writes through `.data` too
        # Bytes that stand in for the block: memory that an ordinary tensor shares, until that
        # tensor is gone, or the block's own lease inside `resident`.
        self.loan: torch.Tensor | None = None
        self.borrowers: WeakSet[Backing] | None = None
        self.residents: AbstractContextManager[object] | None = None  # keeps it in `resident`
        # A factor that the values have yet to be multiplied by, and their squares' sum without it.
        self.scale = 1.0
        self.scale_dtype = torch.float32
        # If applying it failed: the bytes that are done, and the next tile if that is ready.
        self.scaling: tuple[int, torch.Tensor | None] | None = None
        self.square_sum: tuple[torch.dtype, SupportsFloat] | None = None
        self.snapshots: WeakSet[Snapshot] | None = None
        self.pickled: ReferenceType[torch.UntypedStorage] | None = None
        block = slot = None
        if home and home.block:
            block, slot, home.block, home.slot = home.block, home.slot, None, None
        if tier:
            self.slot: Slot = tier.slot_for(self, slot)
        self.block: Block = block or blocks.allocate(nbytes, name, group)

    def __del__(self) -> None:
        if not hasattr(self, "block"):
            return
        home = self.home if self.home and not (self.home.block or self.home.gone) else None
        if self.tier:
            self.tier.abandon(self.slot, for_good=home is None)
        if home:
            self.blocks.clear(self.block)
            home.slot, home.block = self.slot if self.tier else None, self.block
        else:
            self.blocks.free(self.block)

    @property
    def is_unsettled(self) -> bool:
        """Whether the values are somewhere other than in the block or on the card."""
        return (
            self.loan is not None
            or self.scale != 1.0
            or bool(self.heir or self.source or self.hollow)
        )

    def derive(
        self,
        nbytes: int,
        role: str,
        group: str,
        recurs: bool = False,
        device: torch.device | None = None,
    ) -> Backing:
        """A new backing in the same store, such as "the gradient of" this one."""
        tier = self.tier
        if device is not None and device != self.device:
            tier = tier_for(self.store, resolve(device))
        with transition:
            home = self._home_for(role, nbytes, tier) if recurs else None
            derived = Backing(self.store, nbytes, f"{role} {self.block.name}", group, home, tier)
        derived.hollow = self.hollow
        return derived

    def _home_for(self, role: str, nbytes: int, tier: Tier | None) -> Home:
        """A role keeps its latest sizes, up to this backing's own: slices may never recur."""
        homes = self.homes.setdefault(role, {})
        key = nbytes, tier
        home = homes[key] = homes.pop(key) if key in homes else Home(self.blocks, tier)
        while len(homes) > 1 and sum(size for size, _ in homes) > self.nbytes:
            del homes[next(iter(homes))]
        return home

    def move_to(self, device: torch.device) -> Backing:
        """A copy on another device. It takes the block, so no bytes move unless this backing is
        used again, which `Module.to` seldom leaves anyone the means to do."""
        self.before_reading()
        moved = self.derive(self.nbytes, "a copy of", "copies", device=device)
        moved.is_gradient = self.is_gradient
        with transition:
            if self.loan is not None:
                return self._copy_into(moved)
            if self.tier:
                self.tier.evict(self)
            self.heir = Snapshot(moved)
            moved.block, self.block = self.block, moved.block
        return moved

    def duplicate(self) -> Backing:
        return self._copy_into(self.derive(self.nbytes, "a copy of", "copies"))

    def _copy_into(self, copy: Backing) -> Backing:
        buffer = new_bytes(min(self.nbytes, TILE_BYTES))
        for first, end in tile_ranges(0, 0 if self.hollow else self.nbytes):
            self.read(first, end, buffer)
            copy.write(first, end, buffer)
        return copy

    def read(self, first: int, end: int, into: torch.Tensor, cache: bool = True) -> None:
        """Copies bytes [first, end) to the memory that starts at `into`'s first element."""
        if self.hollow:
            self.hollow.raise_if_sealed()
        if source := self.source:
            for start, part in _tiles_of(into, first, end):
                part.copy_(source(start, start + len(part)))
            return
        self.before_reading()
        if self.loan is not None:
            with transition:
                if self.loan is not None:
                    bytes_at(into, end - first).copy_(self.loan[first:end])
                    return
        if into.is_cpu:
            self.blocks.read(self.block, first, end, into.data_ptr(), into, cache)
        else:
            for start, part in _tiles_of(into, first, end):
                staged = new_bytes(len(part))
                self.read(start, start + len(part), staged, cache)
                part.copy_(staged)

    def write(
        self,
        first: int,
        end: int,
        source: torch.Tensor,
        cache: bool = True,
        inspect: Kernel | None = None,
    ) -> None:
        """The reverse of `read`."""
        self.before_reading()
        self.before_writing()
        if cache:  # else it comes from a buffer that is used again, as a checkpoint's is
            heap.note_traffic(end - first)
        if self.loan is not None:
            assert inspect is None
            with transition:
                if self.loan is not None:
                    self.loan[first:end].copy_(bytes_at(source, end - first))
                    return
        self._write_block(first, end, source, cache, inspect)

    def _write_block(
        self,
        first: int,
        end: int,
        source: torch.Tensor,
        cache: bool = True,
        inspect: Kernel | None = None,
    ) -> None:
        if source.is_cpu:
            self.blocks.write(self.block, first, end, source.data_ptr(), source, cache, inspect)
            self.after_writing()
            return
        assert inspect is None
        for start, part in _tiles_of(source, first, end):
            self._write_block(start, start + len(part), part.cpu(), cache)

    def before_reading(self) -> None:
        """Makes the block, or else the loan, hold the true values."""
        if not self.is_unsettled:
            if self.tier:
                self.tier.settle(self)
            return
        with transition:
            if self.loan is not None:
                self.repay()
                return
            self.settle()
            if self.scale != 1.0:
                self._apply_scale()

    def settle(self) -> None:
        """Brings the values into the block, but for their pending scale."""
        with transition:
            if source := self.source:
                for first, end in tile_ranges(0, self.nbytes):
                    self._write_block(first, end, source(first, end))
                self.source = None
            elif heir := self.heir:
                copy = heir.backing._copy_into(self.derive(self.nbytes, "a copy of", "copies"))
                copy.block, self.block = self.block, copy.block
                self.heir = None
            elif self.scaling:
                self._apply_scale()
            elif self.tier:
                self.tier.settle(self)

    def defer_scale(self, factor: float, dtype: torch.dtype) -> bool:
        """Notes a factor for all the values, to be applied when they are read, if that can be."""
        with transition:
            elsewhere = self.loan is not None or self.heir or self.source or self.hollow
            mixed = self.scaling or (self.scale != 1 and self.scale_dtype != dtype)
            if elsewhere or mixed or self.snapshots:
                return False
            scale = self.scale * factor
            # A factor and its inverse need not cancel exactly, and what is left would cost a pass.
            self.scale_dtype = dtype
            self.scale = 1.0 if math.isclose(scale, 1, rel_tol=1e-15) else scale
            return True

    def before_writing(self) -> None:
        """For a change to the block or the loan, not to the bytes on the card."""
        self.before_changing()
        if self.tier and self.loan is None:
            self.tier.evict(self)

    def after_writing(self) -> None:
        """Any operation since `before_writing` may have prefetched the old bytes to the card."""
        if self.tier:
            self.tier.evict(self)

    def before_changing(self) -> None:
        self.square_sum = self.pickled = None
        self.changes += 1
        if self.snapshots:
            with transition:
                if snapshots := list(self.snapshots or ()):
                    copy = self.duplicate()
                    for snapshot in snapshots:
                        snapshot.backing = copy
                self.snapshots = None

    def clear(self) -> None:
        """Zeroes everything, with no I/O. Not for a backing on loan."""
        with transition:
            self.before_changing()
            if self.tier:
                self.tier.evict(self, keep_changes=False)
            self.blocks.clear(self.block)
            self.scale, self.scaling, self.heir, self.source = 1.0, None, None, None
            self.after_writing()

    def borrow(self, memory: torch.Tensor) -> None:
        """Uses an ordinary tensor's bytes for as long as that tensor can still change them."""
        with transition:
            for reference in list(_recent_loans):
                if earlier := reference():
                    earlier.repay()
            self.loan = memory
            self.borrowers = _borrowers.setdefault(internals.storage_key(memory), WeakSet())
            self.borrowers.add(self)
            _recent_loans.append(ref(self))

    def repay(self) -> None:
        """Moves borrowed bytes into the store, if nothing else uses them any more.

        `vector_to_parameters` lends one storage to many backings, which then leave it together.
        """
        with transition:
            if self.loan is None or (borrowers := self.borrowers) is None:
                return
            if internals.storage_users(self.loan) > len(borrowers):
                return
            loans = {backing: backing.loan for backing in borrowers if backing.loan is not None}
            spans = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in loans.values())
            overlapping = any(end > first for (_, end), (first, _) in itertools.pairwise(spans))
            if overlapping or any(backing.residents for backing in loans):
                return
            for backing, loan in loans.items():
                backing._write_block(0, backing.nbytes, loan)
                backing.loan = backing.borrowers = backing.pickled = None
                borrowers.discard(backing)

    def _apply_scale(self) -> None:
        """In place. After a failure it goes on where it was, so that nothing is scaled twice."""
        self.square_sum = self.pickled = None
        if self.tier:
            self.tier.evict(self)
        done, tile = self.scaling or (0, None)
        for first, end in tile_ranges(done, self.nbytes):
            if tile is None:
                tile = new_bytes(end - first)
                self.blocks.read(self.block, first, end, tile.data_ptr(), tile)
                tile.view(self.scale_dtype).mul_(self.scale)
            self.scaling = first, tile
            self._write_block(first, end, tile)
            self.scaling, tile = (end, None), None
            heap.note_traffic(end - first)
        self.scaling, self.scale = None, 1.0


def tile_ranges(first: int, end: int) -> Iterator[tuple[int, int]]:
    return ((start, min(end, start + TILE_BYTES)) for start in range(first, end, TILE_BYTES))


def new_bytes(count: int, device: torch.device = CPU) -> torch.Tensor:
    return torch.empty(count, dtype=torch.uint8, device=device)


def bytes_at(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """`count` bytes of an ordinary tensor's storage, from its first element on."""
    with torch.inference_mode(False):
        start = tensor.storage_offset() * tensor.itemsize if count else 0
        return new_bytes(0, tensor.device).set_(tensor.untyped_storage(), start, (count,))  # type: ignore[call-overload,no-any-return]


def _tiles_of(tensor: torch.Tensor, first: int, end: int) -> Iterator[tuple[int, torch.Tensor]]:
    """The tensor's memory, which stands for bytes [first, end), in tiles with their places."""
    tiles = bytes_at(tensor, end - first).split(TILE_BYTES)
    return zip(range(first, end, TILE_BYTES), tiles, strict=False)
