"""Corners of leases and updates that the state machine does not reach."""

import numpy as np
import pytest
from store.books import check_books, check_empty
from store.raw import KIB, adam, evict_everything, filled, noise, read, same, view

from swapstore import BudgetError
from swapstore.store import Access, blocks_of


def crowd(blocks):
    """Puts the store under pressure, and then empties the pool."""
    for block in [filled(blocks, 100 * KIB, seed)[0] for seed in range(12)]:
        blocks.free(block)
    evict_everything(blocks)


def test_a_lease_of_the_whole_pool_succeeds_and_a_larger_one_names_its_blocks(open_store):
    blocks = blocks_of(open_store())
    quarter = blocks.capacity // 4 // 4096 * 4096
    pairs = [filled(blocks, size, seed) for seed, size in enumerate([quarter, 30 * KIB] * 5)]
    chosen = pairs[0:8:2]
    with blocks.lease({block: Access.READ for block, _ in chosen}) as offsets:
        for (block, data), offset in zip(chosen, offsets, strict=True):
            assert same(view(blocks, block, offset), data)
    with pytest.raises(BudgetError, match=r"block 0 and block 2.*at least 2MiB"):
        blocks.lease({block: Access.READ for block, _ in pairs[::2]})
    check_books(blocks)


def test_copies_go_round_a_pool_that_lasting_leases_fill(open_store):
    blocks = blocks_of(open_store())
    hog = blocks.allocate(blocks.capacity, "hog")
    with blocks.lease({hog: Access.WRITE}, lasting=True):
        block, data = filled(blocks, 100 * KIB)
        assert same(read(blocks, block), data)
        with pytest.raises(BudgetError):
            blocks.lease({block: Access.READ})


def test_an_abandoned_overwrite_restores_what_is_on_disk(open_store):
    blocks = blocks_of(open_store())
    block, data = filled(blocks, 100 * KIB)
    crowd(blocks)
    with pytest.raises(ZeroDivisionError), blocks.lease({block: Access.OVERWRITE}) as (offset,):
        view(blocks, block, offset)[:] = 0
        raise ZeroDivisionError
    assert same(read(blocks, block), data)


def test_finalizers_may_come_in_any_order(open_store):
    blocks = blocks_of(open_store())
    block, _ = filled(blocks, 100 * KIB)
    crowd(blocks)
    lease = blocks.lease({block: Access.OVERWRITE})
    blocks.free(block)
    blocks.clear(block)
    del lease
    check_empty(blocks)


def test_clearing_does_not_cancel_a_free_that_awaits_an_update(open_store, disk):
    blocks = blocks_of(open_store())
    family = [filled(blocks, 100 * KIB, seed)[0] for seed in range(4)]
    crowd(blocks)
    disk.held = 1
    blocks.update([adam(family)[0]], "step")
    for block in family:
        blocks.free(block)
        blocks.clear(block)
    assert blocks.stats().stored_bytes == 400 * KIB
    disk.held = 0
    check_empty(blocks)


def test_edits_after_an_update_under_a_lasting_lease_are_kept(open_store):
    blocks = blocks_of(open_store())
    family = [filled(blocks, 50 * KIB, seed)[0] for seed in range(4)]
    crowd(blocks)
    with blocks.lease({family[0]: Access.WRITE}, lasting=True) as (offset,):
        blocks.update([adam(family)[0]], "step")
        blocks.finish_updates()
        view(blocks, family[0], offset)[:] = 7
    crowd(blocks)
    assert np.all(read(blocks, family[0]) == 7)


def test_a_second_writer_does_not_corrupt_the_checksums(open_store):
    blocks = blocks_of(open_store())
    block, _ = filled(blocks, 50 * KIB)
    crowd(blocks)
    # The first half of a `write`, which has yet to end its lease when another thread comes by.
    first = blocks.lease_for_copying(block, 0, block.nbytes, writing=True, cache=True)
    assert first.sums is not None
    with first, blocks.lease({block: Access.WRITE}) as (offset,):
        view(blocks, block, offset)[:] = 7
    crowd(blocks)
    assert np.all(read(blocks, block) == 7)


@pytest.mark.parametrize("size", [400, 200 * KIB])
def test_updates_may_share_a_gradient(open_store, size):
    blocks = blocks_of(open_store())
    gradient = filled(blocks, size, 99)
    families = [[filled(blocks, size, 3 * i + role) for role in range(3)] for i in range(3)]
    updates = []
    for weight, *moments in families:
        members, arrays = zip(weight, gradient, *moments, strict=True)
        update, oracle = adam(members)
        updates.append(update)
        oracle(arrays)
    blocks.update(updates, "step")
    blocks.clear(gradient[0])
    check_books(blocks)
    for family in families:
        assert all(same(read(blocks, block), data) for block, data in family)


def test_an_update_of_no_elements(open_store):
    blocks = blocks_of(open_store())
    blocks.update([adam([blocks.allocate(0, "empty") for _ in range(4)])[0]], "step")
    blocks.flush()
    assert blocks.stats().stored_bytes == 0


def test_ram_only_finishes_updates_that_free_room_before_it_refuses(open_store):
    blocks = blocks_of(open_store("1MiB", nvme_path=None))
    family = [filled(blocks, 256 * KIB, seed)[0] for seed in range(4)]
    blocks._scheduler._update_window = 0  # as if earlier updates were still running
    blocks.update([adam(family)[0]], "step")
    blocks.free(family[1])
    block, _ = filled(blocks, 256 * KIB, 9)
    assert same(read(blocks, block), noise(256 * KIB, 9))
