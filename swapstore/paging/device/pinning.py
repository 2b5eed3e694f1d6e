"""Registers a pool with the device a chunk at a time, since registering commits the memory."""

import itertools
import threading
from collections.abc import Iterator

from torch import Tensor

from swapstore.log import warn_once
from swapstore.paging.device.backend import Backend
from swapstore.sizes import MIB, round_up
from swapstore.store import Blocks

CHUNK = 256 * MIB


class Pinning:
    """A store has one, for all its devices."""

    def __init__(self, blocks: Blocks, backend: Backend) -> None:
        self._arena, self._backend = blocks.arena, backend
        self._is_pinned: dict[int, bool] = {}  # by offset, for each chunk that has been tried
        self._lock = threading.Lock()
        blocks.on_close.callback(self._unregister)

    @property
    def has_worked(self) -> bool:
        return all(self._is_pinned.values())

    def pieces_of(self, pooled: Tensor) -> Iterator[slice]:
        """Pins some flat bytes of the pool. CUDA refuses a copy that spans two registrations, so
        they have to be copied in these pieces."""
        first = pooled.data_ptr() - self._arena.address
        end = first + len(pooled)
        cuts = first, *range(round_up(first + 1, CHUNK), end, CHUNK), end
        for start, stop in itertools.pairwise(cuts):
            if (offset := start - start % CHUNK) not in self._is_pinned:
                self._register(offset)
            yield slice(start - first, stop - first)

    def _register(self, offset: int) -> None:
        with self._lock:
            if offset not in self._is_pinned:
                size = min(CHUNK, self._arena.size - offset)
                self._is_pinned[offset] = self._backend.register(self._arena.address + offset, size)
        if not self._is_pinned[offset]:
            warn_once(
                f"Part of the pool could not be pinned for {self._backend.device}, so copies to "
                "the device are slower. A lower host_memory may help."
            )

    def _unregister(self) -> None:
        with self._lock:
            for offset, is_pinned in self._is_pinned.items():
                if is_pinned:
                    self._backend.unregister(self._arena.address + offset)
