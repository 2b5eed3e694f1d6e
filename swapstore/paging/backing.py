"""A backing is to a paged tensor what a storage is to an ordinary one: the bytes views share."""

from __future__ import annotations

import itertools
from collections import deque
from weakref import ReferenceType, WeakSet, WeakValueDictionary, ref

import torch

from swapstore.aio import Kernel
from swapstore.paging import heap, internals
from swapstore.sizes import MIB
from swapstore.store import Block, BlockStore, Store, blocks_of

# Constant, so that a tiled result does not depend on the budget.
TILE_BYTES = 8 * MIB

_recent_loans: deque[ReferenceType[Backing]] = deque(maxlen=8)
# The backings that borrow from each ordinary storage.
_borrowers: WeakValueDictionary[int, WeakSet[Backing]] = WeakValueDictionary()


def copy_limit(blocks: BlockStore) -> int:
    """The most that an operation may gather outside the pool when it cannot be leased."""
    return max(blocks.capacity, min(blocks.budget, 8 * TILE_BYTES))


class Home:
    """Passes one block on from each step's gradient or cast to the next step's, so that the store
    can tell when it will be needed."""

    __slots__ = ("block", "blocks", "gone")

    def __init__(self, blocks: BlockStore) -> None:
        self.blocks = blocks
        self.block: Block | None = None
        self.gone = False  # in a cycle, the collector may finalize a home before its tenant

    def __del__(self) -> None:
        self.gone = True
        if self.block:
            self.blocks.free(self.block)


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
        "snapshots",
        "square_sum",
        "store",
    )

    def __init__(
        self, store: Store, nbytes: int, name: str, group: str, home: Home | None = None
    ) -> None:
        """All zeros."""
        self.store = store  # keeps it open
        self.blocks = blocks = blocks_of(store)
        self.nbytes = nbytes
        limit = copy_limit(blocks)
        self.oversize = nbytes > limit - min(blocks.geometry.shard_size, limit // 16)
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
        self.square_sum: tuple[torch.dtype, float] | None = None
        self.snapshots: WeakSet[Snapshot] | None = None
        self.pickled: ReferenceType[torch.UntypedStorage] | None = None
        if home and home.block and home.block.nbytes == max(1, nbytes):
            self.block: Block = home.block
            home.block = None
        else:
            self.block = blocks.allocate(nbytes, name, group)

    def __del__(self) -> None:
        if not hasattr(self, "block"):
            return
        if self.home and not (self.home.block or self.home.gone):
            self.blocks.clear(self.block)
            self.home.block = self.block
        else:
            self.blocks.free(self.block)

    def derive(self, nbytes: int, role: str, group: str, recurs: bool = False) -> Backing:
        """A new backing in the same store, such as "the gradient of" this one."""
        home = None
        if recurs and not (home := self.homes.get((role, nbytes))):
            home = self.homes[role, nbytes] = Home(self.blocks)
        return Backing(self.store, nbytes, f"{role} {self.block.name}", group, home)

    def duplicate(self) -> Backing:
        copy = self.derive(self.nbytes, "a copy of", "copies")
        buffer = new_bytes(min(self.nbytes, TILE_BYTES))
        for first in range(0, self.nbytes, TILE_BYTES):
            end = min(self.nbytes, first + TILE_BYTES)
            self.read(first, end, buffer)
            copy.write(first, end, buffer)
        return copy

    def read(self, first: int, end: int, into: torch.Tensor, cache: bool = True) -> None:
        """Copies bytes [first, end) to the memory that starts at `into`'s first element."""
        self.before_reading()
        if self.loan is None:
            self.blocks.read(self.block, first, end, into.data_ptr(), into, cache)
        else:
            bytes_at(into, end - first).copy_(self.loan[first:end])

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
        heap.note_traffic(end - first)
        if self.loan is None:
            self.blocks.write(self.block, first, end, source.data_ptr(), source, cache, inspect)
        else:
            assert inspect is None
            self.loan[first:end].copy_(bytes_at(source, end - first))

    def before_reading(self) -> None:
        """Makes the block, or else the loan, hold the true values."""
        if self.loan is not None:
            self.repay()
        elif self.scale != 1.0:
            self._apply_scale()

    def before_writing(self) -> None:
        self.square_sum = self.pickled = None
        if self.snapshots:
            copy = self.duplicate()
            for snapshot in self.snapshots:
                snapshot.backing = copy
            self.snapshots = None

    def clear(self) -> None:
        """Zeroes everything, with no I/O. Not for a backing on loan."""
        self.before_writing()
        self.scale = 1.0
        self.blocks.clear(self.block)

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
            backing.blocks.write(backing.block, 0, backing.nbytes, loan.data_ptr(), loan)
            backing.loan = backing.borrowers = backing.pickled = None
            borrowers.discard(backing)

    def _apply_scale(self) -> None:
        dtype, block = self.scale_dtype, self.block
        self.square_sum = self.pickled = None
        buffer = new_bytes(min(self.nbytes, TILE_BYTES))
        # Into a new block, so that a failure halfway leaves nothing scaled twice.
        scaled = self.derive(self.nbytes, "scaled", "gradients")
        for first in range(0, self.nbytes, TILE_BYTES):
            end = min(self.nbytes, first + TILE_BYTES)
            self.blocks.read(block, first, end, buffer.data_ptr(), buffer)
            buffer[: end - first].view(dtype).mul_(self.scale)
            scaled.write(first, end, buffer)
        scaled.block.rename(block.name)
        self.block, scaled.block, self.scale = scaled.block, block, 1.0


def new_bytes(count: int) -> torch.Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


def bytes_at(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """`count` bytes of an ordinary tensor's storage, from its first element on."""
    with torch.inference_mode(False):
        start = tensor.storage_offset() * tensor.itemsize if count else 0
        return new_bytes(0).set_(tensor.untyped_storage(), start, (count,))  # type: ignore[call-overload,no-any-return]
