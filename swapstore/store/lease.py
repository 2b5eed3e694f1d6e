"""A lease holds blocks contiguous in the pool for one operation."""

import ctypes
from array import array
from collections.abc import Sequence

from swapstore.errors import StorageError
from swapstore.store.blocks import Access, Block, Segment
from swapstore.store.demand import Demand, Pins
from swapstore.store.monitor import Monitor
from swapstore.store.residency import Residency


class Lease:
    """A context manager that gives each block's offset into `BlockStore.memory`.

    If the operation raises, a block leased for overwriting gets its old contents back, unless they
    were in the pool: then it keeps what was written so far, as ordinary memory would. Leaving
    raises if the store was closed meanwhile, as the memory may not have lasted.
    """

    __slots__ = ("_demand", "_monitor", "_pins", "_unread", "offsets", "sums")

    def __init__(
        self,
        monitor: Monitor,
        demand: Demand,
        pins: Pins,
        accesses: dict[Block, Access],
        residency: Residency,
    ) -> None:
        self._monitor = monitor
        self._demand = demand
        self._pins: Pins | None = pins
        self._unread: list[tuple[Block, bool, StorageError | None]] = []
        self.sums: array[int] | None = None  # of the one block, if its writer worked them out
        self.offsets: list[int] = []
        for block, access in accesses.items():
            segment = block.segment
            assert segment.region
            offset = segment.region.offset + block.offset
            self.offsets.append(offset)
            if access is Access.READ and not block.blank:
                continue
            if segment.slices:
                residency.drop_slices(segment)
            if access is not Access.OVERWRITE:
                if block.blank:
                    ctypes.memset(residency.address + offset, 0, block.nbytes)
            elif block.blank or block.damage or not segment.filled:
                self._unread.append((block, block.blank, block.damage))
            block.set_blank(False)
            block.damage = None
            segment.filled = segment.dirty = True
            segment.summed = False

    def collect_sums(self) -> None:
        """Asks the one block's overwriter to fill in `sums`. Call it inside the monitor."""
        assert self._pins
        (segment,) = self._pins.segments
        if segment.slab is None and segment.pins == 1:
            # Any other writer who comes before the lease ends takes `summed` back.
            self.sums, segment.summed = segment.sums[:], True

    @property
    def segments(self) -> Sequence[Segment]:
        return self._pins.segments if self._pins else ()

    def set_lasting(self, lasting: bool) -> None:
        """Marks the lease as lasting, which means that nobody waits for it to end."""
        if pins := self._pins:
            pins.lasting = lasting

    def __enter__(self) -> list[int]:
        return self.offsets

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if pins := self._pins:
            with self._monitor:
                self._pins = None
                if error:
                    self._abandon(pins)
                    return
                if self.sums is not None and (segment := pins.segments[0]).summed:
                    segment.sums[:] = self.sums
                self._demand.unpin(pins)

    def __del__(self) -> None:
        if self._pins:
            self._monitor.chores.append((self._abandon, self._pins))

    def _abandon(self, pins: Pins) -> None:
        self._pins = None
        if self.sums is not None:
            pins.segments[0].summed = False
        for block, was_blank, damage in self._unread:
            # It may have been cleared or freed since, and must then stay blank.
            block.set_blank(was_blank or block.blank)
            block.damage = None if block.blank else damage
            if block.segment.slab is None:
                block.segment.filled = block.segment.dirty = False
        self._demand.unpin(pins)
