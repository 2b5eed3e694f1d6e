"""Chooses what leaves the pool.

The best victim is the segment whose next use is farthest away, but a newcomer needs one contiguous
stretch. So a *window* is grown round each of the best few victims, and the cheapest one wins.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from swapstore.store.blocks import Segment
from swapstore.store.forecast import NEVER
from swapstore.store.ranges import Range, Ranges

if TYPE_CHECKING:
    from swapstore.store.residency import Claim

    Piece = Range[Segment | Claim]

_SEEDS = 6
_HOLE = float(1 << 50)


class Evictor:
    def __init__(self, pool: Ranges[Segment | Claim], has_drives: bool) -> None:
        self.residents: dict[Segment, None] = {}
        self.has_drives = has_drives
        self._pool = pool
        self._ranking: list[Segment] = []
        self._uses_left = 0

    def ranking(self, fresh: bool = False) -> list[Segment]:
        """Resident segments, best victim first. In a large pool one sort serves several calls."""
        self._uses_left -= 1
        if fresh or self._uses_left < 0:
            self._ranking = sorted(self.residents, key=self._merit, reverse=True)
            self._uses_left = len(self._ranking) // 32
        return self._ranking

    def _merit(self, segment: Segment) -> float:
        tenant = segment.tenant
        distance = tenant.forecast.distance(segment) + tenant.idle + 1
        # Evicting a dirty segment costs two transfers, and a clean one only one.
        return distance / 2 if segment.dirty and distance <= NEVER else distance

    def choose(self, size: int, horizon: int, disk_full: bool = False) -> list[Piece] | None:
        """Adjacent pieces that add up to `size`, none of them needed within `horizon` accesses."""

        def merit(piece: Piece | None) -> float:
            """How gladly the piece is given up; 0 if it must stay."""
            if piece is None:
                return 0
            owner = piece.owner
            if owner is None:
                return _HOLE
            if not isinstance(owner, Segment) or not self.may_leave(owner):
                return 0
            if disk_full and owner.dirty and owner.places is None:
                return 0
            if owner.tenant.forecast.distance(owner) + owner.tenant.idle <= horizon:
                return 0
            return self._merit(owner) if owner.filled else 4 * self._merit(owner)

        best, least_cost, found = None, 0.0, 0
        for seed in self._seeds(thorough=horizon < 0):
            if not (seed_merit := merit(seed)):
                continue
            window, total, cost = [seed], seed.size, seed.size / seed_merit
            before, after = seed.before, seed.after
            before_merit, after_merit = merit(before), merit(after)
            while total < size and (before_merit or after_merit):
                if before and before_merit >= after_merit:
                    piece, cost = before, cost + before.size / before_merit
                    before_merit = merit(before := before.before)
                else:
                    assert after
                    piece, cost = after, cost + after.size / after_merit
                    after_merit = merit(after := after.after)
                window.append(piece)
                total += piece.size
            if total >= size:
                if best is None or cost < least_cost:
                    best, least_cost = window, cost
                found += 1
                if found == _SEEDS:
                    break
        return best

    def may_leave(self, segment: Segment) -> bool:
        if segment.pins or segment.leaving or (segment.job and not segment.filled):
            return False
        return self.has_drives or not segment.dirty

    def _seeds(self, thorough: bool) -> Iterator[Piece]:
        yield from self._pool.largest_holes(1)
        ranking = self.ranking(fresh=thorough)
        for segment in ranking if thorough else ranking[: 8 * _SEEDS + len(ranking) // 4]:
            if segment.region:
                yield segment.region
