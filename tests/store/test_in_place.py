"""Blocks that lie in a user's files, and slices of blocks."""

import os
import random

import numpy as np
import pytest
from daemons import engine_of
from oracle import final_stats
from store.books import check_books, check_empty
from store.raw import KIB, adam, evict_everything, files_limited_to, noise, read, same, view, write

from swapstore import CorruptionError, StorageError
from swapstore.store import Access, blocks_of
from swapstore.store.sources import OpenFile, Span

pytestmark = pytest.mark.usefixtures("either_store")
SMALL, LARGE = 100 * KIB + 4, 1500 * KIB + 4  # beside a pool of 1 MiB


@pytest.fixture
def blocks(open_store):
    store = open_store()
    yield blocks_of(store)
    check_books(engine_of(store))


def in_place(blocks, path, size, offset=1234, seed=0):
    """The block ends where the file does, which is at no aligned offset."""
    data = noise(size, seed)
    path.write_bytes(bytes(offset) + data.tobytes())
    file = OpenFile(os.open(path, os.O_RDONLY), str(path))
    return blocks.allocate_in_place(size, "weight", [Span(file, offset, size)]), data


def read_slice(blocks, block, count, index, upcoming=()):
    size = block.nbytes // count
    if not (lease := blocks.lease_slice(block, count, [index, *upcoming])):
        return read(blocks, block, index * size, (index + 1) * size, cache=False)
    with lease as (offset,):
        return np.frombuffer(blocks.memory, np.uint8, size, offset).copy()


@pytest.mark.parametrize("backend", ["auto", "threads"])
@pytest.mark.parametrize("offset", [0, 8, 4095, 70_001])
def test_it_is_read_from_the_file_and_never_written(open_store, tmp_path, offset, backend):
    blocks = blocks_of(open_store(io_backend=backend))
    small, small_data = in_place(blocks, tmp_path / "small", SMALL, offset)
    large, large_data = in_place(blocks, tmp_path / "large", LARGE, offset, seed=1)
    assert blocks.stats().read_bytes == 0
    with blocks.lease({small: Access.READ}) as (place,):
        assert (blocks.address + place) % 64 == 0
        assert same(view(blocks, small, place), small_data)
    assert same(read(blocks, large), large_data)
    assert same(read(blocks, large, 5000, 5003), large_data[5000:5003])
    blocks.flush()
    stats = blocks.stats()
    # Each of the service's pieces begins and ends inside a page.
    assert SMALL + LARGE <= stats.read_bytes == stats.in_place_read_bytes < 1.1 * (SMALL + LARGE)
    assert stats.written_bytes == stats.disk_bytes == 0


def test_reading_goes_past_the_page_cache(blocks, tmp_path):
    def from_the_drive():
        with open("/proc/self/io") as counters:
            return int(dict(line.split() for line in counters)["read_bytes:"])

    block, _ = in_place(blocks, tmp_path / "file", LARGE)
    before = from_the_drive()
    read(blocks, block), read(blocks, block)
    assert from_the_drive() - before >= 2 * LARGE


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("fate", ["deleted", "replaced", "renamed"])
def test_losing_the_path_is_harmless(blocks, tmp_path, size, fate):
    block, data = in_place(blocks, path := tmp_path / "file", size)
    (tmp_path / "other").write_bytes(bytes(2 * size))
    {
        "deleted": path.unlink,
        "replaced": lambda: (tmp_path / "other").replace(path),
        "renamed": lambda: path.rename(tmp_path / "other"),
    }[fate]()
    assert same(read(blocks, block), data)


@pytest.mark.parametrize("was_read", [False, True])
@pytest.mark.parametrize("change", ["edited", "truncated"])
def test_overwriting_the_file_is_an_error(blocks, tmp_path, was_read, change):
    block, _ = in_place(blocks, path := tmp_path / "file", LARGE)
    before = path.stat()
    if was_read:
        read(blocks, block)
    with open(path, "r+b") as file:
        file.seek(LARGE // 2)
        file.write(b"!") if change == "edited" else file.truncate()
    # Once there are checksums, even an edit that hides itself is found.
    os.utime(path, ns=(0, before.st_mtime_ns + (not was_read)))
    for _ in range(2):
        with pytest.raises(CorruptionError, match=r"file' has been changed.*weight"):
            read(blocks, block)
    blocks.clear(block)  # as loading a checkpoint does
    write(blocks, block, data := noise(LARGE, 5))
    assert same(read(blocks, block), data)


def test_touching_a_file_that_has_been_read_is_harmless(blocks, tmp_path):
    block, data = in_place(blocks, path := tmp_path / "file", LARGE)
    read(blocks, block)
    os.utime(path, ns=(0, 0))
    assert same(read(blocks, block), data)


def test_a_full_disk_leaves_it_in_place(blocks, tmp_path):
    block, data = in_place(blocks, tmp_path / "file", LARGE)
    with files_limited_to(64 * KIB), pytest.raises(StorageError, match="Cannot swap out"):
        write(blocks, block, noise(10, 1), 7)
    assert same(read(blocks, block), data)


def test_an_overwrite_that_fails_leaves_it_in_place(blocks, tmp_path):
    block, data = in_place(blocks, tmp_path / "file", SMALL)
    with pytest.raises(ZeroDivisionError), blocks.lease({block: Access.OVERWRITE}) as (place,):
        view(blocks, block, place)[:] = 1 // 0
    assert same(read(blocks, block), data)


def test_a_file_is_closed_with_its_last_block(blocks, tmp_path):
    def is_open():
        blocks.stats()
        links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        return str(tmp_path / "file") in links

    block, _ = in_place(blocks, tmp_path / "file", SMALL)
    assert is_open()
    blocks.free(block)
    assert not is_open()


def test_slices_that_are_used_often_stay(open_store, tmp_path):
    blocks, size = blocks_of(store := open_store()), 64 * KIB
    block, data = in_place(blocks, tmp_path / "file", 64 * size)
    misses = 0
    # More of the others pass between two uses of the favourite than the pool holds.
    for number in range(40 * 20):
        index = 1 + number % 63 if number % 20 else 0
        before = blocks.stats().read_bytes
        assert same(read_slice(blocks, block, 64, index), data[index * size :][:size])
        misses += not index and blocks.stats().read_bytes > before
    assert misses < 10
    assert final_stats(store).read_bytes <= 800 * (size + 4 * KIB)  # nothing on a guess


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_uses_matches_plain_memory(open_store, tmp_path, seed):
    chance, blocks = random.Random(seed), blocks_of(store := open_store())
    count, sizes = 8, [96 * KIB, 320 * KIB + 32, 1200 * KIB]
    pairs = [in_place(blocks, tmp_path / str(n), s, 8 * n, n) for n, s in enumerate(sizes)]
    originals = {path: path.read_bytes() for path in map(tmp_path.joinpath, "012")}
    for turn in range(150):
        number = chance.randrange(len(pairs))
        (block, data), size = pairs[number], sizes[number] // count
        first, end = sorted(chance.sample(range(len(data)), 2))
        match chance.choice("sssssrrwWucen"):
            case "s":
                index, *upcoming = chance.sample(range(count), 3)
                found = read_slice(blocks, block, count, index, upcoming)
                assert same(found, data[index * size :][:size]), turn
            case "r":
                assert same(read(blocks, block, first, end, turn % 2 == 0), data[first:end]), turn
            case "w":
                data[first:end] = noise(end - first, turn)
                write(blocks, block, data[first:end], first, turn % 2 == 0)
            case "W":
                data[:] = noise(len(data), turn)
                write(blocks, block, data, 0, turn % 2 == 0)
            case "u":
                others = [blocks.allocate(len(data), "state") for _ in range(3)]
                write(blocks, others[0], gradient := noise(len(data), turn))
                update, plainly = adam([block, *others])
                blocks.update([update], None)
                plainly([data, gradient, np.zeros_like(data), np.zeros_like(data)])
                for other in others:
                    blocks.free(other)
            case "c":
                blocks.clear(block)
                data[:] = 0
            case "e":
                evict_everything(engine_of(store))
            case "n":
                blocks.free(block)
                path = tmp_path / f"new{turn}"
                pairs[number] = in_place(blocks, path, len(data), turn, turn)
                originals[path] = path.read_bytes()
        check_books(engine_of(store))
    for block, data in pairs:
        assert same(read(blocks, block), data)
        blocks.free(block)
    check_empty(engine_of(store))
    assert all(path.read_bytes() == before for path, before in originals.items())
