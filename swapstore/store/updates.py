"""Deferred updates: a native kernel run over several blocks, a chunk at a time.

Operands that are in the pool are updated in place. The others stream through the staging buffers
and never need a region of their own, so an update can be far larger than the pool.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from swapstore.aio import READ, SUM, WRITE, Failure, Job, Kernel, Operand, Pipeline
from swapstore.errors import StorageError
from swapstore.kernels.arrays import Array
from swapstore.kernels.rules import UpdateRule
from swapstore.store.blocks import AfterUpdate, Block, Segment
from swapstore.store.drives import DiskFullError, Drives
from swapstore.store.residency import Residency


@dataclass(eq=False, slots=True)
class Update:
    """A rule's pass over `count` elements, with a block for each of its arrays."""

    blocks: list[Any]  # the store's own kind; the first is the one that will be wanted next
    count: int
    rule: UpdateRule

    parts: list[Update] = field(default_factory=list)  # if it stands for several small ones
    job: Job | None = None
    done: bool = False
    impatient: bool = False  # run it without waiting for its first block's turn in the pool
    kernel: Kernel = field(init=False)

    def __post_init__(self) -> None:
        rule = self.rule
        sizes = [max(1, array.length(self.count) * array.width) for array in rule.arrays]
        if not self.parts and [block.nbytes for block in self.blocks] != sizes:
            raise ValueError(f"operands that do not fit {rule.name}")
        self.kernel = Kernel(rule.function, rule.arguments, rule)

    def operands(self) -> Iterator[tuple[Block, Array]]:
        for part in self.parts or [self]:
            yield from zip(part.blocks, part.rule.arrays, strict=True)


def merge_small(updates: Iterable[Update]) -> Iterator[Update]:
    """Joins neighbours that lie in the same slabs: a job each would cost more than their work."""

    def slabs(update: Update) -> object:
        segments = [block.segment for block in update.blocks]
        return segments if all(segment.slab is not None for segment in segments) else update

    for _, group in itertools.groupby(updates, slabs):
        parts = list(group)
        blocks = [block for part in parts for block in part.blocks]
        if len(parts) == 1 or len(set(blocks)) < len(blocks):
            yield from parts
        else:
            yield Update(blocks, len(parts), parts[0].rule, parts)


class UpdateRunner:
    """Starts the queued updates as pipeline jobs, and records their results in the blocks."""

    def __init__(
        self,
        residency: Residency,
        pipeline: Pipeline,
        drives: Drives,
        spare_room: int,
        free_or_clear: Callable[[Block], None],
    ) -> None:
        self.unfinished: dict[Update, None] = {}
        self.running_bytes = 0
        self._residency = residency
        self._pipeline = pipeline
        self._drives = drives
        self._spare_room = spare_room
        self._free_or_clear = free_or_clear

    def reserve(self, updates: Iterable[Update]) -> None:
        """Takes disk space for the results that the pool has no room for, or else raises with
        none taken. An update that waits for space would keep its weight from being read."""
        residency, drives = self._residency, self._drives
        room, overflow = residency.pool.free_bytes, []
        for segment in dict.fromkeys(s for update in updates for s in self.unplaced(update)):
            if segment.size <= room:
                room -= segment.size
            else:
                overflow.append(segment)
        try:
            for segment in overflow:
                drives.reserve(segment)
        except DiskFullError:
            # The rest may yet displace what the drives have room for, but for some room to work in.
            room += sum(s.size for s in residency.evictor.residents if s.places is not None)
            left = sum(segment.size for segment in overflow if segment.places is None)
            if left > room - residency.pool.size // 4:
                for segment in overflow:
                    drives.release(segment)
                needed = sum(segment.size for segment in overflow)
                raise drives.shortage("the state that this step adds", needed) from None

    def unplaced(self, update: Update) -> list[Segment]:
        """The results that have a place neither in the pool nor on the drives."""
        return [
            block.segment
            for block, array in update.operands()
            if array.written and block.segment.places is None and not block.segment.region
        ]

    def add(self, update: Update) -> None:
        for block in update.blocks:
            block.update = update
            block.segment.awaits_update = block.segment.slab is None
            if block.segment.slices:
                self._residency.drop_slices(block.segment)
        lead, *companions = update.blocks
        if update.parts:
            slabs = zip(*(part.blocks[1:] for part in update.parts), strict=True)
            companions = list(itertools.chain.from_iterable(slabs))
        lead.companions = companions
        self.unfinished[update] = None
        lead.segment.tenant.updates.append(update)

    def must_be_resident(self, update: Update) -> list[Segment]:
        segments = dict.fromkeys(block.segment for block in _sample(update))
        return [s for s in segments if s.slab is not None or not self._drives.files]

    def can_start(self, update: Update) -> bool:
        for block in _sample(update):
            segment = block.segment
            if segment.job or segment.arriving or (segment.slab is not None and not segment.filled):
                return False
            if not (segment.region or self._drives.files):
                return False
        return True

    def promote(self, segment: Segment) -> bool:
        """Places a segment if that takes nothing from prefetching."""
        residency = self._residency
        spare = residency.pool.free_bytes - segment.size
        if residency.under_pressure and spare < self._spare_room:
            return False
        return residency.place_in_hole(segment)

    def start(self, update: Update, urgent: bool = False) -> None:
        """Raises, with nothing changed, if the drives have no room for the results."""
        for block, array in update.operands():
            if array.written and not (block.segment.region or self.promote(block.segment)):
                self._drives.reserve(block.segment)
                self._residency.under_pressure = True
        operands = [self._begin(block, array) for block, array in update.operands()]
        lead = update.blocks[0].segment
        lead.prefetched |= bool(lead.region and not lead.filled and not urgent)
        self.running_bytes += _bytes_of(update)
        finished = partial(self._finished, update, operands)
        if update.parts:
            addresses = (operand[0] for operand in operands)
            calls = [
                (part.kernel, part.count, [next(addresses) for _ in part.blocks])
                for part in update.parts
            ]
            update.job = self._pipeline.submit_calls(calls, finished, urgent)
            return
        update.job = self._pipeline.submit(
            operands, 0, update.count, finished, update.kernel, urgent
        )
        for block in update.blocks:
            if block.segment.slab is None:
                block.segment.job = update.job

    def abandon(self, update: Update, cause: StorageError) -> None:
        """Drops an update that can never start, which would keep its blocks from reuse."""
        update.done = True
        del self.unfinished[update]
        for block, array in update.operands():
            block.update, block.segment.awaits_update = None, False
            if array.written:
                block.set_blank(False)
                block.lose(cause)
            if block.after_update is not AfterUpdate.KEEP:
                self._free_or_clear(block)

    def start_releasing(self) -> bool:
        """Starts the updates whose end will free a block, and says whether there were any."""
        started = False
        for update in self.unfinished:
            releases = any(block.after_update is not AfterUpdate.KEEP for block in update.blocks)
            if releases and not update.job and self.can_start(update):
                self.start(update, urgent=True)
                started = True
        return started

    def _begin(self, block: Block, array: Array) -> Operand:
        segment, residency, written = block.segment, self._residency, array.written
        segment.pins += 1
        address = residency.address_of(segment) + block.offset if segment.region else 0
        was_blank = block.blank
        if written:
            block.set_blank(False)
        if segment.slab is not None:
            if was_blank:
                ctypes.memset(address, 0, block.nbytes)
            segment.dirty |= written or was_blank
            return address, 0, 0, array.width, array.block, 0
        if was_blank:
            segment.forget_contents()
        flags = 0 if segment.filled else READ
        if written and not address:
            flags |= SUM | WRITE
        elif written and residency.under_pressure and segment.pins == 1:
            # Under a lease the bytes could change again, behind the checksums' back.
            flags |= SUM
        return segment.operand(address, flags, array.width, array.block)

    def _finished(self, update: Update, operands: list[Operand], failure: Failure | None) -> None:
        update.done = True
        update.job = None
        del self.unfinished[update]
        self.running_bytes -= _bytes_of(update)
        error = failure and self._drives.explain(failure, update.blocks[failure.operand].segment)
        for (block, array), (address, *_, flags) in zip(update.operands(), operands, strict=True):
            segment, written = block.segment, array.written
            segment.pins -= 1
            block.update = None
            if segment.slab is None:
                segment.job = None
                segment.awaits_update = False
                if address and not error:
                    segment.filled = True
                if address and written and segment.filled:
                    segment.dirty = True
                    segment.summed = bool(flags & SUM)
            if error and written:
                block.lose(error)
            if block.after_update is not AfterUpdate.KEEP:
                self._free_or_clear(block)
            elif not segment.live_blocks:
                self._residency.tidy(segment)


def _sample(update: Update) -> list[Block]:
    """A block from each segment that the update uses."""
    return (update.parts[0] if update.parts else update).blocks


def _bytes_of(update: Update) -> int:
    return sum(block.nbytes for block in update.blocks)
