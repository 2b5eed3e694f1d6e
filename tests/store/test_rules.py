"""Updates with arrays of very different widths. The oracle is one call of the kernel, in RAM."""

import os

import numpy as np
import pytest
from daemons import engine_of
from store.books import check_books
from store.raw import KIB, evict_everything, noise, read, same, write

from swapstore import CorruptionError
from swapstore.aio import DRIVE_SHIFT
from swapstore.kernels.arrays import Array
from swapstore.kernels.rules import AdamRule
from swapstore.store import Update, blocks_of

# Round a block, a page of each width, and several pages of the narrowest array.
COUNTS = [1, 31, 32, 33, 513, 4096, 4097, 65_536, 65_569, 530_001]


def family_of(blocks, rule, count, given):
    """An update, and its blocks' bytes. All but the first `given` blocks are blank."""
    members, arrays = [], []
    for number, array in enumerate(rule.arrays):
        size = array.length(count) * array.width
        members.append(blocks.allocate(size, f"{array.name} of {count}", array.name))
        arrays.append(noise(size, count + number) * np.uint8(number < given))
        if number < given:
            write(blocks, members[-1], arrays[-1], cache=False)
    return Update(members, count, rule), arrays


def step(blocks, families):
    blocks.update([Update(u.blocks, u.count, u.rule) for u, _ in families], "step")
    for update, arrays in families:
        update.rule.run([array.ctypes.data for array in arrays], update.count)


def assert_as_in_ram(blocks, families):
    for update, arrays in families:
        for block, array in zip(update.blocks, arrays, strict=True):
            assert same(read(blocks, block, cache=False), array), block.name


@pytest.mark.parametrize(
    ("budget", "request_size", "counts"),
    [
        ("64KiB", None, COUNTS),  # six staging buffers of two pages
        ("1MiB", None, COUNTS),  # slabs, and a buffer for each array
        ("4MiB", "128KiB", COUNTS),  # six buffers, with large pages
        ("32MiB", "1MiB", [40, 50, 60, 70_000, 2_200_033]),  # large arrays with scales in slabs
    ],
)
def test_any_count_at_any_budget(
    open_store, either_store, narrow_rule, budget, request_size, counts
):
    store = open_store(budget, request_size=request_size)
    blocks, engine = blocks_of(store), engine_of(store)
    rule = narrow_rule("float32")
    families = [family_of(blocks, rule, n, given=2 + 8 * (i % 2)) for i, n in enumerate(counts)]
    step(blocks, families)
    step(blocks, families)  # on whatever stayed in the pool
    store.flush()
    evict_everything(engine)
    before = store.stats().read_bytes
    step(blocks, families)
    store.flush()
    assert store.stats().read_bytes - before >= sum(a.nbytes for _, of in families for a in of)
    evict_everything(engine)
    assert_as_in_ram(blocks, families)
    if not engine.geometry.padding:  # the books know no padded regions
        check_books(engine)


def test_without_drives(open_store, narrow_rule):
    blocks = blocks_of(open_store("32MiB", nvme_path=None))
    families = [family_of(blocks, narrow_rule("float32"), count, given=5) for count in COUNTS]
    step(blocks, families)
    assert_as_in_ram(blocks, families)


def test_each_byte_moves_once(open_store, narrow_rule):
    blocks = blocks_of(open_store("64KiB"))
    update, arrays = family = family_of(blocks, narrow_rule("float32"), 512 * KIB, given=10)
    evict_everything(blocks)
    before = blocks.stats()
    step(blocks, [family])
    blocks.flush()
    after, total = blocks.stats(), sum(array.nbytes for array in arrays)
    assert after.read_bytes - before.read_bytes == total
    assert after.written_bytes - before.written_bytes == total - update.blocks[1].nbytes


def test_a_damaged_scale_is_named(open_store, narrow_rule):
    blocks = blocks_of(open_store("64KiB"))
    update, _ = family = family_of(blocks, narrow_rule("float32"), 1_100_000, given=10)
    evict_everything(blocks)
    place = update.blocks[6].segment.places[1] % (1 << DRIVE_SHIFT)
    with open(f"/proc/self/fd/{blocks.drives.files[0].fd}", "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), b"\xff", place + 5000)
        os.fsync(file.fileno())
    step(blocks, [family])
    with pytest.raises(CorruptionError, match="Checksum mismatch in square_scale"):
        read(blocks, update.blocks[0])


def test_what_a_kernel_would_overrun_is_refused(open_store):
    blocks = blocks_of(open_store())
    with pytest.raises(ValueError, match="do not fit Adam"):
        Update([blocks.allocate(400, "array") for _ in range(4)], 101, AdamRule("float32"))
    with pytest.raises(ValueError, match="block of 48 is no power of two"):
        Array("scale", "bfloat16", block=48)
