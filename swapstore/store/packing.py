"""Gives each new block a segment. Small blocks of one group share slabs, in order of birth."""

from __future__ import annotations

from array import array
from typing import TYPE_CHECKING

from swapstore.aio import Geometry
from swapstore.sizes import KIB, TENSOR_ALIGNMENT, round_up
from swapstore.store.blocks import Block, Segment
from swapstore.store.forecast import TRANSIENT_GROUP
from swapstore.store.ranges import Ranges

if TYPE_CHECKING:
    from swapstore.store.tenants import Tenant

_FIRST_SLAB = 64 * KIB


class Packer:
    def __init__(self, geometry: Geometry, capacity: int, tenant: Tenant) -> None:
        self._geometry = geometry
        self._tenant = tenant
        self.small_limit = small_limit(geometry, capacity)
        self._open: dict[str, Segment] = {}
        self._sparse: dict[str, dict[Segment, None]] = {}
        self._group_of: dict[Segment, str] = {}

    def create(self, nbytes: int, name: str, group: str, alone: bool = False) -> Block:
        if alone or nbytes > self.small_limit:
            return Block(self._segment(nbytes, None, name, group), nbytes, name)
        size = round_up(nbytes, TENSOR_ALIGNMENT)
        segment = self._open.get(group)
        if segment is None or not _has_room(segment, size):
            segment = self._open[group] = self._next_slab(group, size, segment)
        block = Block(segment, nbytes, name)
        assert segment.slab is not None
        block.slot = segment.slab.take(size, block)
        assert block.slot
        block.offset = block.slot.offset
        return block

    def remove(self, block: Block) -> None:
        """Marks the block's segment as freed if nothing else lives there."""
        segment, slab = block.segment, block.segment.slab
        if slab is None:
            segment.freed = True
            return
        assert block.slot
        slab.free(block.slot)
        block.slot = None
        group = self._group_of[segment]
        sparse = self._sparse.setdefault(group, {})
        if slab.free_bytes == slab.size:
            segment.freed = True
            del self._group_of[segment]
            sparse.pop(segment, None)
            if self._open.get(group) is segment:
                del self._open[group]
        elif 2 * slab.free_bytes >= slab.size:
            sparse[segment] = None

    def _next_slab(self, group: str, size: int, full: Segment | None) -> Segment:
        sparse = self._sparse.get(group)
        while sparse:
            segment, _ = sparse.popitem()
            if _has_room(segment, size):
                return segment
        # Slabs double, so that a few small tensors do not tie up a full-sized one.
        wanted = max(2 * full.size if full else _FIRST_SLAB, 1 << (4 * size - 1).bit_length())
        slab_size = min(wanted, self._geometry.request_size)
        segment = self._segment(slab_size, Ranges(slab_size), "", group)
        self._group_of[segment] = group
        return segment

    def _segment(self, nbytes: int, slab: Ranges[Block] | None, name: str, group: str) -> Segment:
        pages = -(-nbytes // self._geometry.page_size)
        size = round_up(nbytes, self._geometry.alignment)
        sums, is_transient = array("I", bytes(4 * pages)), group == TRANSIENT_GROUP
        return Segment(nbytes, size, sums, slab, self._tenant, name, is_transient=is_transient)


def small_limit(geometry: Geometry, capacity: int) -> int:
    # An update may need a slab for each of its arrays at once, which a tiny pool cannot promise.
    return geometry.request_size // 4 if capacity >= 32 * geometry.request_size else 0


def _has_room(segment: Segment, size: int) -> bool:
    assert segment.slab is not None
    if segment.unreadable:
        return False  # a newcomer could not be written without reading its neighbours
    return any(hole.size >= size for hole in segment.slab.largest_holes(1))
