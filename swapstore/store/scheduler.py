"""Work done ahead of need: pending updates, hinted segments, and those the forecast expects."""

from collections import deque

from swapstore.errors import StorageError
from swapstore.store.blocks import Segment
from swapstore.store.forecast import NEVER, Need
from swapstore.store.residency import Residency
from swapstore.store.tenants import Tenant
from swapstore.store.updates import Update, UpdateRunner


class Scheduler:
    def __init__(
        self,
        residency: Residency,
        runner: UpdateRunner,
        window: int,
        update_window: int,
    ) -> None:
        self.window = window  # bytes of expected accesses to keep in the pool
        self.paused = False  # after a failure; the next demand tries again and reports it
        self._update_window = update_window
        self._residency = residency
        self._runner = runner
        self.tenants: deque[Tenant] = deque()  # they take turns at going first

    def hint(self, segment: Segment) -> None:
        hints = segment.tenant.hints
        waiting = segment.hinted_use is not None and segment in hints
        if not waiting and segment.size <= self._residency.pool.size:
            segment.hinted_use = segment.tenant.forecast.now + len(hints)
            hints[segment] = None
            hints.move_to_end(segment)

    def advance(self) -> None:
        """Starts whatever can start now."""
        arrivals = self._residency.arrivals
        try:
            while arrivals:
                self._fill(arrivals.pop(0))
            self.tenants.rotate()
            for tenant in () if self.paused else self.tenants:
                self._fetch_hinted(tenant)
                self._fetch_expected(tenant)
                self._start_updates(tenant)
        except StorageError:
            self.paused = True

    def _fetch(self, segment: Segment, horizon: int, need: Need = Need.CONTENTS) -> bool:
        if segment.failure or segment.leaving:
            return True
        segment.wants_contents = need is Need.CONTENTS
        if not self._residency.place(segment, horizon):
            return False
        self._fill(segment)
        return True

    def _fill(self, segment: Segment) -> None:
        # A pending update reads its own operands, and verifies them in the same pass.
        if (
            segment.region
            and segment.wants_contents
            and not (segment.pins or segment.awaits_update)
        ):
            self._residency.fill(segment)

    def _fetch_hinted(self, tenant: Tenant) -> None:
        hints = tenant.hints
        while hints:
            segment = next(iter(hints))
            distance = tenant.forecast.distance(segment)
            wanted = segment.hinted_use is not None and segment.live_blocks and distance < NEVER
            # Hints from separate calls have the same distance, and must not evict each other.
            if wanted and not self._fetch(segment, distance + len(hints)):
                return
            del hints[segment]

    def _fetch_expected(self, tenant: Tenant) -> None:
        forecast = tenant.forecast
        window = min(self.window, self._residency.pool.size // (2 * len(self.tenants)))
        while expected := forecast.upcoming(window):
            if not self._fetch(*expected) and expected[0].size <= self._residency.pool.size // 2:
                return
            forecast.pass_upcoming()

    @property
    def has_room_for_updates(self) -> bool:
        return self._runner.running_bytes < self._update_window

    def _start_updates(self, tenant: Tenant) -> None:
        runner, queue = self._runner, tenant.updates
        while queue and self.has_room_for_updates:
            update = queue[0]
            if not (update.job or update.done):
                if not (self._prepare(update) and runner.can_start(update)):
                    return
                runner.start(update)
            queue.popleft()

    def _prepare(self, update: Update) -> bool:
        """Says whether the update's time has come, and if so fetches what it needs."""
        lead = update.blocks[0].segment
        forecast, runner = lead.tenant.forecast, self._runner
        if not (lead.region or lead.arriving or update.impatient):
            # Running it early would send the result to disk, only to be read again.
            too_early = forecast.horizon <= forecast.distance(lead) < NEVER
            if too_early and lead.size <= self._residency.pool.size and not runner.promote(lead):
                return False
        for segment in runner.must_be_resident(update):
            if not segment.filled:
                self._fetch(segment, forecast.horizon)
        return True
