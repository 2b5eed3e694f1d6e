"""One client as the daemon sees it: its blocks and leases, and what its messages do to them.

Nothing reaches the store unchecked, since an unexpected error there would close it for everybody.
"""

import contextlib
import threading
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from swapstore.errors import BudgetError, StorageError
from swapstore.kernels.rules import RULES
from swapstore.service import messages as m
from swapstore.service.sockets import ProtocolError
from swapstore.sizes import MIB, format_size
from swapstore.store import BlockStore, Update
from swapstore.store.blocks import Block, Segment
from swapstore.store.lease import Lease
from swapstore.store.sources import OpenFile, Span

_MAX_BLOCKS = 1 << 20
_MAX_LEASES = 1 << 14
_MAX_GROUPS = 1024
_TURN_SECONDS = 30


class Limits(NamedTuple):
    leased: int  # bytes of the pool at once
    stored: int


class _Held(NamedTuple):
    lease: Lease
    lasting: bool
    blocks: list[int]


class Session:
    def __init__(self, store: BlockStore, limits: Limits) -> None:
        self._store = store
        self._limits = limits
        self._tenant = store.admit()
        self._turn = threading.Condition()  # guards all that follows
        self._next_batch = 0
        self._ended = False
        self._blocks: dict[int, Block] = {}
        self._refused: dict[int, int] = {}  # the sizes of blocks that were over the limit
        self._stored = 0
        self._groups: set[str] = set()
        self._leases: dict[int, _Held] = {}
        self._leased: Counter[Segment] = Counter()  # segments, including those of leases to come
        self._leased_bytes = 0
        self._users: Counter[int] = Counter()  # requests and leases, for which a free must wait
        self._doomed: dict[int, Block] = {}

    def take_notes(self, batch: m.Batch) -> None:
        with self._turn:
            if batch.number != self._next_batch:
                self._turn.wait_for(
                    lambda: self._ended or batch.number <= self._next_batch, _TURN_SECONDS
                )
            if self._ended:  # a client's last batches can arrive after its hanging up
                raise EOFError
            if batch.number != self._next_batch:
                raise ProtocolError(f"batch {batch.number} out of turn")
            for note in batch.notes:
                self._apply(note)
            self._next_batch += 1
            self._turn.notify_all()

    def answer(self, request: m.Request, buffer: int, buffer_bytes: int, fds: list[int]) -> m.Done:
        """May wait. `buffer` is the address of the lane's, and `fds` came with the request."""
        store = self._store
        match request:
            case m.Lease():
                with self._using(number for number, _ in request.accesses) as blocks:
                    accesses = dict(zip(blocks, (a for _, a in request.accesses), strict=True))
                    _require(len(accesses) == len(blocks), "a block twice in one lease")
                    if request.lasting:
                        self._check_room_to_stay(blocks)
                    with self._leasing(blocks):
                        lease = store.lease(accesses, request.lasting)
                        numbers = [number for number, _ in request.accesses]
                        return self._hold(request.lease, _Held(lease, request.lasting, numbers))
            case m.LeaseSlice():
                with self._using([request.block]) as (block,):
                    return self._lease_slice(request, block)
            case m.AllocateInPlace():
                self._allocate_in_place(request, fds)
            case m.Copy():
                with self._using([request.block]) as (block,):
                    return self._lease_for_copying(request, block)
            case m.Stream(number, first, end, writing):
                with self._using([number]) as (block,):
                    _require(first <= end <= min(block.nbytes, first + buffer_bytes), "a bad range")
                    (store.write if writing else store.read)(block, first, end, buffer, None, False)
            case m.Update():
                with self._using(n for each in request.updates for n in each.blocks) as blocks:
                    # Few keys, since the forecast remembers each.
                    key = None if request.key is None else request.key % 65521
                    store.update(_updates_for(request, iter(blocks)), key, request.now)
            case m.MarkFailed(number, cause):
                with self._using([number]) as (block,):
                    store.mark_failed(block, StorageError(cause))
            case m.ClearIfLost(number):
                with self._using([number]) as (block,):
                    if was_lost := block.damage is not None:
                        store.clear(block)
                    return m.Done(was_lost=was_lost)
            case m.Finish(flush):
                (store.flush if flush else store.finish_updates)(self._tenant)
            case m.Count():
                return m.Done(stats=store.stats())
        return m.Done()

    @property
    def holds_leases(self) -> bool:
        return bool(self._leases)

    def set_stalled(self, stalled: bool) -> None:
        """While its process is stopped, nobody should wait for its leases."""
        with self._turn:
            for held in self._leases.values():
                held.lease.set_lasting(held.lasting or stalled)

    def end(self) -> None:
        """Releases its leases, for which its own requests may be waiting."""
        with self._turn:
            self._ended = True
            self._turn.notify_all()
            for number in list(self._leases):
                self._release(m.Release(number, failed=True))

    def dismiss(self) -> None:
        """Once it has ended, and no request is running."""
        self._store.dismiss(self._tenant)

    def _apply(self, note: m.Note) -> None:
        store = self._store
        match note:
            case m.Release():
                self._release(note)
            case m.Allocate():
                self._allocate(note)
            case m.Prefetch(numbers):
                store.prefetch([self._block(n) for n in numbers if n not in self._refused])
            case m.SkippedStep():
                store.note_skipped_step()
            case m.Free(number) if number in self._refused:
                del self._refused[number]
            case m.Clear(number) | m.Rename(number) if number in self._refused:
                pass
            case m.Rename(number, name):
                self._block(number).rename(name)
            case m.Clear(number):
                store.clear(self._block(number))
            case m.Free(number):
                self._stored -= self._block(number).nbytes
                self._doomed[number] = self._blocks.pop(number)
                self._let_go([], number)

    def _allocate(self, note: m.Allocate) -> None:
        if not self._has_room(note):
            self._refused[note.block] = note.nbytes
            return
        if len(self._groups) < _MAX_GROUPS:
            self._groups.add(note.group)
        group = note.group if note.group in self._groups else ""
        block = self._store.allocate(note.nbytes, note.name, group, self._tenant)
        self._blocks[note.block] = block
        self._stored += block.nbytes

    def _allocate_in_place(self, request: m.AllocateInPlace, fds: list[int]) -> None:
        spans = _spans_for(request, fds)
        _require(bool(self._store.folders), "a block in place, in a store without drives")
        with self._turn:
            if not self._has_room(request):
                raise self._over_limit(request.nbytes)
            block = self._store.allocate_in_place(request.nbytes, request.name, spans, self._tenant)
            self._blocks[request.block] = block
            self._stored += block.nbytes

    def _has_room(self, new: m.Allocate | m.AllocateInPlace) -> bool:
        known = new.block in self._blocks or new.block in self._refused
        _require(not (known or new.block in self._doomed), "a block's number twice")
        _require(len(self._blocks) + len(self._refused) < _MAX_BLOCKS, "too many blocks")
        return self._stored + new.nbytes <= self._limits.stored

    def _over_limit(self, nbytes: int) -> StorageError:
        return StorageError(
            f"Cannot store another {format_size(nbytes)}: the service allows "
            f"each client {format_size(self._limits.stored)}. Raise its --client-limit."
        )

    def _block(self, number: int) -> Block:
        if number in self._refused:
            raise self._over_limit(self._refused[number])
        _require(number in self._blocks, f"the unknown block {number}")
        return self._blocks[number]

    @contextlib.contextmanager
    def _using(self, numbers: Iterable[int]) -> Iterator[list[Block]]:
        numbers = list(numbers)
        with self._turn:
            blocks = list(map(self._block, numbers))
            self._users.update(numbers)
        try:
            yield blocks
        finally:
            with self._turn:
                self._let_go(numbers)

    def _let_go(self, numbers: list[int], *freed: int) -> None:
        self._users.subtract(numbers)
        for number in (*numbers, *freed):
            if not self._users[number]:
                del self._users[number]
                if block := self._doomed.pop(number, None):
                    self._store.free(block)

    @contextlib.contextmanager
    def _leasing(self, blocks: list[Block]) -> Iterator[None]:
        """Keeps the client within its share of the pool, by waiting for its other leases."""
        segments = {block.segment for block in blocks}

        def wanted() -> int:
            return self._leased_bytes + sum(s.size for s in segments if not self._leased[s])

        with self._turn:
            while wanted() > self._limits.leased and not self._ended:
                lasting = (h.blocks for h in self._leases.values() if h.lasting)
                stuck = {
                    (self._blocks.get(n) or self._doomed[n]).segment for h in lasting for n in h
                }
                if (needed := sum(s.size for s in stuck | segments)) > self._limits.leased:
                    raise self._shortage(blocks, needed)
                self._turn.wait()
            self._count(segments, 1)
        try:
            yield
        finally:
            with self._turn:
                self._count(segments, -1)

    def _count(self, segments: Iterable[Segment], change: int) -> None:
        for segment in segments:
            before, self._leased[segment] = self._leased[segment], self._leased[segment] + change
            if not (before and self._leased[segment]):
                self._leased_bytes += change * segment.size
            if not self._leased[segment]:
                del self._leased[segment]
        if change < 0:
            self._turn.notify_all()

    def _lease_for_copying(self, request: m.Copy, block: Block) -> m.Done:
        _require(request.first <= request.end <= block.nbytes, "a bad range")
        with contextlib.suppress(BudgetError), self._leasing([block]):
            span = request.first, request.end
            if lease := self._store.lease_for_copying(block, *span, request.writing, request.cache):
                return self._hold(request.lease, _Held(lease, False, [request.block]))
        return m.Done()

    def _lease_slice(self, request: m.LeaseSlice, block: Block) -> m.Done:
        count, indices = request.count, request.indices
        _require(max(indices) < count and not block.nbytes % count, "a bad slice")
        if block.nbytes // count > self._limits.leased:
            return m.Done()
        lease = self._store.lease_slice(block, count, indices)
        with self._turn:  # only now is it known whether the slice or the whole block is pinned
            if lease and self._leased_bytes + lease.segments[0].size <= self._limits.leased:
                return self._hold(request.lease, _Held(lease, False, [request.block]))
        if lease:
            lease.__exit__(None, None, None)
        return m.Done()

    def _hold(self, number: int, held: _Held) -> m.Done:
        with self._turn:
            if self._ended or number in self._leases or len(self._leases) >= _MAX_LEASES:
                held.lease.__exit__(None, True, None)
                if self._ended:
                    raise EOFError
                raise ProtocolError("a lease's number twice, or too many leases")
            self._leases[number] = held
            self._users.update(held.blocks)
            self._count(held.lease.segments, 1)
        return m.Done(held.lease.offsets, held.lease.sums is not None)

    def _release(self, note: m.Release) -> None:
        _require(note.lease in self._leases, f"the unknown lease {note.lease}")
        lease = self._leases[note.lease].lease
        if lease.sums is not None and not note.failed:
            _require(len(note.sums) == 4 * len(lease.sums), "the wrong number of checksums")
            lease.sums = array("I", note.sums)
        held, segments = self._leases.pop(note.lease), lease.segments
        lease.__exit__(None, note.failed, None)
        self._count(segments, -1)
        self._let_go(held.blocks)

    def _check_room_to_stay(self, blocks: list[Block]) -> None:
        """Or a few clients could take the whole pool for good."""
        segments = {block.segment for block in blocks}
        if (needed := sum(segment.size for segment in segments)) > self._limits.leased:
            raise self._shortage(blocks, needed)
        most = max(self._limits.leased, self._store.capacity // 2)
        if sum(s.size for s in self._store.lasting_segments() | segments) > most:
            raise BudgetError(
                f"{blocks[0].name} cannot stay resident: the service's clients together may keep "
                f"{format_size(most)} so. Try again later, or raise its host_memory."
            )

    def _shortage(self, blocks: list[Block], needed: int) -> BudgetError:
        enough = needed * self._store.budget // self._limits.leased // MIB + 2
        return BudgetError(
            f"The pool has no room for {' and '.join(block.name for block in blocks[:4])}: "
            f"{format_size(needed)} is needed at once, and a client of the service may lease "
            f"{format_size(self._limits.leased)}. Raise its host_memory to at least {enough}MiB."
        )


def _updates_for(request: m.Update, blocks: Iterator[Block]) -> list[Update]:
    updates = []
    try:
        rules = [msgspec.convert(settings, RULES[name]) for name, settings in request.rules]
        for each in request.updates:
            _require(len({*each.blocks}) == len(each.blocks), "a block twice in one update")
            operands = [next(blocks) for _ in each.blocks]
            updates.append(Update(operands, each.count, rules[each.rule]))
    except (ArithmeticError, LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise ProtocolError(f"an impossible update ({error!r:.200})") from None
    return updates


def _spans_for(request: m.AllocateInPlace, fds: list[int]) -> list[Span]:
    if len(fds) < len(request.files):
        raise StorageError(
            f"The service cannot open the files of {request.name}. "
            "Raise its limit on open files, or use in_place=False."
        )
    files = [OpenFile(fds.pop(0), path, (size, mtime)) for path, size, mtime in request.files]
    _require(all(file.is_regular for file in files), "something other than a file")
    _require(all(index < len(files) and size for index, _, size in request.spans), "a bad span")
    _require(0 < sum(size for *_, size in request.spans) <= request.nbytes, "too long a span")
    return [Span(files[index], offset, size) for index, offset, size in request.spans]


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ProtocolError(otherwise)
