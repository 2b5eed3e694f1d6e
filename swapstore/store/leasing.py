"""Serves each access to a block, with a lease or by streaming, and tells the forecast of it."""

import ctypes
from collections.abc import Callable

from swapstore.aio import Geometry
from swapstore.aio.copying import PIECE
from swapstore.errors import BudgetError, StorageError
from swapstore.store.blocks import Access, Block, Segment
from swapstore.store.demand import Demand
from swapstore.store.drives import DiskFullError, Drives
from swapstore.store.forecast import Need
from swapstore.store.lease import Lease
from swapstore.store.monitor import Monitor
from swapstore.store.residency import Residency
from swapstore.store.scheduler import Scheduler
from swapstore.store.streams import Done, Streams
from swapstore.store.updates import Update, UpdateRunner


class Lessor:
    def __init__(
        self,
        monitor: Monitor,
        streams: Streams,
        demand: Demand,
        residency: Residency,
        runner: UpdateRunner,
        scheduler: Scheduler,
        drives: Drives,
        geometry: Geometry,
    ) -> None:
        self.hits = self.misses = 0  # of prefetching
        self._monitor = monitor
        self._demand = demand
        self._residency = residency
        self._runner = runner
        self._scheduler = scheduler
        self._streams = streams
        self._drives = drives
        self._has_drives = bool(drives.files)
        self._summable = geometry.page_size <= PIECE

    def lease(
        self, accesses: dict[Block, Access], lasting: bool = False, is_in_loop: bool = True
    ) -> Lease:
        """Waits until the blocks are in the pool, and pins them. Call it inside the monitor."""
        ready = not self._demand.starving
        for block, access in accesses.items():
            segment = block.segment
            overwrites = access is Access.OVERWRITE and segment.slab is None
            if is_in_loop:
                self._record(block, Need.ROOM if overwrites else Need.CONTENTS)
            if segment.job:
                reading = access is Access.READ and not block.blank
                ready = ready and reading and segment.filled and not segment.leaving
            if block.update or not (segment.filled or (segment.region and _needs_no_read(block))):
                ready = False
                self.misses += block.update is not None or not (block.blank or overwrites)
            elif segment.prefetched:
                self.hits += 1
            segment.prefetched = False
        segments = list(dict.fromkeys(block.segment for block in accesses))
        if not ready:
            for block in accesses:
                if block.update:
                    self._demand.finish(block.update, keep_first=block is block.update.blocks[0])
        for block, access in accesses.items():
            if block.damage and access is not Access.OVERWRITE:
                block.raise_if_damaged()
        if ready:
            pins = self._demand.pin(segments)
        else:
            unread = [
                block.segment
                for block, access in accesses.items()
                if access is Access.OVERWRITE and block.segment.slab is None
            ]
            pins = self._demand.gather(segments, unread)
        pins.lasting = lasting
        lease = Lease(self._monitor, self._demand, pins, accesses, self._residency)
        self._demand.advance()
        return lease

    def lease_or_stream(
        self,
        block: Block,
        first: int,
        end: int,
        address: int,
        owner: object,
        writing: bool,
        cache: bool,
    ) -> Lease | None:
        """Returns a lease for the caller to copy through, or does the copy past the pool."""
        assert 0 <= first <= end <= block.nbytes
        if first == end:
            return None
        whole = end - first == block.nbytes
        access = Access.READ if not writing else Access.OVERWRITE if whole else Access.WRITE
        segment = block.segment
        # A checkpoint is no part of the loop. If it passed for one, what follows would be fetched.
        is_in_loop = cache or writing
        with self._monitor:
            cache = cache and segment.size <= self._residency.pool.size // 2
            cache = cache or segment.slab is not None or not self._has_drives
            if cache and (writing or not block.blank or block.update):
                try:
                    return self._lease_for_copy(block, access, is_in_loop)
                except (BudgetError, DiskFullError):
                    # Streaming needs no room in the pool, but cannot write part of a slab.
                    if not self._has_drives or (writing and segment.slab is not None):
                        raise
            if is_in_loop:
                self._record(block, Need.NOTHING)
            if block.update:
                self._demand.finish(block.update)
            if access is Access.WRITE and segment.source:
                self.move_to_swap(block)
            while segment.job:
                self._monitor.wait()
            if access is not Access.OVERWRITE:
                block.raise_if_damaged()
            if block.blank and not writing:
                ctypes.memset(address, 0, end - first if address else 0)
            elif segment.region or (
                writing and not self._residency.under_pressure and self._runner.promote(segment)
            ):
                return self._lease_for_copy(block, access, is_in_loop)
            elif address:
                self._stream(block, first, end, address, owner, writing)
            return None

    def _lease_for_copy(self, block: Block, access: Access, is_in_loop: bool) -> Lease:
        lease = self.lease({block: access}, is_in_loop=is_in_loop)
        if access is Access.OVERWRITE and self._residency.under_pressure and self._summable:
            lease.collect_sums()
        return lease

    def _stream(
        self, block: Block, first: int, end: int, address: int, owner: object, writing: bool
    ) -> None:
        """Copies between the caller's memory and the disk, without bringing the block in.

        The segment must be at rest and not filled, and a damaged block overwritten.
        """
        segment = block.segment
        span = first + block.offset, end + block.offset
        if writing:
            self._drives.reserve(segment)
            self._residency.under_pressure = True
            self._residency.drop_slices(segment)
            if block.blank or segment.source:
                segment.forget_contents()
            block.set_blank(False)
            block.damage = None

        def start(done: Done) -> None:
            def ended(error: StorageError | None) -> None:
                segment.job = None
                if writing and error and not block.blank:
                    block.lose(error)
                done(error)

            copy = self._streams.write if writing else self._streams.read
            segment.job = copy(segment, *span, address, owner, ended)

        self._await(segment, start)

    def move_to_swap(self, block: Block) -> None:
        """Ends a block's need of its source. If that fails, it is as it was."""
        segment = block.segment
        while segment.job:
            self._monitor.wait()
        if segment.source and not block.blank:
            self._residency.drop_slices(segment)
            if not segment.filled:
                self._await(segment, lambda done: self._streams.move_to_swap(segment, done))
            elif not segment.dirty:
                segment.dirty, segment.summed = True, False

    def _await(self, segment: Segment, start: Callable[[Done], None]) -> None:
        outcome: list[StorageError | None] = []

        def done(error: StorageError | None) -> None:
            outcome.append(error)
            self._residency.tidy(segment)

        start(done)
        while not outcome:
            self._monitor.wait()
        if outcome[0]:
            segment.failure = outcome[0]
            segment.raise_failure()

    def record_update(self, update: Update) -> None:
        """For one that runs now. Its weight and gradient are wanted in the pool until then."""
        lead = update.blocks[0]
        operands, update.impatient, lead.companions = [lead, *(lead.companions or ())], True, None
        for index, block in enumerate(operands):
            self._record(block, Need.CONTENTS if index < 2 or _slab_bytes(block) else Need.NOTHING)

    def _record(self, block: Block, need: Need) -> None:
        tenant = block.segment.tenant
        for other in self._scheduler.tenants:
            other.idle = 0 if other is tenant else other.idle + 1
        # An update's operands enter the forecast where its result is first used. That place is
        # the same in every step, whereas the time at which the update runs is not.
        for companion in block.companions or ():
            in_slab = companion.segment.slab is not None
            wanted = Need.CONTENTS if in_slab else Need.NOTHING
            tenant.forecast.record(
                companion.segment, wanted, companion.nbytes, _slab_bytes(companion)
            )
        block.companions = None
        tenant.forecast.record(block.segment, need, block.nbytes, _slab_bytes(block))


def _slab_bytes(block: Block) -> int:
    return 0 if block.segment.slab is None else block.segment.size


def _needs_no_read(block: Block) -> bool:
    return block.blank and block.segment.slab is None
