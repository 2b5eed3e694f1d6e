"""Where a `PagedStorage`'s values are. It has exactly one location at a time.

    IN_BLOCK      in its block, or in the device tier's cached copy of that
    Scaled        the same, but not yet multiplied by a pending factor
    InFile        still in the file that it is loaded from
    Moved         in the storage that `Module.to` gave its block to
    Aliased       in an ordinary tensor's memory, after `p.data = x`
    Resident      at a fixed address, inside `swapstore.resident`
    Placeholder   nowhere, on a rank that will get rank 0's

Reading can change the location, and several threads may read at once. So every change happens
inside `transition`, and sets the new location last: `IN_BLOCK` needs no lock. Writes are not
ordered against other threads, as with ordinary memory.

A new location overrides what it needs of `Location`. If it only has to be read, `OnDemand` does
the rest. Pass it to a new `PagedStorage`, or inside `transition` call `clear` on an old one, which
frees its bytes, and then `relocate`. An operation needs the block or `memory`, so the first one
ends an `OnDemand`. Bytes that must outlast operations in another form belong in the store, as do
those that are read in place.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, ClassVar
from weakref import ReferenceType, WeakSet, WeakValueDictionary, ref

import torch
from torch import Tensor

from swapstore import internals
from swapstore.errors import SwapError
from swapstore.paging.layouts import byte_tiles, new_bytes, tile_ranges
from swapstore.paging.patches import heap
from swapstore.store import signals
from swapstore.store.sources import Span

if TYPE_CHECKING:
    from swapstore.paging.storage import PagedStorage, StorageSnapshot


class _Transition:
    """One lock for all storages, since a move may involve several. Its holder may wait for room in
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


class Location:
    memory: Tensor | None = None  # flat bytes that operations use in place of the block
    placeholder: Placeholder | None = None

    def move_to_block(self, storage: PagedStorage) -> None:
        """Is called inside `transition`, before any use. Writes the values with `write_block`, and
        ends with `relocate(IN_BLOCK)`; or declines. After a failure it is called again."""

    def read(self, first: int, end: int, into: Tensor) -> bool:
        """Copies bytes [first, end) without moving anything, or returns False."""
        return False

    def times(self, factor: float, dtype: torch.dtype) -> Location | None:
        """The location of the values multiplied by `factor`, if that takes no I/O."""
        return None

    def using_memory(self) -> AbstractContextManager[Tensor]:
        """Keeps `memory` valid for an operation. Enter it inside `transition`."""
        assert self.memory is not None
        return contextlib.nullcontext(self.memory.detach())


class _InBlock(Location):
    def times(self, factor: float, dtype: torch.dtype) -> Location:
        return self if _is_one(factor) else Scaled(factor, dtype)


IN_BLOCK = _InBlock()


class Scaled(Location):
    """The values are the block's times `factor`. Only a gradient is scaled so."""

    def __init__(self, factor: float, dtype: torch.dtype) -> None:
        self.factor, self.dtype = factor, dtype
        self.is_exact = False  # reading it must not round the values that the optimizer gets
        self._unrounded: PagedStorage | None = None
        self.is_taken = False  # the holder of `transition` applies the factor itself
        # If applying it failed: the bytes that are done, and the next tile if that is ready.
        self.progress: tuple[int, Tensor | None] | None = None

    def move_to_block(self, storage: PagedStorage) -> None:
        if self.is_taken:
            return
        if self.is_exact and not self._unrounded:
            with taking_factor(storage, self.dtype):
                self._unrounded = storage.duplicate()
        storage.square_sum = None  # now, since a failure leaves the block partly multiplied
        done, tile = self.progress or (0, None)
        for first, end in tile_ranges(done, storage.nbytes):
            if tile is None:
                storage.read_block(first, end, tile := new_bytes(end - first))
                tile.view(self.dtype).mul_(self.factor)
            self.progress = first, tile
            storage.write_block(first, end, tile)
            self.progress, tile = (end, None), None
            heap.note_traffic(end - first)
        storage.relocate(IN_BLOCK)
        if self._unrounded:
            storage.unrounded = self._unrounded, Scaled(self.factor, self.dtype)

    def times(self, factor: float, dtype: torch.dtype) -> Location | None:
        if self.progress or dtype != self.dtype:
            return None
        return IN_BLOCK.times(self.factor * factor, dtype)


@contextlib.contextmanager
def taking_factor(storage: PagedStorage, dtype: torch.dtype) -> Iterator[float]:
    """Gives the pending factor, which this thread's reads then leave out. Other threads wait."""
    with transition:
        scaled = storage.location
        if not isinstance(scaled, Scaled) or scaled.is_taken or scaled.times(1, dtype) is None:
            yield 1.0
            return
        scaled.is_taken = True
        try:
            yield scaled.factor
        finally:
            scaled.is_taken = False


def _is_one(factor: float) -> bool:
    """A factor and its inverse need not cancel exactly, and what is left would cost a pass."""
    return math.isclose(factor, 1, rel_tol=1e-15)


class OnDemand(Location, abc.ABC):
    """Values that can be read where they are, in parts. An operation or a write moves them."""

    @abc.abstractmethod
    def fetch(self, first: int, end: int) -> Tensor:
        """Bytes [first, end), at most a tile of them, on the CPU. Any thread may ask."""

    def move_to_block(self, storage: PagedStorage) -> None:
        for first, end in tile_ranges(0, storage.nbytes):
            storage.write_block(first, end, self.fetch(first, end))
            heap.note_traffic(end - first)
        storage.relocate(IN_BLOCK)

    def read(self, first: int, end: int, into: Tensor) -> bool:
        for start, tile in byte_tiles(into, first, end):
            tile.copy_(self.fetch(start, start + len(tile)))
            heap.note_traffic(len(tile))
        return True


class InFile(OnDemand):
    """With `spans`, which says where a range of the bytes lies, the block is read in place."""

    def __init__(
        self,
        read_file: Callable[[int, int], Tensor],
        spans: Callable[[int, int], Sequence[Span]] | None = None,
    ) -> None:
        self._read_file, self.spans = read_file, spans

    def move_to_block(self, storage: PagedStorage) -> None:
        if self.spans:
            storage.read_in_place(self.spans(0, storage.nbytes))
            storage.relocate(IN_BLOCK)
        else:
            super().move_to_block(storage)

    def fetch(self, first: int, end: int) -> Tensor:
        return self._read_file(first, end)


class Moved(OnDemand):
    def __init__(self, moved_to: StorageSnapshot) -> None:
        self._moved_to = moved_to

    def fetch(self, first: int, end: int) -> Tensor:
        with transition:
            self._moved_to.storage.read(first, end, tile := new_bytes(end - first))
        return tile


class Aliased(Location):
    """Lasts for as long as an ordinary tensor could still change the memory."""

    memory: Tensor
    _recent: ClassVar[deque[ReferenceType[PagedStorage]]] = deque(maxlen=8)
    _by_storage: ClassVar[WeakValueDictionary[int, WeakSet[PagedStorage]]] = WeakValueDictionary()

    def __init__(self, storage: PagedStorage, memory: Tensor) -> None:
        """Inside `transition`. It first frees the memory of recent aliases that can end."""
        for earlier in [reference() for reference in self._recent]:
            if earlier and isinstance(earlier.location, Aliased):
                earlier.prepare()
        self.memory = memory
        # `vector_to_parameters` gives many storages parts of one, and they leave it together.
        self._sharers = self._by_storage.setdefault(internals.storage_key(memory), WeakSet())
        self._sharers.add(storage)
        self._recent.append(ref(storage))

    def move_to_block(self, storage: PagedStorage) -> None:
        if internals.storage_users(self.memory) > len(self._sharers):
            return
        parts = {s: part for s in self._sharers if (part := s.location.memory) is not None}
        spans = sorted((part.data_ptr(), part.data_ptr() + part.nbytes) for part in parts.values())
        if any(end > first for (_, end), (first, _) in itertools.pairwise(spans)):
            return
        for sharer, part in parts.items():
            sharer.write_block(0, sharer.nbytes, part)
            sharer.relocate(IN_BLOCK)
            self._sharers.discard(sharer)


class Resident(Location):
    """The memory of a lasting lease, which stays while any context of `pin` is open."""

    memory: Tensor

    def __init__(
        self, memory: Tensor, previous: Location, pin: AbstractContextManager[object]
    ) -> None:
        self.memory, self.pin, self.placeholder = memory, pin, previous.placeholder

    def read(self, first: int, end: int, into: Tensor) -> bool:
        return bool(self.placeholder and self.placeholder.read(first, end, into))

    @contextlib.contextmanager
    def using_memory(self) -> Iterator[Tensor]:
        with self.pin:
            yield self.memory.detach()


class Placeholder(Location):
    """Forgets what is written, since another rank's values will count. One serves a whole model.

    While that model is being built its storages read as zeros, and afterwards not at all.
    """

    is_readable = True

    def __init__(self) -> None:
        self.placeholder = self

    def read(self, first: int, end: int, into: Tensor) -> bool:
        self.raise_unless_readable()
        return False

    def raise_unless_readable(self) -> None:
        if not self.is_readable:
            raise SwapError(
                "Only rank 0 has the weights of a model from zero.Init until it is passed to "
                "initialize. Do this inside that context, or after that call."
            )
