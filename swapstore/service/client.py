"""`connect`, and the block interface on top of the daemon's pool."""

import contextlib
import ctypes
import dataclasses
import itertools
import os
from array import array
from collections.abc import Hashable, Iterable, Sequence

from swapstore.aio import Kernel, copy_and_checksum
from swapstore.errors import StorageError
from swapstore.kernels.rules import UpdateRule
from swapstore.service import messages as m
from swapstore.service import sockets
from swapstore.service.connection import Connection, Lane
from swapstore.sizes import round_up
from swapstore.store import Access, Stats, Store, Update, signals
from swapstore.store.protocol import FORKED, open_stores
from swapstore.store.sources import Span

_PREFETCHED_AT_ONCE = 256


def connect(socket_path: str | os.PathLike[str]) -> Store:
    """A store that `swapstore serve` keeps. Its keys are its own, and end with it."""
    return Store._over(RemoteBlocks(Connection(sockets.resolve(socket_path))))


@dataclasses.dataclass(eq=False, slots=True)
class RemoteBlock:
    number: int
    nbytes: int
    name: str
    footprint: int
    connection: Connection
    blank: bool = True

    def rename(self, name: str) -> None:
        if name != self.name:
            self.name = name
            self.connection.notes.append(m.Rename(self.number, m.as_text(name)))


class RemoteLease:
    __slots__ = ("_connection", "_lane", "_number", "offsets", "sums")

    def __init__(self, connection: Connection, number: int) -> None:
        self._connection, self._number = connection, number
        self._lane: Lane | None = None
        self.offsets: list[int] | None = None  # while it is held
        self.sums: array[int] | None = None

    def request(self, request: m.Lease | m.LeaseSlice | m.Copy) -> m.Done:
        connection = self._connection
        self._lane = connection.take_lane()
        connection.leases.add(self._number)
        try:
            done = connection.ask(self._lane, request, undo=m.Release(self._number, failed=True))
            self.offsets = done.offsets
        finally:
            if self.offsets is None:
                connection.forget_lease(self._number)
            if self.offsets is None or getattr(request, "lasting", False):
                self._give_back_lane()
        return done

    def __enter__(self) -> list[int]:
        assert self.offsets is not None
        return self.offsets

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            self._note_release(failed=error is not None)
            self._connection.send_notes(self._lane)
        finally:
            self._give_back_lane()

    def __del__(self) -> None:
        self._note_release(failed=True)
        self._give_back_lane()

    def _note_release(self, failed: bool) -> None:
        if self.offsets is not None:
            self.offsets, sums = None, b"" if self.sums is None else self.sums.tobytes()
            self._connection.notes.append(m.Release(self._number, failed, sums))
            self._connection.forget_lease(self._number)

    def _give_back_lane(self) -> None:
        lane, self._lane = self._lane, None
        if lane:
            self._connection.give_back(lane)


class RemoteBlocks:
    def __init__(self, connection: Connection) -> None:
        welcome = connection.welcome
        self.geometry = welcome.geometry
        self.budget = welcome.budget
        self.capacity = welcome.capacity
        self.arena = connection.arena
        self.memory = self.arena.memory[self.geometry.staging_bytes :]
        self.address = self.arena.address + self.geometry.staging_bytes
        self.folders = list(map(os.fsdecode, welcome.folders))
        self.io_method = f"{welcome.io_method}, by the service"
        self.on_close = contextlib.ExitStack()
        self._connection = connection
        self._notes = connection.notes
        self._numbers = itertools.count()
        open_stores.add(self)

    @property
    def is_closed(self) -> bool:
        return bool(self._connection.closed_because)

    def raise_if_closed(self) -> None:
        self._connection.raise_if_closed()

    def allocate(self, nbytes: int, name: str, group: str = "") -> RemoteBlock:
        self.raise_if_closed()
        nbytes, geometry = max(1, nbytes), self.geometry
        is_small = nbytes <= self._connection.welcome.small_limit
        footprint = geometry.request_size if is_small else round_up(nbytes, geometry.alignment)
        block = RemoteBlock(next(self._numbers), nbytes, name, footprint, self._connection)
        self._notes.append(m.Allocate(block.number, nbytes, m.as_text(name), m.as_text(group)))
        return block

    def allocate_in_place(self, nbytes: int, name: str, spans: Sequence[Span]) -> RemoteBlock:
        files = list(dict.fromkeys(span.file for span in spans))
        request = m.AllocateInPlace(
            next(self._numbers),
            nbytes,
            m.as_text(name),
            [(m.as_text(file.path), *file.stamp) for file in files],
            [(files.index(file), offset, length) for file, offset, length in spans],
        )
        with self._connection.lane() as lane:
            self._connection.ask(lane, request, fds=[file.fd for file in files])
        footprint = round_up(nbytes, self.geometry.alignment)
        return RemoteBlock(request.block, nbytes, name, footprint, self._connection, blank=False)

    def free(self, block: RemoteBlock) -> None:
        if not self._connection.closed_because:  # as it is by the time that Python is ending
            self._notes.append(m.Free(block.number))

    def clear(self, block: RemoteBlock) -> None:
        block.blank = True
        if not self._connection.closed_because:
            self._notes.append(m.Clear(block.number))

    def mark_failed(self, block: RemoteBlock, cause: StorageError) -> None:
        block.blank = False
        self._ask(m.MarkFailed(block.number, m.as_text(str(cause))))

    def fits(self, blocks: Iterable[RemoteBlock]) -> bool:
        return sum(block.footprint for block in set(blocks)) <= self.capacity

    def lease(self, accesses: dict[RemoteBlock, Access], lasting: bool = False) -> RemoteLease:
        lease = RemoteLease(self._connection, number := next(self._numbers))
        lease.request(m.Lease(number, [(b.number, a) for b, a in accesses.items()], lasting))
        for block in accesses:
            block.blank = False
        return lease

    def lease_slice(
        self, block: RemoteBlock, count: int, indices: Sequence[int]
    ) -> RemoteLease | None:
        if count > m.MAX_SLICES:
            return None
        lease = RemoteLease(self._connection, number := next(self._numbers))
        done = lease.request(m.LeaseSlice(number, block.number, count, list(indices)))
        return None if done.offsets is None else lease

    def prefetch(self, blocks: Iterable[RemoteBlock]) -> None:
        numbers = [block.number for block in blocks]
        for first in range(0, len(numbers), _PREFETCHED_AT_ONCE):
            self._notes.append(m.Prefetch(numbers[first : first + _PREFETCHED_AT_ONCE]))
        self._connection.send_notes()

    def read(
        self,
        block: RemoteBlock,
        first: int,
        end: int,
        address: int,
        owner: object,
        cache: bool = True,
    ) -> None:
        with signals.atomic:
            if lease := self._lease_for_copying(block, first, end, False, cache):
                with lease as (offset,):
                    ctypes.memmove(address, self.address + offset + first, end - first)
            else:
                self._stream(block, first, end, address, writing=False)

    def write(
        self,
        block: RemoteBlock,
        first: int,
        end: int,
        address: int,
        owner: object,
        cache: bool = True,
        inspect: Kernel | None = None,
    ) -> None:
        with signals.atomic:
            if lease := self._lease_for_copying(block, first, end, True, cache):
                block.blank = False
                with lease as (offset,):
                    sums = 0 if lease.sums is None else lease.sums.buffer_info()[0]
                    target = self.address + offset + first
                    copy_and_checksum(
                        address, end - first, target, sums, self.geometry.page_size, inspect
                    )
                return
            block.blank = False
            # Lost contents can be overwritten only as a whole, and are still lost if that fails.
            whole = end - first == block.nbytes
            was_lost = whole and self._ask(m.ClearIfLost(block.number)).was_lost
            try:
                self._stream(block, first, end, address, writing=True)
            except BaseException:
                if was_lost:
                    self.mark_failed(block, StorageError("Overwriting it was cut short."))
                raise
            if inspect:
                copy_and_checksum(address, end - first, inspect=inspect)

    def update(self, updates: Sequence[Update], key: Hashable, now: bool = False) -> None:
        places: dict[UpdateRule, int] = {}
        operands = []
        for update in updates:
            place = places.setdefault(update.rule, len(places))
            operands.append(m.Operands([b.number for b in update.blocks], update.count, place))
            for block in update.blocks:
                block.blank = False
        rules = [(rule.name, dataclasses.asdict(rule)) for rule in places]
        self._ask(m.Update(None if key is None else hash(key) % (1 << 62), rules, operands, now))

    def finish_updates(self) -> None:
        self._ask(m.Finish(flush=False))

    def flush(self) -> None:
        self._ask(m.Finish(flush=True))

    def note_skipped_step(self) -> None:
        self._notes.append(m.SkippedStep())

    def note_stall(self, seconds: float) -> None:
        self._connection.stall_seconds += seconds

    def stats(self) -> Stats:
        """The daemon's, but for the time that this client has waited."""
        waited, stats = self._connection.stall_seconds, self._ask(m.Count()).stats
        assert stats
        return dataclasses.replace(stats, stall_seconds=waited)

    def disown(self) -> None:
        self.arena.abandon()
        self._connection.abandon(FORKED)

    def close(self) -> None:
        if self in open_stores:
            open_stores.discard(self)
            self._connection.closed_because = "it is closed"
            self.on_close.close()
            self._connection.close()
            self.arena.release()

    def _ask(self, request: m.Request) -> m.Done:
        with self._connection.lane() as lane:
            return self._connection.ask(lane, request)

    def _lease_for_copying(
        self, block: RemoteBlock, first: int, end: int, writing: bool, cache: bool
    ) -> RemoteLease | None:
        if first == end or block.footprint > self.capacity:
            return None
        lease = RemoteLease(self._connection, number := next(self._numbers))
        done = lease.request(m.Copy(number, block.number, first, end, writing, cache))
        if done.wants_sums:
            lease.sums = array("I", bytes(4 * -(-block.nbytes // self.geometry.page_size)))
        return None if done.offsets is None else lease

    def _stream(
        self, block: RemoteBlock, first: int, end: int, address: int, writing: bool
    ) -> None:
        size = self._connection.welcome.buffer_bytes
        with self._connection.lane() as lane:
            for start in range(first - first % size, end if first < end else 0, size):
                start, stop = max(start, first), min(start + size, end)
                if writing:
                    ctypes.memmove(lane.address, address + start - first, stop - start)
                self._connection.ask(lane, m.Stream(block.number, start, stop, writing))
                if not writing:
                    ctypes.memmove(address + start - first, lane.address, stop - start)
