"""Damaged, failing and full drives: a typed error, and nothing lost that could be kept."""

import errno
import os
import random

import numpy as np
import pytest
from oracle import final_stats
from store.books import check_books, check_empty
from store.raw import (
    KIB,
    MIB,
    adam,
    evict_everything,
    files_limited_to,
    filled,
    noise,
    read,
    same,
    view,
    write,
)

from swapstore import CorruptionError, StorageError
from swapstore.store import Access, blocks_of


def flip_bit(blocks, block, at=0):
    request, within = divmod(block.offset + at, blocks.geometry.request_size)
    with open(f"/proc/self/fd/{blocks.drives.files[0].fd}", "r+b", buffering=0) as file:
        offset = block.segment.places[request] + within
        (byte,) = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ 4]), offset)


@pytest.mark.parametrize("size", [100, 100_001, 2 * MIB + 1], ids=["small", "leased", "streamed"])
@pytest.mark.parametrize("prefetch", [False, True])
def test_a_flipped_bit_is_caught(open_store, backend, size, prefetch):
    store = open_store(io_backend=backend)
    blocks = blocks_of(store)
    store.put("victim", noise(size))
    store.put("bystander", noise(50_000))
    evict_everything(blocks)
    flip_bit(blocks, store._entries["victim"].block, size - 1)
    if prefetch:
        store.prefetch(["victim"])
    for _ in range(2):
        with pytest.raises(CorruptionError, match="'victim'"):
            store.get("victim")
    assert store.stats().checksum_errors >= 2
    assert same(store.get("bystander"), noise(50_000))
    store.put("victim", noise(size, 1))
    assert same(store.get("victim"), noise(size, 1))


def test_a_damaged_slab_takes_no_new_values(open_store):
    store = open_store()
    store.put("victim", noise(100))
    evict_everything(blocks_of(store))
    flip_bit(blocks_of(store), store._entries["victim"].block)
    with pytest.raises(CorruptionError):
        store.get("victim")
    store.put("new", noise(100))
    assert same(store.get("new"), noise(100))


def test_a_truncated_swap_file(open_store):
    store = open_store()
    store.put("x", noise(2 * MIB))
    os.ftruncate(blocks_of(store).drives.files[0].fd, MIB)
    with pytest.raises(StorageError, match="truncated"):
        store.get("x")


@pytest.mark.parametrize("size", [1000, 100 * KIB, 600 * KIB])
def test_a_full_disk_loses_nothing_and_recovers(open_store, size):
    store, count = open_store(), 0
    with files_limited_to(MIB):
        with pytest.raises(StorageError, match="Raise the file size limit"):
            while True:
                store.put(count, noise(size, count))
                count += 1
        assert count not in store
        assert all(same(store.get(key), noise(size, key)) for key in range(count))
        with pytest.raises(StorageError, match="Raise the file size limit"):
            store.flush()
    store.put(count, noise(size, count))
    store.flush()
    assert all(same(store.get(key), noise(size, key)) for key in range(count + 1))
    check_books(blocks_of(store))


def test_a_full_disk_does_not_stop_what_needs_no_more_of_it(open_store):
    blocks = blocks_of(open_store())
    old = [filled(blocks, 100 * KIB, seed) for seed in range(12)]
    blocks.flush()
    with files_limited_to(blocks.drives.files[0].size):
        new = [filled(blocks, 100 * KIB, seed) for seed in range(5)]
        for block, data in old * 3:
            with blocks.lease({block: Access.READ}) as (offset,):
                assert same(view(blocks, block, offset), data)
        assert all(same(read(blocks, block), data) for block, data in new)


@pytest.mark.parametrize("size", [100 * KIB, 2 * MIB], ids=["leased", "streamed"])
@pytest.mark.parametrize("error", [errno.EIO, errno.ENOSPC])
def test_a_failed_put_keeps_the_old_value_and_holds_nothing(open_store, disk, size, error):
    store = open_store()
    for key in range(9):
        store.put(key, noise(100 * KIB, key))
    disk.behave(fail_writes=100, error=error)
    with pytest.raises(StorageError, match=os.strerror(error)) as held:
        store.put(0, noise(size, 99))
    disk.behave()
    final_stats(store)  # a write that began on the failing disk may have yet to report
    store.flush()
    assert store.stats().io_errors
    assert store.stats().stored_bytes == 900 * KIB, held
    for key in range(9):
        assert same(store.get(key), noise(100 * KIB, key))
        store.delete(key)
    check_empty(blocks_of(store))


@pytest.mark.parametrize("seed", range(3))
def test_an_unreliable_disk_gives_the_right_value_or_an_error(open_store, disk, seed):
    store, model, errors = open_store("400KiB"), {}, 0
    disk.behave(seed, fail_reads=2, fail_writes=2, corrupt=2, shorten=10, interrupt=10)
    generator = random.Random(seed)
    for step in range(500):
        key, action = generator.randrange(30), generator.random()
        try:
            if action < 0.35 or key not in model:
                value = noise(generator.choice([500, 1500, 20_000, 70_000, 200_000]), step)
                store.put(key, value)
                model[key] = value
            elif action < 0.85:
                assert same(store.get(key), model[key])
            elif action < 0.97:
                store.prefetch([key])
            else:
                store.flush()
        except StorageError:
            errors += 1
        check_books(blocks_of(store))
    disk.behave()
    with blocks_of(store).monitor:
        while blocks_of(store).pipeline.running:
            blocks_of(store).monitor.wait()
    assert errors
    for key, value in model.items():
        assert same(store.get(key), value)
        store.delete(key)
    check_empty(blocks_of(store))


@pytest.mark.parametrize("size", [100 * KIB, 2 * MIB], ids=["in the pool", "streamed"])
def test_a_failed_update_loses_its_results_until_they_are_overwritten(open_store, size):
    blocks = blocks_of(open_store())
    (weight, _), (gradient, data) = filled(blocks, size), filled(blocks, size, 1)
    moments = [blocks.allocate(size, name) for name in ("mean", "square")]
    evict_everything(blocks)
    flip_bit(blocks, weight, size - 1)
    blocks.update([adam([weight, gradient, *moments])[0]], "step")
    for call in (blocks.flush, lambda: blocks.update([adam([weight, gradient, *moments])[0]], 0)):
        with pytest.raises(CorruptionError, match="are lost"):
            call()
    check_books(blocks)
    blocks.prefetch([weight, *moments])
    for block in (weight, *moments):
        with pytest.raises(CorruptionError, match=f"{block.name} are lost"):
            read(blocks, block)
        with pytest.raises(CorruptionError):
            write(blocks, block, noise(10))
    assert same(read(blocks, gradient), data)

    write(blocks, weight, data)
    for block in moments:
        blocks.clear(block)
    blocks.flush()
    assert same(read(blocks, weight), data)
    assert not np.any(read(blocks, moments[0]))


@pytest.mark.parametrize("size", [400, 100 * KIB, 2 * MIB], ids=["small", "leased", "streamed"])
@pytest.mark.parametrize("pending", [False, True], ids=["at rest", "awaiting an update"])
def test_a_failed_block_raises_until_it_is_overwritten_or_cleared(open_store, size, pending):
    blocks = blocks_of(open_store())
    (weight, _), (gradient, data) = filled(blocks, size), filled(blocks, size, 1)
    mean, square = (blocks.allocate(size, name) for name in ("mean", "square"))
    if pending:
        blocks.update([adam([weight, gradient, mean, square])[0]], "step")
    for block in (weight, mean):
        blocks.mark_failed(block, StorageError("Half loaded."))
    check_books(blocks)
    for block in (weight, mean):
        with pytest.raises(StorageError, match=f"{block.name} are lost. Half loaded"):
            read(blocks, block)
        with pytest.raises(StorageError, match="Half loaded"):
            write(blocks, block, noise(10))
    with pytest.raises(StorageError, match="Half loaded"):
        blocks.flush()
    assert same(read(blocks, gradient), data)

    write(blocks, weight, data)
    blocks.clear(mean)
    evict_everything(blocks)
    assert same(read(blocks, weight), data)
    assert not np.any(read(blocks, mean))
