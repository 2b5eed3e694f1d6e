"""Checks that a BlockStore's records agree with each other."""

from collections import Counter
from itertools import pairwise

from swapstore.store.blocks import Segment


def check_tiling(ranges):
    pieces = list(ranges)[::-1]
    end = 0
    for piece in pieces:
        assert piece.offset == end
        assert piece.size > 0
        end += piece.size
    assert end == ranges.size
    for piece, following in pairwise(pieces):
        assert piece.after is following
        assert piece.owner is not None or following.owner is not None
    holes = [piece for piece in pieces if piece.owner is None]
    assert ranges.free_bytes == sum(hole.size for hole in holes)
    assert ranges._holes == sorted((hole.size, hole.offset, hole) for hole in holes)


def check_books(store):
    with store.monitor:
        residency = store._residency
        check_tiling(residency.pool)
        placed = {p.owner: p for p in residency.pool if isinstance(p.owner, Segment)}
        assert set(placed) == set(residency.evictor.residents)
        on_disk = Counter()
        for space in store.drives._spaces:
            check_tiling(space)
            for piece in space:
                if piece.owner:
                    on_disk[piece.owner] += piece.size

        pins = Counter(segment for pins in store.demand._pins for segment in pins.segments)
        for update in store._runner.unfinished:
            assert all(block.update is update for block in update.blocks)
            if update.job:
                pins.update(block.segment for block in update.blocks)
        slices = [s for block in store._blocks for s in (block.segment.slices or {}).values()]
        assert not any(block.segment.dirty for block in slices)
        live = Counter(block.segment for block in (*store._blocks, *slices) if not block.blank)
        owned = {block.segment for block in (*store._blocks, *slices)}
        for segment in {*owned, *placed, *on_disk}:
            assert segment.region is placed.get(segment)
            assert segment.pins == pins[segment]
            assert segment.live_blocks == live[segment]
            assert segment.freed == (segment not in owned)
            assert not segment.freed or segment.job or segment.pins
            assert on_disk[segment] == (0 if segment.places is None else segment.size)
            assert not segment.filled or segment.region.size == segment.size
            assert not segment.dirty or segment.filled
            assert not segment.leaving or segment.job
            # A checksum without the bytes in the pool promises that they are on disk.
            assert segment.filled or segment.job or segment.places or not any(segment.sums)
            if segment.slab is not None:
                check_tiling(segment.slab)
        assert sum(t.forecast.block_count for t in store._scheduler.tenants) == len(store._blocks)


def check_empty(store):
    """Once every block has been freed, nothing may be left in the pool or on the drives."""
    with store.monitor:
        store.demand.finish_all(list(store._runner.unfinished))
        while store.pipeline.running:
            store.monitor.wait()
    check_books(store)
    assert not store._blocks
    assert not store.demand._pins
    assert store._runner.running_bytes == 0
    assert store._residency.pool.free_bytes == store.capacity
    assert store.drives.used_bytes == 0
