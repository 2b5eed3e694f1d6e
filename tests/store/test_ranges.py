from hypothesis import given, settings
from hypothesis import strategies as st
from store.books import check_tiling

from swapstore.store.ranges import Ranges


def layout(ranges):
    return [(piece.owner, piece.size) for piece in ranges][::-1]


def test_the_smallest_hole_that_fits_is_taken():
    ranges = Ranges(100)
    pieces = [ranges.take(size, name) for name, size in zip("abcd", (30, 5, 10, 5), strict=True)]
    ranges.free(pieces[0])
    ranges.free(pieces[2])
    assert ranges.take(8, "e").offset == 35
    assert ranges.take(51, "f") is None
    assert [hole.size for hole in ranges.largest_holes(2)] == [30, 50]


def test_holes_merge_on_freeing_growing_and_sliding():
    ranges = Ranges(30)
    a, b, c = (ranges.take(10, name) for name in "abc")
    ranges.free(a)
    ranges.free(c)
    ranges.extend(5)
    assert layout(ranges) == [(None, 10), ("b", 10), (None, 15)]
    ranges.slide_down(b)
    assert layout(ranges) == [("b", 10), (None, 25)]
    ranges.free(b)
    assert layout(ranges) == [(None, 35)]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from("tttffes"), st.integers(1, 20)), min_size=30))
def test_ranges_tile_the_space_whatever_is_done(steps):
    ranges, taken = Ranges(64), []
    for action, number in steps:
        if action == "t":
            fits = any(owner is None and size >= number for owner, size in layout(ranges))
            piece = ranges.take(number, "owner")
            assert (piece and piece.size) == (number if fits else None)
            taken += [piece] if piece else []
        elif action == "e":
            ranges.extend(number)
        elif action == "f" and taken:
            ranges.free(taken.pop(number % len(taken)))
        elif taken and (piece := taken[number % len(taken)]).before and not piece.before.owner:
            ranges.slide_down(piece)
        check_tiling(ranges)
        assert {piece for piece in ranges if piece.owner} == set(taken)
