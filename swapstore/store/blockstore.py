"""The store as `paging` and `optim` see it: blocks of bytes, leases and updates.

Any thread may call anything. Two threads that change one block at once get what they would with
ordinary memory: no promise about the contents.
"""

import contextlib
import ctypes
import os
from collections.abc import Hashable, Iterable, Sequence

from swapstore.aio import MAX_DRIVES, NO_DRIVE, Kernel, Pipeline, SwapFile, copy_and_checksum
from swapstore.aio.files import MIN_ALIGNMENT
from swapstore.errors import ConfigError, StorageError
from swapstore.store import signals
from swapstore.store.arena import Arena
from swapstore.store.blocks import Access, AfterUpdate, Block, Segment
from swapstore.store.budget import (
    DEFAULT_QUEUE_DEPTH,
    choose_budget,
    choose_geometry,
    prefetch_window,
)
from swapstore.store.demand import Demand
from swapstore.store.drives import Drives
from swapstore.store.lease import Lease
from swapstore.store.leasing import Lessor
from swapstore.store.monitor import Monitor
from swapstore.store.protocol import FORKED, open_stores
from swapstore.store.residency import Residency
from swapstore.store.scheduler import Scheduler
from swapstore.store.slices import Slicer
from swapstore.store.sources import Sources, Span
from swapstore.store.stats import DriveStats, Latencies, Stats
from swapstore.store.streams import Streams
from swapstore.store.tenants import Tenant
from swapstore.store.updates import Update, UpdateRunner, merge_small


class BlockStore:
    def __init__(
        self,
        folders: Sequence[str | os.PathLike[str]],
        host_memory: int | str | None,
        workers: int,
        io_backend: str = "auto",
        request_size: int | str | None = None,
        queue_depth: int = DEFAULT_QUEUE_DEPTH,
        shared: bool = False,
    ) -> None:
        """A `shared` store has a pool that other processes can map, and no tenant of its own."""
        if len(folders) > MAX_DRIVES:
            raise ConfigError(f"nvme_path has {len(folders)} folders; the limit is {MAX_DRIVES}.")
        self.budget = choose_budget(host_memory, bool(folders))
        with contextlib.ExitStack() as undo:
            files = [undo.enter_context(contextlib.closing(SwapFile(path))) for path in folders]
            alignment = max((file.alignment for file in files), default=MIN_ALIGNMENT)
            geometry = choose_geometry(
                self.budget, alignment, len(files), request_size, queue_depth, workers
            )
            size = self.budget // alignment * alignment
            self.arena = Arena.for_sharing(size) if shared else Arena(size)
            staging = geometry.staging_bytes
            self.pipeline = Pipeline(files, geometry, self.arena.address, workers, io_backend)
            undo.pop_all()
        self.geometry = geometry
        self.capacity = self.arena.size - staging  # the most that can be leased at once
        self.memory = self.arena.memory[staging:]
        self.address = self.arena.address + staging
        self.drives = Drives(files, geometry.request_size)
        self.folders = [str(file.folder) for file in files]
        direct = "direct" if all(file.direct for file in files) else "buffered"
        self.io_method = f"{self.pipeline.backend}, {direct}" if files else "none"

        window = prefetch_window(self.capacity, len(files), workers)
        # Enough to keep the workers busy until the scheduler next has a turn.
        update_window = max(3 * staging, 16 * workers * geometry.request_size)
        pipeline, drives = self.pipeline, self.drives
        streams = Streams(pipeline, drives, geometry)
        self._residency = residency = Residency(
            self.address, self.capacity, pipeline, drives, streams, geometry.padding
        )
        self._runner = runner = UpdateRunner(
            residency, pipeline, drives, window, self._free_or_clear
        )
        self._scheduler = scheduler = Scheduler(residency, runner, window, update_window)
        self.monitor = monitor = Monitor(pipeline, lambda: self.demand.advance())
        self.demand = Demand(monitor, pipeline, residency, runner, scheduler, self.budget)
        self._lessor = Lessor(
            monitor, streams, self.demand, residency, runner, scheduler, drives, geometry
        )
        self._slicer = Slicer(monitor, self.demand, residency, scheduler, self._lessor, alignment)
        self._sources = Sources(geometry)
        self._blocks: set[Block] = set()
        self._skipped_steps = 0
        self._tenant = None if shared else self.admit()
        self.on_close = contextlib.ExitStack()  # for those who use the pool in the background
        self._pid = os.getpid()
        open_stores.add(self)

    @property
    def is_closed(self) -> bool:
        return bool(self.monitor.closed_because)

    def raise_if_closed(self) -> None:
        self.monitor.raise_if_closed()

    def admit(self) -> Tenant:
        with self.monitor:
            self._scheduler.tenants.append(tenant := Tenant(self.geometry, self.capacity))
            return tenant

    def dismiss(self, tenant: Tenant) -> None:
        """Frees all that it has, and gives the file system its room back. It must hold no lease."""
        with self.monitor:
            self._scheduler.tenants.remove(tenant)
            for block in self._blocks_of(tenant):
                self._discard((block, AfterUpdate.FREE))
            segments = set()
            for update in self._updates_of(tenant):
                segments |= {block.segment for block in update.blocks}
                if not update.job:
                    self._runner.abandon(update, StorageError("Its owner has gone."))
            segments |= {s for s in self._residency.evictor.residents if s.tenant is tenant}
            while any(segment.job or segment.pins for segment in segments):
                self.monitor.wait()
            self.drives.trim()

    def allocate(
        self, nbytes: int, name: str, group: str = "", tenant: Tenant | None = None
    ) -> Block:
        """A block of zeros, which takes no room until it is used. Small blocks of one `group`
        are packed together, so a group should be used together."""
        with self.monitor:
            return self._create(nbytes, name, group, tenant, alone=False)

    def allocate_in_place(
        self, nbytes: int, name: str, spans: Sequence[Span], tenant: Tenant | None = None
    ) -> Block:
        """A block that is these spans of files, and then zeros. It is read from the files until it
        is first changed, which moves it to swap. The store must have drives."""
        assert self.drives.files and 0 < sum(span.nbytes for span in spans) <= nbytes
        source = self._sources.create(spans)
        with self.monitor:
            block = self._create(nbytes, name, "", tenant, alone=True)
            block.segment.source = source
            block.set_blank(False)
            return block

    def free(self, block: Block) -> None:
        """Frees the block, after its pending update. Safe in a finalizer."""
        self.monitor.chores.append((self._discard, (block, AfterUpdate.FREE)))

    def clear(self, block: Block) -> None:
        """Makes the block all zeros, after its pending update, at no cost. Safe in a finalizer."""
        self.monitor.chores.append((self._discard, (block, AfterUpdate.CLEAR)))

    def mark_failed(self, block: Block, cause: StorageError) -> None:
        """Gives up the contents: any use raises until the block is overwritten or cleared."""
        with self.monitor:
            block.damage = cause  # first, so that it holds even if the wait below raises
            while block.update or block.segment.job:
                if block.update:
                    self.demand.finish(block.update)
                else:
                    self.monitor.wait()
            if block.after_update is not AfterUpdate.FREE:
                block.set_blank(False)
                block.lose(cause)

    def fits(self, blocks: Iterable[Block]) -> bool:
        """Whether the blocks could be leased together."""
        return sum(s.size for s in {block.segment for block in blocks}) <= self.capacity

    def lease(self, accesses: dict[Block, Access], lasting: bool = False) -> Lease:
        """Leases all the blocks at once. Unless it is `lasting`, ask for no more while holding it,
        and hold it within `signals.atomic`, since a handler might."""
        with self.monitor:
            return self._lessor.lease(accesses, lasting)

    def lease_slice(self, block: Block, count: int, indices: Sequence[int]) -> Lease | None:
        """Leases for reading the first of `indices`, among `count` equal slices of the block, and
        starts to fetch the others. Only a slice has to fit in the pool. None says to `read` it."""
        with self.monitor:
            return self._slicer.lease(block, count, indices)

    def prefetch(self, blocks: Iterable[Block]) -> None:
        with self.monitor:
            for block in blocks:
                self._scheduler.hint(block.segment)
            self.demand.advance()

    def read(
        self, block: Block, first: int, end: int, address: int, owner: object, cache: bool = True
    ) -> None:
        """Copies bytes [first, end) to `address`, which `owner` keeps alive. The block may be
        larger than the pool. Without `cache`, it is not brought in just for this."""
        with signals.atomic:
            lease = self._lessor.lease_or_stream(block, first, end, address, owner, False, cache)
            if lease:
                with lease as (offset,):
                    ctypes.memmove(address, self.address + offset + first, end - first)

    def write(
        self,
        block: Block,
        first: int,
        end: int,
        address: int,
        owner: object,
        cache: bool = True,
        inspect: Kernel | None = None,
    ) -> None:
        """The reverse of `read`. `inspect` is shown the bytes, in the same pass if possible."""
        with signals.atomic:
            lease = self._lessor.lease_or_stream(block, first, end, address, owner, True, cache)
            if lease:
                with lease as (offset,):
                    sums = 0 if lease.sums is None else lease.sums.buffer_info()[0]
                    target = self.address + offset + first
                    copy_and_checksum(
                        address, end - first, target, sums, self.geometry.page_size, inspect
                    )
            elif inspect:
                copy_and_checksum(address, end - first, inspect=inspect)

    def lasting_segments(self) -> set[Segment]:
        with self.monitor:
            return self.demand.lasting_segments()

    def lease_for_copying(
        self, block: Block, first: int, end: int, writing: bool, cache: bool
    ) -> Lease | None:
        """The lease that `read` or `write` would copy through, or None where they would stream."""
        return self._lessor.lease_or_stream(block, first, end, 0, None, writing, cache)

    def update(self, updates: Sequence[Update], key: Hashable, now: bool = False) -> None:
        """Queues the updates, all or none, and returns. Any later use of a block waits for its
        update. `key` names the recurring event that this is, if any, for the forecast.

        They run when their first block is about to be used; or with `now`, while it is still in
        the pool. Then the call waits until they have started, which keeps the caller to their pace.
        """
        if not (blocks := [block for update in updates for block in update.blocks]):
            return
        with self.monitor:
            self.demand.finish_all(list(dict.fromkeys(b.update for b in blocks if b.update)))
            for block in blocks:
                block.raise_if_damaged()
                if block.segment.source:
                    self._lessor.move_to_swap(block)
            if self.drives.files:
                self._runner.reserve(updates)
            else:
                self.demand.unpin(self.demand.gather(list({block.segment for block in blocks})))
            forecast = blocks[0].segment.tenant.forecast
            if key is not None:
                forecast.mark(key)
            if not now:
                updates = sorted(updates, key=lambda u: forecast.distance(u.blocks[0].segment))
            merged = list(merge_small(update for update in updates if update.count))
            for update in merged:
                # Tensors can share a block, and another thread may have come while this one waited.
                while earlier := next((b.update for b in update.blocks if b.update), None):
                    self.demand.finish(earlier)
                    for block in update.blocks:
                        block.raise_if_damaged()
                self._runner.add(update)
                if now:
                    self._lessor.record_update(update)
            self.demand.advance()
            for update in merged if now else ():
                self.demand.begin(update)

    def finish_updates(self, tenant: Tenant | None = None) -> None:
        """Waits for all pending updates, and raises if any block was lost to a failed one."""
        with self.monitor:
            self.demand.finish_all(self._updates_of(tenant))
            for block in self._blocks_of(tenant):
                block.raise_if_damaged()

    def flush(self, tenant: Tenant | None = None) -> None:
        self.finish_updates(tenant)
        with self.monitor:
            residents = [s for s in self._residency.evictor.residents if tenant in (None, s.tenant)]
            dirty = [s for s in residents if s.dirty] if self.drives.files else []
            for segment in dirty:
                while segment.pins and self.demand.others_will_unpin():
                    self.monitor.wait()
                segment.failure = None
                if segment.dirty and not segment.pins:
                    self._residency.write_back(segment)
            for segment in dirty:
                while segment.job:
                    self.monitor.wait()
                segment.raise_failure()

    def note_skipped_step(self) -> None:
        self._skipped_steps += 1

    def note_stall(self, seconds: float) -> None:
        """Of a device that has waited for a copy."""
        self.monitor.stall_seconds += seconds

    def stats(self) -> Stats:
        with self.monitor:
            counters = self.pipeline.counters
            reads, writes = (
                Latencies(tuple(counters.latencies[i]), counters.latency_ns[i] / 1e9)
                for i in (0, 1)
            )
            drives = tuple(
                DriveStats(
                    folder, counters.read_bytes[i], counters.written_bytes[i], *self.drives.room(i)
                )
                for i, folder in enumerate(self.folders)
            )
            stored = [block for block in self._blocks if not block.blank]
            slices = [s for block in stored for s in (block.segment.slices or {}).values()]
            in_place = counters.read_bytes[NO_DRIVE]
            return Stats(
                read_bytes=sum(drive.read_bytes for drive in drives) + in_place,
                in_place_read_bytes=in_place,
                written_bytes=sum(drive.written_bytes for drive in drives),
                resident_bytes=sum(b.nbytes for b in stored + slices if b.segment.filled),
                stored_bytes=sum(block.nbytes for block in stored),
                stall_seconds=self.monitor.stall_seconds,
                host_memory=self.budget,
                disk_bytes=self.drives.used_bytes,
                requests=counters.requests,
                disk_busy_seconds=counters.disk_busy_ns / 1e9,
                update_seconds=counters.kernel_ns / 1e9,
                prefetch_hits=self._lessor.hits,
                prefetch_misses=self._lessor.misses,
                io_errors=self.drives.io_errors,
                checksum_errors=self.drives.checksum_errors,
                drives=drives,
                requests_in_flight=counters.requests_in_flight,
                read_latencies=reads,
                write_latencies=writes,
                skipped_steps=self._skipped_steps,
                clients=len(self._scheduler.tenants) - bool(self._tenant),
            )

    def close(self) -> None:
        if self in open_stores and os.getpid() == self._pid:
            open_stores.discard(self)
            self.monitor.close(self._release, self.on_close.close)

    def disown(self) -> None:
        """In a forked child: lets go of what belongs to the parent."""
        self.monitor.closed_because = FORKED
        self.arena.abandon()
        for file in self.drives.files:
            file.close()

    def _release(self) -> None:
        self.pipeline.stop()
        self.arena.release()
        for block in self._blocks:
            block.segment.source = None  # which closes the files
        for file in self.drives.files:
            file.close()

    def _create(
        self, nbytes: int, name: str, group: str, tenant: Tenant | None, alone: bool
    ) -> Block:
        tenant = tenant or self._tenant
        assert tenant
        block = tenant.packer.create(max(1, nbytes), name, group, alone)
        self._blocks.add(block)
        tenant.forecast.block_count += 1
        return block

    def _blocks_of(self, tenant: Tenant | None) -> list[Block]:
        return [block for block in self._blocks if tenant in (None, block.segment.tenant)]

    def _updates_of(self, tenant: Tenant | None) -> list[Update]:
        return [u for u in self._runner.unfinished if tenant in (None, u.blocks[0].segment.tenant)]

    def _discard(self, order: tuple[Block, AfterUpdate]) -> None:
        block, after_update = order
        if block.after_update is not AfterUpdate.FREE:  # finalizers run in any order
            block.after_update = after_update
            if not block.update:
                self._free_or_clear(block)

    def _free_or_clear(self, block: Block) -> None:
        block.set_blank(True)
        block.damage = block.companions = None
        self._residency.drop_slices(block.segment)
        if block.after_update is AfterUpdate.FREE:
            block.segment.tenant.packer.remove(block)
            self._blocks.remove(block)
            block.segment.tenant.forecast.block_count -= 1
        else:
            block.after_update = AfterUpdate.KEEP
        self._residency.tidy(block.segment)
