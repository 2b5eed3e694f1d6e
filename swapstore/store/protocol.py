"""All that `paging` and `optim` ask of a store. `BlockStore` documents the methods.

The service's client is the other implementation. Each hands out blocks of its own kind.
"""

import contextlib
import os
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Protocol
from weakref import WeakSet

from swapstore.aio import Geometry, Kernel
from swapstore.errors import StorageError
from swapstore.store.arena import Arena
from swapstore.store.blocks import Access
from swapstore.store.sources import Span
from swapstore.store.stats import Stats
from swapstore.store.updates import Update

FORKED = (
    "it belongs to the process that this one was forked from. "
    "Pass ordinary copies of tensors (`.clone()`) to child processes"
)


class Block(Protocol):
    nbytes: int
    name: str
    footprint: int  # the most of the pool that a lease of it takes
    blank: bool

    def rename(self, name: str) -> None: ...


class Blocks(Protocol):
    arena: Arena
    geometry: Geometry
    budget: int
    capacity: int
    memory: memoryview
    address: int
    folders: list[str]
    io_method: str
    on_close: contextlib.ExitStack

    @property
    def is_closed(self) -> bool: ...
    def raise_if_closed(self) -> None: ...
    def allocate(self, nbytes: int, name: str, group: str = "") -> Block: ...
    def allocate_in_place(self, nbytes: int, name: str, spans: Sequence[Span]) -> Block: ...
    def free(self, block: Any) -> None: ...
    def clear(self, block: Any) -> None: ...
    def mark_failed(self, block: Any, cause: StorageError) -> None: ...
    def fits(self, blocks: Iterable[Any]) -> bool: ...
    def lease(
        self, accesses: dict[Any, Access], lasting: bool = False
    ) -> contextlib.AbstractContextManager[list[int]]: ...
    def lease_slice(
        self, block: Any, count: int, indices: Sequence[int]
    ) -> contextlib.AbstractContextManager[list[int]] | None: ...
    def prefetch(self, blocks: Iterable[Any]) -> None: ...
    def read(
        self, block: Any, first: int, end: int, address: int, owner: object, cache: bool = True
    ) -> None: ...
    def write(
        self,
        block: Any,
        first: int,
        end: int,
        address: int,
        owner: object,
        cache: bool = True,
        inspect: Kernel | None = None,
    ) -> None: ...
    def update(self, updates: Sequence[Update], key: Hashable, now: bool = False) -> None: ...
    def finish_updates(self) -> None: ...
    def flush(self) -> None: ...
    def note_skipped_step(self) -> None: ...
    def note_stall(self, seconds: float) -> None: ...

    def stats(self) -> Stats: ...
    def disown(self) -> None: ...
    def close(self) -> None: ...


open_stores: WeakSet[Blocks] = WeakSet()


def _disown_after_fork() -> None:
    for store in list(open_stores):
        open_stores.discard(store)
        store.disown()


os.register_at_fork(after_in_child=_disown_after_fork)
