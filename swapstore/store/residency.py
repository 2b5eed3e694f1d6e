"""Moves segments between the pool and the drives. Nothing here waits.

A segment is first *placed* (given a region of the pool) and then *filled*. If its place is occupied
by dirty segments, it lays a *claim* to the stretch, and gets it when they have been written.
"""

from __future__ import annotations

import ctypes
from collections.abc import Container
from dataclasses import dataclass, field
from functools import partial

from swapstore.aio import READ, SUM, WRITE, Failure, Pipeline
from swapstore.errors import StorageError
from swapstore.store.blocks import Segment
from swapstore.store.drives import DiskFullError, Drives
from swapstore.store.eviction import Evictor
from swapstore.store.ranges import Range, Ranges
from swapstore.store.streams import Streams


@dataclass(eq=False, slots=True)
class Claim:
    segment: Segment
    pieces: list[Range[Segment | Claim]] = field(default_factory=list)
    writes_left: int = 0
    failure: StorageError | None = None


class Residency:
    def __init__(
        self,
        address: int,
        capacity: int,
        pipeline: Pipeline,
        drives: Drives,
        streams: Streams,
        padding: int,
    ) -> None:
        self._streams = streams
        self._padding = padding
        self.address = address
        self.pool: Ranges[Segment | Claim] = Ranges(capacity)
        self.evictor = Evictor(self.pool, bool(drives.files))
        self.under_pressure = False  # something has had to leave, so what is dirty will be written
        self.arrivals: list[Segment] = []  # claims just granted, for the scheduler to follow up
        self._pipeline = pipeline
        self._drives = drives

    def address_of(self, segment: Segment) -> int:
        assert segment.region
        return self.address + segment.region.offset

    def place_in_hole(self, segment: Segment) -> bool:
        padding = self._padding if segment.size >= 100 * self._padding else 0
        segment.region = self.pool.take(segment.size, segment, padding)
        if segment.region:
            self.evictor.residents[segment] = None
        return segment.region is not None

    def place(self, segment: Segment, horizon: int) -> bool:
        """Gets the segment a region, now or by a claim, sparing what is needed within `horizon`."""
        if segment.region or segment.arriving or self.place_in_hole(segment):
            return True
        window = self.evictor.choose(segment.size, horizon)
        if window is None:
            return False
        try:
            for piece in window:
                if isinstance(piece.owner, Segment) and piece.owner.dirty:
                    self._drives.reserve(piece.owner)
        except DiskFullError:
            window = self.evictor.choose(segment.size, horizon, disk_full=True)
            if window is None:
                raise
        claim = segment.arriving = Claim(segment)
        for piece in window:
            victim = piece.owner
            if not isinstance(victim, Segment):
                self.pool.seize(piece, claim)
                claim.pieces.append(piece)
            elif victim.dirty:
                victim.leaving = claim
                claim.writes_left += 1
                self.write_back(victim)
            else:
                self._hand_over(victim, claim)
        if not claim.writes_left:
            self._finish_claim(claim)
        return True

    def fill(self, segment: Segment, urgent: bool = False) -> None:
        """Starts to read a placed segment, unless there is no need."""
        if segment.filled or segment.job:
            return
        if not segment.live_blocks:
            # Blank blocks are zeroed when they are leased.
            segment.filled = segment.slab is not None
            return
        address, segment.prefetched = self.address_of(segment), not urgent
        if segment.source or segment.slice_of:  # which are not aligned, and so are staged
            whole, first = segment.slice_of or (segment, 0)
            span, done = (first, first + segment.nbytes), partial(self._read_ended, segment)
            segment.job = self._streams.read(
                whole, *span, address, None, done, urgent, lambda: not segment.freed
            )
            return
        operand, finished = segment.operand(address, READ), partial(self._read_finished, segment)
        segment.job = self._pipeline.submit([operand], 0, segment.nbytes, finished, urgent=urgent)

    def write_back(self, segment: Segment) -> None:
        """Starts to write a dirty segment that nobody is changing. It stays in the pool."""
        if segment.job:
            return
        self._drives.reserve(segment)
        self.under_pressure, segment.source = True, None
        flags = WRITE if segment.summed else SUM | WRITE
        operand = segment.operand(self.address_of(segment), flags)
        finished = partial(self._write_finished, segment)
        segment.job = self._pipeline.submit([operand], 0, segment.nbytes, finished)

    def clean_ahead(self, count: int) -> None:
        """Writes the next `count` bytes of victims, so that evicting them will take no wait."""
        count -= self.pool.free_bytes
        for segment in self.evictor.ranking():
            if count <= 0:
                break
            if segment.region and self.evictor.may_leave(segment):
                count -= segment.size
                if segment.dirty:
                    try:
                        self.write_back(segment)
                    except DiskFullError:
                        return  # nothing needs this room yet

    def drop(self, segment: Segment) -> None:
        if segment.region:
            self.pool.free(self._vacate(segment))

    def drop_slices(self, segment: Segment) -> None:
        """Call it as the segment's contents change."""
        slices, segment.slices = segment.slices or {}, None
        for block in slices.values():
            block.set_blank(True)
            block.segment.freed = True
            self.tidy(block.segment)

    def tidy(self, segment: Segment) -> None:
        """Lets go of what an emptied segment holds, once nothing is using it."""
        if segment.live_blocks or segment.pins or segment.job or segment.leaving:
            return
        # While everything fits, a cleared segment keeps its place, so that the layout stays tight.
        if segment.freed or self.under_pressure:
            self.drop(segment)
        segment.forget_contents()
        if segment.freed:
            self._drives.release(segment)

    def compact(self, unaddressed: Container[Segment]) -> None:
        """Closes the holes, while no job runs. Pinned segments stay, but for `unaddressed` ones."""
        for piece in reversed([piece for piece in self.pool if piece.owner]):
            segment, hole = piece.owner, piece.before
            assert isinstance(segment, Segment)
            self.pool.shrink(piece, segment.size)
            if hole and hole.owner is None and segment.pins == (segment in unaddressed):
                source = self.address_of(segment)
                self.pool.slide_down(piece)
                if segment.filled:
                    ctypes.memmove(self.address_of(segment), source, segment.size)

    def _vacate(self, segment: Segment) -> Range[Segment | Claim]:
        region = segment.region
        assert region
        segment.region = None
        segment.filled = segment.dirty = segment.prefetched = False
        del self.evictor.residents[segment]
        return region

    def _hand_over(self, victim: Segment, claim: Claim) -> None:
        region = self._vacate(victim)
        region.owner = claim
        claim.pieces.append(region)

    def _finish_claim(self, claim: Claim) -> None:
        segment = claim.segment
        segment.arriving = None
        for piece in claim.pieces:
            self.pool.free(piece)
        if claim.failure:
            segment.failure = claim.failure
        elif not segment.freed and self.place_in_hole(segment):
            self.arrivals.append(segment)

    def _read_finished(self, segment: Segment, failure: Failure | None) -> None:
        self._read_ended(segment, self._drives.explain(failure, segment) if failure else None)

    def _read_ended(self, segment: Segment, error: StorageError | None) -> None:
        segment.job, segment.unreadable = None, error is not None
        if error:
            segment.failure = error
        else:
            segment.filled = True
        self.tidy(segment)

    def _write_finished(self, segment: Segment, failure: Failure | None) -> None:
        claim, segment.leaving, segment.job = segment.leaving, None, None
        if failure:
            # Still dirty and still in the pool, so nothing is lost.
            segment.failure = self._drives.explain(failure, segment)
        else:
            segment.dirty, segment.failure = False, None
        if claim:
            if failure:
                claim.failure = segment.failure
            else:
                self._hand_over(segment, claim)
            claim.writes_left -= 1
            if not claim.writes_left:
                self._finish_claim(claim)
        self.tidy(segment)
