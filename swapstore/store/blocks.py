"""What the store keeps track of.

A *block* is one tensor's bytes. A *segment* is what moves between pool and disk as a whole:
either one large block, or a *slab* of small ones, which then share their requests.
"""

from __future__ import annotations

import enum
from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from swapstore.aio import Job, Operand
from swapstore.errors import CorruptionError, StorageError, first_few
from swapstore.store.forecast import Tracked
from swapstore.store.ranges import Range, Ranges

if TYPE_CHECKING:
    from swapstore.store.residency import Claim
    from swapstore.store.sources import Source
    from swapstore.store.tenants import Tenant
    from swapstore.store.updates import Update


class Access(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()
    OVERWRITE = enum.auto()  # every byte is written, so none need be read first


class AfterUpdate(enum.Enum):
    """What happens to a block once its pending update is over."""

    KEEP = enum.auto()
    CLEAR = enum.auto()
    FREE = enum.auto()


@dataclass(eq=False, slots=True)
class Segment(Tracked):
    nbytes: int
    size: int  # `nbytes`, padded for direct I/O
    sums: array[int]  # a checksum per page; 0 for a page of zeros that was never written
    slab: Ranges[Block] | None
    tenant: Tenant
    name: str = ""
    live_blocks: int = 0  # those that are not blank
    awaits_update: bool = False  # its one large block does

    # In the pool
    region: Range[Segment | Claim] | None = None
    dirty: bool = False  # the region is `filled`, and the disk is out of date
    summed: bool = False  # `sums` already describes the dirty contents
    pins: int = 0  # leases and updates that use the region
    wants_contents: bool = True  # its next use is not expected to overwrite it
    prefetched: bool = False  # brought in ahead of use, and not used yet
    job: Job | None = None  # a transfer, or an update that may transfer
    arriving: Claim | None = None
    leaving: Claim | None = None
    failure: StorageError | None = None  # why its last transfer, or its claim, failed

    # On disk: one extent per request
    extents: list[Range[Segment]] = field(default_factory=list)
    places: array[int] | None = None
    unreadable: bool = False  # the last read failed
    source: Source | None = None  # where it is read from instead, until it is first written out

    slices: dict[int, Block] | None = None  # read-only copies of its parts, by index
    slice_of: tuple[Segment, int] | None = None  # what it is such a copy of, and from which byte

    def operand(self, address: int, flags: int, width: int = 1, block: int = 1) -> Operand:
        places = self.places.buffer_info()[0] if self.places else 0
        return address, places, self.sums.buffer_info()[0], width, block, flags

    def forget_contents(self) -> None:
        self.sums = array("I", bytes(4 * len(self.sums)))
        self.filled = self.dirty = self.summed = self.unreadable = False
        self.source = None

    def raise_failure(self) -> None:
        """Reports the last failure once, so that the next call tries again."""
        failure, self.failure = self.failure, None
        if failure:
            # A copy: others keep this error too, and its traceback would keep tensors alive.
            raise type(failure)(*failure.args)

    def describe(self, at: int = 0) -> str:
        """Names the tensors here, starting with the one at byte `at`."""
        if self.slab is None:
            return self.name
        blocks = [piece.owner for piece in self.slab if piece.owner][::-1]
        names = [b.name for b in sorted(blocks, key=lambda b: b.offset + b.nbytes <= at)]
        return first_few(names)


@dataclass(eq=False, slots=True)
class Block:
    segment: Segment
    nbytes: int
    name: str
    offset: int = 0
    slot: Range[Block] | None = None  # its place in a slab
    blank: bool = True  # all zeros, whatever the segment holds
    update: Update | None = None
    after_update: AfterUpdate = AfterUpdate.KEEP
    companions: list[Block] | None = None  # what its last update used, not yet in the forecast
    damage: StorageError | None = None  # why its contents are lost

    footprint: int = field(init=False)

    def __post_init__(self) -> None:
        self.footprint = self.segment.size

    def rename(self, name: str) -> None:
        self.name = self.segment.name = name

    def set_blank(self, blank: bool) -> None:
        self.segment.live_blocks += self.blank - blank
        self.blank = blank

    def lose(self, cause: StorageError) -> None:
        """Gives up the contents, while no job is using them."""
        self.damage = cause
        if self.segment.slab is None:
            # The checksums may describe bytes that never reached a drive, and invite a prefetch.
            self.segment.forget_contents()

    def raise_if_damaged(self) -> None:
        if self.damage:
            kind = CorruptionError if isinstance(self.damage, CorruptionError) else StorageError
            raise kind(f"The contents of {self.name} are lost. {self.damage}")
