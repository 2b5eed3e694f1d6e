"""Leases one of a block's equal *slices*, such as one expert of a layer's many.

A slice that is read from disk gets a read-only segment of its own, which lasts until the block
changes. The forecast never fetches one, since which is used next depends on the data. Those that
have been used most of late are evicted last.
"""

from array import array
from collections.abc import Sequence

from swapstore.sizes import round_up
from swapstore.store.blocks import Access, Block, Segment
from swapstore.store.demand import Demand, Pins
from swapstore.store.lease import Lease
from swapstore.store.leasing import Lessor
from swapstore.store.monitor import Monitor
from swapstore.store.residency import Residency
from swapstore.store.scheduler import Scheduler


class Slicer:
    def __init__(
        self,
        monitor: Monitor,
        demand: Demand,
        residency: Residency,
        scheduler: Scheduler,
        lessor: Lessor,
        alignment: int,
    ) -> None:
        self._monitor = monitor
        self._demand = demand
        self._residency = residency
        self._scheduler = scheduler
        self._lessor = lessor
        self._alignment = alignment

    def lease(self, block: Block, count: int, indices: Sequence[int]) -> Lease | None:
        """See `BlockStore.lease_slice`. Call it inside the monitor."""
        segment, size = block.segment, block.nbytes // count
        indices = indices[: 1 + max(1, self._scheduler.window // size)]
        while True:
            if block.update:
                self._demand.finish(block.update)
                continue
            block.raise_if_damaged()
            if segment.slab is not None or not self._residency.evictor.has_drives:
                lease = self._lessor.lease({block: Access.READ})
            elif segment.job:
                self._monitor.wait()
                continue
            elif block.blank:
                return None
            elif segment.filled:
                # Not in the forecast, or it would be fetched whole again once it has left.
                lease = self._lease(block, self._demand.gather([segment]))
            elif own := self._lease_own_segment([self._slice(segment, size, i) for i in indices]):
                return own
            else:
                continue
            lease.offsets[0] += indices[0] * size
            return lease

    def _lease_own_segment(self, slices: list[Block]) -> Lease | None:
        """Of the first. Returns None if the block has changed during the wait."""
        wanted, residency = slices[0].segment, self._residency
        wanted.tenant.forecast.record_unforeseen(wanted)
        self._lessor.hits += wanted.filled and wanted.prefetched
        self._lessor.misses += not wanted.filled
        wanted.prefetched = False
        for other in slices[1:] if 3 * wanted.size <= residency.pool.size else ():
            self._scheduler.hint(other.segment)
        pins = self._demand.gather([wanted])
        if wanted.freed:
            self._demand.unpin(pins)
            return None
        return self._lease(slices[0], pins)

    def _lease(self, block: Block, pins: Pins) -> Lease:
        lease = Lease(self._monitor, self._demand, pins, {block: Access.READ}, self._residency)
        self._demand.advance()
        return lease

    def _slice(self, whole: Segment, size: int, index: int) -> Block:
        if whole.slices and next(iter(whole.slices.values())).nbytes != size:
            self._residency.drop_slices(whole)
        if whole.slices is None:
            whole.slices = {}
        if index not in whole.slices:
            name, padded = f"{whole.name}[{index}]", round_up(size, self._alignment)
            segment = Segment(size, padded, array("I"), None, whole.tenant, name)
            segment.slice_of = whole, index * size
            whole.slices[index] = Block(segment, size, name)
            whole.slices[index].set_blank(False)
        return whole.slices[index]
