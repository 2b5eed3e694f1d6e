"""A best-fit allocator of ranges, for the pool, the swap files and slabs."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Generic, TypeVar

Owner = TypeVar("Owner")


class Range(Generic[Owner]):
    """A stretch of the space, linked to its neighbours. It is a hole if it has no owner."""

    __slots__ = ("after", "before", "offset", "owner", "size")

    def __init__(self, offset: int, size: int) -> None:
        self.offset = offset
        self.size = size
        self.owner: Owner | None = None
        self.before: Range[Owner] | None = None
        self.after: Range[Owner] | None = None


class Ranges(Generic[Owner]):
    def __init__(self, size: int = 0) -> None:
        self.size = 0
        self.free_bytes = 0
        self._holes: list[tuple[int, int, Range[Owner]]] = []  # by size, then offset
        self._last: Range[Owner] | None = None
        self.extend(size)

    def __iter__(self) -> Iterator[Range[Owner]]:
        """The ranges, from the end to the start."""
        piece = self._last
        while piece:
            yield piece
            piece = piece.before

    def extend(self, count: int) -> None:
        if count:
            piece: Range[Owner] = Range(self.size, count)
            self.size += count
            self._link(self._last, piece)
            self._link(piece, None)
            self.free(piece)

    def largest_holes(self, count: int) -> list[Range[Owner]]:
        return [hole for _, _, hole in self._holes[-count:]]

    def take(self, size: int, owner: Owner, extra: int = 0) -> Range[Owner] | None:
        """Allocates `size`, and up to `extra` more if the chosen hole has it."""
        index = bisect_left(self._holes, (size,))
        if index == len(self._holes):
            return None
        piece = self._holes[index][2]
        self.seize(piece, owner)
        self.shrink(piece, size + extra)
        return piece

    def shrink(self, piece: Range[Owner], size: int) -> None:
        if piece.size > size:
            rest: Range[Owner] = Range(piece.offset + size, piece.size - size)
            piece.size = size
            self._link(rest, piece.after)
            self._link(piece, rest)
            self.free(rest)

    def seize(self, hole: Range[Owner], owner: Owner) -> None:
        """Takes one particular hole, whole."""
        self._unlist(hole)
        hole.owner = owner

    def free(self, piece: Range[Owner]) -> None:
        piece.owner = None
        before, after = piece.before, piece.after
        if before and before.owner is None:
            self._unlist(before)
            piece.offset = before.offset
            piece.size += before.size
            self._link(before.before, piece)
        if after and after.owner is None:
            self._unlist(after)
            piece.size += after.size
            self._link(piece, after.after)
        insort(self._holes, (piece.size, piece.offset, piece))
        self.free_bytes += piece.size

    def slide_down(self, piece: Range[Owner]) -> None:
        """Trades places with the hole just before `piece`."""
        hole = piece.before
        assert hole and hole.owner is None
        self._unlist(hole)
        piece.offset, hole.offset = hole.offset, hole.offset + piece.size
        after = piece.after
        self._link(hole.before, piece)
        self._link(piece, hole)
        self._link(hole, after)
        self.free(hole)

    def _unlist(self, hole: Range[Owner]) -> None:
        del self._holes[bisect_left(self._holes, (hole.size, hole.offset))]
        self.free_bytes -= hole.size

    def _link(self, before: Range[Owner] | None, after: Range[Owner] | None) -> None:
        if before:
            before.after = after
        if after:
            after.before = before
        else:
            self._last = before
