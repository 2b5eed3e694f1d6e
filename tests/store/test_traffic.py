"""How many bytes and requests reach the drives."""

import re
from pathlib import Path

import pytest
from daemons import engine_of
from oracle import final_stats
from store.raw import KIB, MIB, evict_everything, noise, same

from swapstore.store import blocks_of

pytestmark = pytest.mark.usefixtures("either_store")

SIZE = 256 * KIB


def put_all(store, count, size=SIZE):
    for key in range(count):
        store.put(key, noise(size, key))


def get_all(store, keys, size=SIZE):
    for key in keys:
        assert same(store.get(key), noise(size, key))


def test_what_fits_does_no_io(open_store):
    store = open_store("8MiB")
    for _ in range(3):
        put_all(store, 24)
        store.prefetch(range(24))
        get_all(store, range(24))
    stats = final_stats(store)
    assert (stats.requests, stats.disk_bytes, stats.stall_seconds) == (0, 0, 0)
    assert stats.resident_bytes == stats.stored_bytes == 24 * SIZE


def test_clean_values_are_not_written_again(open_store):
    store = open_store("4MiB")
    put_all(store, 32)
    store.flush()
    assert store.stats().written_bytes == 32 * SIZE
    get_all(store, [*range(32)] * 2)
    store.flush()
    stats = store.stats()
    assert stats.written_bytes == stats.disk_bytes == 32 * SIZE
    assert stats.read_bytes >= 32 * SIZE


def test_overwriting_reads_nothing_and_reuses_swap_space(open_store):
    store = open_store("4MiB")
    for _ in range(3):
        put_all(store, 32)
    assert final_stats(store).read_bytes == 0
    assert engine_of(store).drives.files[0].size <= 36 * SIZE


def test_every_drive_gets_its_share(tmp_path, open_store, backend):
    folders = [tmp_path / name for name in "abc"]
    store = open_store("4MiB", nvme_path=folders, io_backend=backend)
    put_all(store, 32)
    get_all(store, range(32))
    stats = final_stats(store)
    assert [drive.path for drive in stats.drives] == list(map(str, folders))
    for drive in stats.drives:
        assert drive.written_bytes == pytest.approx(stats.written_bytes / 3, rel=0.1)
        assert drive.read_bytes == pytest.approx(stats.read_bytes / 3, rel=0.1)


def test_counters_agree_with_the_kernel(open_store, backend):
    def kernel_counts():
        text = Path("/proc/self/io").read_text()
        return [int(count) for count in re.findall(r"^(?:read|write)_bytes: (\d+)", text, re.M)]

    store = open_store("8MiB", io_backend=backend)
    read, written = kernel_counts()
    put_all(store, 96)
    get_all(store, range(96))
    stats = final_stats(store)
    assert min(stats.read_bytes, stats.written_bytes) >= 16 * MIB
    # The kernel counts the file system's own records too.
    expected = [read + stats.read_bytes, written + stats.written_bytes]
    assert kernel_counts() == pytest.approx(expected, abs=MIB)


def test_small_values_share_requests(open_store):
    store = open_store("8MiB")
    put_all(store, 4000, 4000)
    get_all(store, range(4000), 4000)
    stats = final_stats(store)
    assert stats.read_bytes >= 8 * MIB
    assert stats.requests < 4000 / 6
    assert stats.disk_bytes < 1.1 * stats.stored_bytes


def test_prefetch_turns_misses_into_hits(open_store):
    store = open_store("4MiB")
    put_all(store, 40)
    before = final_stats(store)
    get_all(store, [3, 1])
    assert store.stats().prefetch_misses == before.prefetch_misses + 2

    store.prefetch([9, 5, 7, 2])
    before = final_stats(store)
    get_all(store, [9, 5, 7, 2])
    after = store.stats()
    assert after.prefetch_hits == before.prefetch_hits + 4
    assert after.prefetch_misses == before.prefetch_misses


def test_prefetching_more_than_fits_reads_each_value_once(open_store):
    store = open_store("4MiB")
    put_all(store, 40)
    store.flush()
    store.prefetch(range(40))
    for key in range(40):
        final_stats(store)
        get_all(store, [key])
    stats = store.stats()
    assert stats.read_bytes <= 40 * SIZE
    assert stats.prefetch_hits >= 20


@pytest.mark.not_on("service", reason="it looks inside the embedded store")
def test_a_value_prefetched_in_vain_can_be_prefetched_again(open_store):
    store = open_store("1MiB")
    put_all(store, 8)
    segment = store._entries[0].block.segment
    for _ in range(2):
        assert not segment.filled
        store.prefetch([0])
        final_stats(store)
        assert segment.filled
        evict_everything(engine_of(store))


def test_a_cyclic_scan_keeps_part_of_itself_in_the_pool(open_store):
    """With two thirds of the values fitting, LRU would still read every one each time."""
    store = open_store("8MiB")
    count = blocks_of(store).capacity // SIZE * 3 // 2
    put_all(store, count)
    get_all(store, [*range(count)] * 2)
    before = final_stats(store)
    get_all(store, [*range(count)] * 4)
    after = final_stats(store)
    assert 0.3 < (after.read_bytes - before.read_bytes) / (4 * count * SIZE) < 0.6
