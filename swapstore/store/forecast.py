"""Predicts the order of accesses from their history.

Training repeats itself, so the forecast keeps a *cursor* at the point in the past that matches the
present, and expects what followed then to follow now. When an access disagrees, the cursor moves
to where that access was seen before. Optimizer steps are marked, and a mark always moves the cursor
to its previous occurrence, so a step of several micro-batches is predicted as a whole.

Times are counted in accesses. A wrong forecast costs a stall and nothing else.
"""

import enum
from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

NEVER = 1 << 40  # the least distance of a segment that is not expected at all
# Blocks of this group are written once and asked for by hints. In the history they would only
# mislead the cursor.
TRANSIENT_GROUP = "activations"
_SKIP_LIMIT = 32  # a disagreement this near is taken for a skipped module
_HINT_GRACE = 256  # how long a hinted segment stays wanted after its turn
_ACCESSES_KEPT_PER_BLOCK = 64
_MIN_HISTORY = 4096
_USES_REMEMBERED = 8  # roughly, of a segment whose uses cannot be foreseen


class Need(enum.IntEnum):
    """What an access wants to find in the pool."""

    NOTHING = 0  # it streams
    ROOM = 1  # it overwrites
    CONTENTS = 2


@dataclass(eq=False, slots=True, kw_only=True)
class Tracked:
    """What a cache holds as a whole: the pool's segment, or the device's slot."""

    filled: bool = False  # the cache holds the contents
    freed: bool = False
    uses: list[int] = field(default_factory=list)
    last_use: int = 0  # by the forecast's `clock`
    hinted_use: int | None = None
    is_transient: bool = False
    # The bytes of it that recent accesses have fetched, and the volume at the last of those.
    fetched: int = 0
    last_volume: int = 0


Segment = TypeVar("Segment", bound=Tracked)


class Forecast(Generic[Segment]):
    def __init__(self, stay: int = 0) -> None:
        """What was fetched is taken to stay in the cache while `stay` more bytes are."""
        self.stay = stay
        self.now = 0
        self.clock = 0  # also counts the accesses that are not in the history
        self.cursor: int | None = None
        self.block_count = 0
        self._start = 0  # the time of the oldest access kept
        self._segments: list[Segment] = []
        self._needs: list[Need] = []
        self._volumes = [0]  # bytes fetched before each access
        self._marks: dict[Hashable, int] = {}
        self._ahead = 0  # accesses before this time have been handed out by `upcoming`

    def record(self, segment: Segment, need: Need, nbytes: int, whole: int = 0) -> None:
        """Notes an access. It may be to `nbytes` of a larger `whole`, and the next to more."""
        segments = self._segments
        segment.hinted_use = None
        if segment.is_transient:
            segment.last_use = self.clock
            return
        fetched = self._bytes_to_fetch(segment, nbytes, whole or nbytes) if need else 0
        if segments and segments[-1] is segment and self._needs[-1] is need:
            self._volumes[-1] += fetched if whole else 0
            return
        cursor = self.cursor
        if cursor is not None and cursor < self.now and segments[cursor - self._start] is segment:
            self.cursor = cursor + 1
        elif segment.uses:
            self._find_place(segment)
        segment.uses.append(self.now)
        segment.last_use = self.clock
        segments.append(segment)
        self._needs.append(need)
        self._volumes.append(self._volumes[-1] + fetched)
        self.now += 1
        self.clock += 1
        if len(segments) > _MIN_HISTORY + _ACCESSES_KEPT_PER_BLOCK * self.block_count:
            self._forget_older_half()

    def record_unforeseen(self, segment: Segment) -> None:
        """Notes an access that says nothing about the next. The segment counts as being as stale as
        its recent uses are on average, so one used often outlasts the one used last."""
        self.clock += _USES_REMEMBERED  # so that the average is not lost to rounding
        segment.last_use += (self.clock - segment.last_use) // _USES_REMEMBERED
        segment.hinted_use = None

    def mark(self, key: Hashable) -> None:
        previous = self._marks.get(key)
        if previous is not None and previous != self.cursor:
            self.cursor = self._ahead = previous
        self._marks[key] = self.now

    def distance(self, segment: Segment) -> int:
        """Accesses until the next use. Unexpected segments come last, the stalest last of all."""
        if segment.hinted_use is not None and segment.hinted_use + _HINT_GRACE > self.now:
            return max(0, segment.hinted_use - self.now)
        cursor, uses = self.cursor, segment.uses
        if cursor is not None and uses and uses[-1] >= cursor:
            return uses[bisect_left(uses, cursor)] - cursor
        return NEVER + self.clock - segment.last_use

    def upcoming(self, window: int) -> tuple[Segment, int, Need] | None:
        """The next segment to fetch within `window` bytes, with its distance and its need."""
        cursor = self.cursor
        if cursor is None:
            return None
        start, volumes = self._start, self._volumes
        limit = volumes[cursor - start] + window
        ahead = max(self._ahead, cursor)
        while ahead < self.now and volumes[ahead - start] < limit:
            segment = self._segments[ahead - start]
            if self._needs[ahead - start] and not (segment.filled or segment.freed):
                self._ahead = ahead
                return segment, ahead - cursor, self._needs[ahead - start]
            ahead += 1
        self._ahead = ahead
        return None

    def pass_upcoming(self) -> None:
        self._ahead += 1

    def look_again(self) -> None:
        """Rewinds `upcoming`, since something that it has passed may need fetching after all."""
        self._ahead = self.cursor or 0

    @property
    def horizon(self) -> int:
        """The distance up to which segments have been fetched."""
        return 0 if self.cursor is None else max(0, self._ahead - self.cursor)

    def _bytes_to_fetch(self, segment: Segment, nbytes: int, whole: int) -> int:
        """Interleaved micro-batches use a layer many times in a row, and it is fetched once."""
        volume = self._volumes[-1]
        if volume - segment.last_volume >= self.stay:
            segment.fetched = 0
        nbytes = min(nbytes, whole - segment.fetched)
        segment.fetched, segment.last_volume = segment.fetched + nbytes, volume
        return nbytes

    def _find_place(self, segment: Segment) -> None:
        uses, cursor = segment.uses, self.cursor
        if cursor is not None:
            index = bisect_left(uses, cursor)
            if index < len(uses) and uses[index] - cursor < _SKIP_LIMIT:
                self.cursor = uses[index] + 1
                return
        # Matching the access before too tells a forward pass from a backward one.
        previous = self._segments[-1]
        for use in reversed(uses[-_SKIP_LIMIT:]):
            if use > self._start and self._segments[use - self._start - 1] is previous:
                self.cursor = self._ahead = use + 1
                return

    def _forget_older_half(self) -> None:
        count = len(self._segments) // 2
        self._start += count
        for segment in set(self._segments[:count]):
            del segment.uses[: bisect_left(segment.uses, self._start)]
        del self._segments[:count], self._needs[:count], self._volumes[:count]
        self._marks = {key: time for key, time in self._marks.items() if time >= self._start}
        if self.cursor is not None and self.cursor < self._start:
            self.cursor = None
