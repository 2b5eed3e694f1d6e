"""Gets blocks that are needed now, waiting as long as that takes.

It cannot deadlock. Updates are awaited while holding nothing. Then one thread at a time has the
*turn* to place all its segments at once. It waits only for jobs and for leases that end by
themselves; when neither is left it empties and repacks the pool, and only then gives up.
"""

import contextlib
import threading
from collections.abc import Sequence

from swapstore.aio import Pipeline
from swapstore.errors import BudgetError, CorruptionError, StorageError
from swapstore.sizes import MIB, format_size
from swapstore.store.blocks import Segment
from swapstore.store.budget import with_staging
from swapstore.store.drives import DiskFullError
from swapstore.store.monitor import Monitor
from swapstore.store.residency import Residency
from swapstore.store.scheduler import Scheduler
from swapstore.store.updates import Update, UpdateRunner


class Pins:
    """Keeps some segments where they are. `lasting` pins end only when the user says so."""

    __slots__ = ("lasting", "segments", "thread")

    def __init__(self, segments: Sequence[Segment], lasting: bool) -> None:
        self.segments = segments
        self.lasting = lasting
        self.thread = threading.get_ident()


class Demand:
    def __init__(
        self,
        monitor: Monitor,
        pipeline: Pipeline,
        residency: Residency,
        runner: UpdateRunner,
        scheduler: Scheduler,
        budget: int,
    ) -> None:
        self.starving = False  # the turn's holder needs everyone else to stand still
        self._monitor = monitor
        self._pipeline = pipeline
        self._residency = residency
        self._runner = runner
        self._scheduler = scheduler
        self._budget = budget
        self._pins: set[Pins] = set()
        self._turn: int | None = None
        self._awaiting_turn: set[int] = set()

    def advance(self) -> None:
        if not self.starving:
            self._scheduler.advance()

    def pin(self, segments: Sequence[Segment], lasting: bool = False) -> Pins:
        pins = Pins(segments, lasting)
        self._pins.add(pins)
        for segment in segments:
            segment.pins += 1
        return pins

    def unpin(self, pins: Pins) -> None:
        if pins in self._pins:
            self._pins.remove(pins)
            for segment in pins.segments:
                segment.pins -= 1
                if not segment.live_blocks:
                    self._residency.tidy(segment)
            self._monitor.notify()

    def lasting_segments(self) -> set[Segment]:
        return {segment for pins in self._pins if pins.lasting for segment in pins.segments}

    def others_will_unpin(self) -> bool:
        excluded = self._awaiting_turn | {threading.get_ident()}
        return any(not pins.lasting and pins.thread not in excluded for pins in self._pins)

    def gather(self, segments: Sequence[Segment], unread: Sequence[Segment] = ()) -> Pins:
        """Returns with distinct `segments` pinned, at rest, and filled unless `unread`."""
        if sum(segment.size for segment in segments) > self._residency.pool.size:
            raise self._shortage(segments)
        self._take_turn()
        pins = self.pin(segments)
        self._scheduler.paused = False
        for segment in segments:
            segment.failure = None
        try:
            try:
                self._place_all(segments)
            finally:
                self._turn, self.starving = None, False
                self._monitor.notify()
            while self._fill_all(segments, unread):
                self._monitor.wait()
        except BaseException:
            self.unpin(pins)
            raise
        return pins

    def begin(self, update: Update) -> None:
        """Waits until an update has started, in its turn."""
        while not (update.job or update.done or self._scheduler.has_room_for_updates):
            self._monitor.wait()
        self.advance()
        if not (update.job or update.done):
            # It stays queued, and whatever needs its result tries again and reports the failure.
            with contextlib.suppress(BudgetError, StorageError):
                self._start_somehow(update, False)

    def finish(self, update: Update, keep_first: bool = False) -> None:
        """Waits for an update. With `keep_first`, tries to leave its first block in the pool."""
        if not (update.job or update.done):
            self._start_somehow(update, keep_first)
        elif update.job:
            self._pipeline.hurry(update.job)
        while not update.done:
            self._monitor.wait()

    def _start_somehow(self, update: Update, keep_first: bool) -> None:
        try:
            self._start(update, keep_first)
        except DiskFullError as disk_full:
            # The results can stay in the pool, if what is there now has a place on disk.
            unplaced = [s for s in self._runner.unplaced(update) if s.slab is None]
            try:
                self._start(update, False, unplaced)
            except BudgetError:
                raise disk_full from None
        except CorruptionError as error:
            if not (update.job or update.done):
                self._runner.abandon(update, error)

    def _start(self, update: Update, keep_first: bool, results: Sequence[Segment] = ()) -> None:
        pins = self.gather([*self._runner.must_be_resident(update), *results], results)
        try:
            lead = update.blocks[0].segment
            if keep_first and not (update.job or update.done or lead.job):
                with contextlib.suppress(DiskFullError):
                    self._residency.place(lead, lead.tenant.forecast.horizon)
            while not (update.job or update.done or self._runner.can_start(update)):
                self._monitor.wait()
            if not (update.job or update.done):
                self._runner.start(update, urgent=True)
        finally:
            self.unpin(pins)

    def finish_all(self, updates: Sequence[Update]) -> None:
        for update in updates:
            update.impatient = True
        for update in updates:
            self.advance()
            self.finish(update)

    def _take_turn(self) -> None:
        me = threading.get_ident()
        try:
            while self._turn not in (None, me):
                if me not in self._awaiting_turn:
                    self._awaiting_turn.add(me)
                    self._monitor.notify()
                self._monitor.wait()
        finally:
            self._awaiting_turn.discard(me)
        self._turn = me

    def _place_all(self, segments: Sequence[Segment]) -> None:
        residency, repacked = self._residency, False
        while missing := [s for s in segments if s.leaving or not s.region]:
            stuck = False
            for segment in sorted(missing, key=lambda s: -s.size):
                segment.raise_failure()
                if segment.leaving or segment.arriving or residency.place_in_hole(segment):
                    continue
                if self._try_to_place(segment):
                    residency.clean_ahead(self._scheduler.window)
                else:
                    stuck = self.starving = True
            if all(s.region and not s.leaving for s in missing):
                return
            if not stuck or self._pipeline.running or self.others_will_unpin():
                self._monitor.wait()
            elif repacked:
                # With drives, what a pending update holds has left the pool already.
                if residency.evictor.has_drives or not self._runner.start_releasing():
                    raise self._evict_all() or self._shortage(segments)
                repacked = False
            else:
                self._evict_all()
                if repacked := not self._pipeline.running:
                    residency.compact(segments)

    def _try_to_place(self, segment: Segment) -> bool:
        for horizon in (segment.tenant.forecast.horizon, -1):
            # A full disk is reported only once waiting and repacking have not helped either.
            with contextlib.suppress(DiskFullError):
                if self._residency.place(segment, horizon):
                    return True
        return False

    def _evict_all(self) -> DiskFullError | None:
        """Drops or starts to write all that may leave the pool. Returns why some could not."""
        residency, disk_full = self._residency, None
        for segment in list(residency.evictor.residents):
            if not residency.evictor.may_leave(segment):
                continue
            if not segment.dirty:
                residency.drop(segment)
                continue
            if disk_full and segment.places is None:
                continue
            segment.raise_failure()
            try:
                residency.write_back(segment)
            except DiskFullError as error:
                disk_full = error
        return disk_full

    def _fill_all(self, segments: Sequence[Segment], unread: Sequence[Segment]) -> bool:
        """Starts the reads, and says whether there is anything left to wait for."""
        for segment in segments:
            if not (segment.filled or segment in unread):
                segment.raise_failure()
                if segment.job:
                    self._pipeline.hurry(segment.job)
                self._residency.fill(segment, urgent=True)
        return any(segment.job for segment in segments)

    def _shortage(self, segments: Sequence[Segment]) -> BudgetError:
        pool = self._residency.pool
        needed = sum(segment.size for segment in segments)
        taken = sum(
            segment.size
            for segment in self._residency.evictor.residents
            if segment not in segments and not self._residency.evictor.may_leave(segment)
        )
        names = " and ".join(segment.describe() for segment in segments[:4])
        if not self._residency.evictor.has_drives:
            enough, remedy = needed + taken, ", or give the store an nvme_path"
        else:
            enough, remedy = with_staging(needed + taken) + 1, ""
        return BudgetError(
            f"The pool has no room for {names}: {format_size(needed)} is needed at once, and "
            f"host_memory={format_size(self._budget)} leaves {format_size(pool.size - taken)}. "
            f"Raise host_memory to at least {max(enough, self._budget) // MIB + 1}MiB{remedy}."
        )
