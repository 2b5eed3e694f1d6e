"""A backing is to a paged tensor what a storage is to an ordinary one: the bytes views share."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import SupportsFloat
from weakref import ReferenceType, WeakSet, WeakValueDictionary, ref

import torch

from swapstore.aio import Kernel
from swapstore.errors import SwapError
from swapstore.paging import heap, internals
from swapstore.paging.device import resolve, tier_for
from swapstore.paging.device.tier import Slot, Tier
from swapstore.sizes import MIB
from swapstore.store import Block, Blocks, Store, blocks_of

# Constant, so that a tiled result does not depend on the budget.
TILE_BYTES = 8 * MIB
CPU = torch.device("cpu")

_recent_loans: deque[ReferenceType[Backing]] = deque(maxlen=8)
# The backings that borrow from each ordinary storage.
_borrowers: WeakValueDictionary[int, WeakSet[Backing]] = WeakValueDictionary()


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
        self.homes: dict[object, Home] = {}
        # Bytes that stand in for the block: memory that an ordinary tensor shares, until that
        # tensor is gone, or the block's own lease inside `resident`.
        self.loan: torch.Tensor | None = None
        self.borrowers: WeakSet[Backing] | None = None
        self.residents = 0
        # A factor that the values have yet to be multiplied by, and their squares' sum without it.
        self.scale = 1.0
        self.scale_dtype = torch.float32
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
        home, tier = None, self.tier
        if device is not None and device != self.device:
            tier = tier_for(self.store, resolve(device))
        if recurs and not (home := self.homes.get((role, nbytes, tier))):
            home = self.homes[role, nbytes, tier] = Home(self.blocks, tier)
        derived = Backing(self.store, nbytes, f"{role} {self.block.name}", group, home, tier)
        derived.hollow = self.hollow
        return derived

    def move_to(self, device: torch.device) -> Backing:
        """A copy on another device. It takes the block, so no bytes move unless this backing is
        used again, which `Module.to` seldom leaves anyone the means to do."""
        self.before_reading()
        moved = self.derive(self.nbytes, "a copy of", "copies", device=device)
        moved.is_gradient = self.is_gradient
        if self.loan is not None:
            return self._copy_into(moved)
        if self.tier:
            self.tier.evict(self)
        moved.block, self.block = self.block, moved.block
        self.heir = Snapshot(moved)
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
        if self.source:
            for start, part in _tiles_of(into, first, end):
                part.copy_(self.source(start, start + len(part)))
            return
        self.before_reading()
        if self.loan is not None:
            bytes_at(into, end - first).copy_(self.loan[first:end])
        elif into.is_cpu:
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
        if self.loan is None:
            self._write_block(first, end, source, cache, inspect)
        else:
            assert inspect is None
            self.loan[first:end].copy_(bytes_at(source, end - first))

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
        if self.loan is not None:
            self.repay()
            return
        self.settle()
        if self.scale != 1.0:
            self._apply_scale()

    def settle(self) -> None:
        """Brings the values into the block, but for their pending scale."""
        if source := self.source:
            for first, end in tile_ranges(0, self.nbytes):
                self._write_block(first, end, source(first, end))
            self.source = None
        elif heir := self.heir:
            self.heir = None
            try:
                copy = heir.backing._copy_into(self.derive(self.nbytes, "a copy of", "copies"))
            except BaseException:
                self.heir = heir
                raise
            copy.block, self.block = self.block, copy.block
        elif self.tier:
            self.tier.settle(self)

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
        if self.snapshots:
            copy = self.duplicate()
            for snapshot in self.snapshots:
                snapshot.backing = copy
            self.snapshots = None

    def clear(self) -> None:
        """Zeroes everything, with no I/O. Not for a backing on loan."""
        self.before_changing()
        if self.tier:
            self.tier.evict(self, keep_changes=False)
        self.scale, self.heir, self.source = 1.0, None, None
        self.blocks.clear(self.block)
        self.after_writing()

    def borrow(self, memory: torch.Tensor) -> None:
        """Uses an ordinary tensor's bytes for as long as that tensor can still change them."""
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
        if self.loan is None or self.borrowers is None:
            return
        if internals.storage_users(self.loan) > len(self.borrowers):
            return
        loans = {backing: backing.loan for backing in self.borrowers if backing.loan is not None}
        spans = sorted((loan.data_ptr(), loan.data_ptr() + loan.nbytes) for loan in loans.values())
        overlapping = any(end > first for (_, end), (first, _) in itertools.pairwise(spans))
        if overlapping or any(backing.residents for backing in loans):
            return
        borrowers = self.borrowers
        for backing, loan in loans.items():
            backing._write_block(0, backing.nbytes, loan)
            backing.loan = backing.borrowers = backing.pickled = None
            borrowers.discard(backing)

    def _apply_scale(self) -> None:
        dtype, block = self.scale_dtype, self.block
        self.square_sum = self.pickled = None
        if self.tier:
            self.tier.evict(self)
        buffer = new_bytes(min(self.nbytes, TILE_BYTES))
        # Into a new block, so that a failure halfway leaves nothing scaled twice.
        scaled = self.derive(self.nbytes, "scaled", "gradients")
        for first, end in tile_ranges(0, self.nbytes):
            self.blocks.read(block, first, end, buffer.data_ptr(), buffer)
            buffer[: end - first].view(dtype).mul_(self.scale)
            scaled.write(first, end, buffer)
        scaled.block.rename(block.name)
        self.block, scaled.block, self.scale = scaled.block, block, 1.0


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
