"""Work done ahead of need: pending updates, hinted segments, and those the forecast expects."""

from collections import OrderedDict

from swapstore.errors import StorageError
from swapstore.store.blocks import Segment
from swapstore.store.forecast import NEVER, Forecast, Need
from swapstore.store.residency import Residency
from swapstore.store.updates import Update, Updater


class Scheduler:
    def __init__(
        self,
        residency: Residency,
        updater: Updater,
        forecast: Forecast[Segment],
        window: int,
        update_window: int,
    ) -> None:
        self.window = window  # bytes of expected accesses to keep in the pool
        self.paused = False  # after a failure; the next demand tries again and reports it
        self._update_window = update_window
        self._residency = residency
        self._updater = updater
        self._forecast = forecast
        self._hints: OrderedDict[Segment, None] = OrderedDict()

    def hint(self, segment: Segment) -> None:
        waiting = segment.hinted_use is not None and segment in self._hints
        if not waiting and segment.size <= self._residency.pool.size:
            segment.hinted_use = self._forecast.now + len(self._hints)
            self._hints[segment] = None
            self._hints.move_to_end(segment)

    def advance(self) -> None:
        """Starts whatever can start now."""
        arrivals = self._residency.arrivals
        try:
            while arrivals:
                self._fill(arrivals.pop(0))
            if not self.paused:
                self._fetch_hinted()
                self._fetch_expected()
                self._start_updates()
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

    def _fetch_hinted(self) -> None:
        hints = self._hints
        while hints:
            segment = next(iter(hints))
            distance = self._forecast.distance(segment)
            wanted = segment.hinted_use is not None and segment.live_blocks and distance < NEVER
            # Hints from separate calls have the same distance, and must not evict each other.
            if wanted and not self._fetch(segment, distance + len(hints)):
                return
            del hints[segment]

    def _fetch_expected(self) -> None:
        forecast = self._forecast
        while expected := forecast.upcoming(self.window):
            if not self._fetch(*expected) and expected[0].size <= self._residency.pool.size // 2:
                return
            forecast.pass_upcoming()

    def _start_updates(self) -> None:
        updater = self._updater
        queue = updater.queue
        while queue and updater.running_bytes < self._update_window:
            update = queue[0]
            if not (update.job or update.done):
                if not (self._prepare(update) and updater.can_start(update)):
                    return
                updater.start(update)
            queue.popleft()

    def _prepare(self, update: Update) -> bool:
        """Says whether the update's time has come, and if so fetches what it needs."""
        forecast, updater = self._forecast, self._updater
        lead = update.blocks[0].segment
        if not (lead.region or lead.arriving or update.impatient):
            # Running it early would send the result to disk, only to be read again.
            too_early = forecast.horizon <= forecast.distance(lead) < NEVER
            if too_early and lead.size <= self._residency.pool.size and not updater.promote(lead):
                return False
        for segment in updater.must_be_resident(update):
            if not segment.filled:
                self._fetch(segment, forecast.horizon)
        return True
