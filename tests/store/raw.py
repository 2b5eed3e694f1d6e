"""Bytes in and out of a BlockStore, and Adam updates with their oracle."""

import contextlib
import resource

import numpy as np

from swapstore.kernels import FORMATS
from swapstore.kernels.rules import AdamRule
from swapstore.store import Update

KIB, MIB = 1 << 10, 1 << 20
WIDTHS = {dtype: [array.width for array in AdamRule(dtype).arrays] for dtype in FORMATS}


def noise(size, seed=0):
    """Any mixture of these bytes is a small positive number in every float format."""
    return np.random.default_rng(seed).integers(0x20, 0x40, size, dtype=np.uint8)


def write(store, block, data, first=0, cache=True):
    store.write(block, first, first + len(data), data.ctypes.data, data, cache)


def read(store, block, first=0, end=None, cache=True):
    data = np.full((block.nbytes if end is None else end) - first, 0xEE, np.uint8)
    store.read(block, first, first + len(data), data.ctypes.data, data, cache)
    return data


def filled(store, size, seed=0, cache=True):
    block, data = store.allocate(size, f"block {seed}"), noise(size, seed)
    write(store, block, data, cache=cache)
    return block, data


def evict_everything(store):
    """Whatever is read next then comes from disk."""
    store.flush()
    with store.monitor:
        store.demand._evict_all()


def view(store, block, offset):
    return np.frombuffer(store.memory, np.uint8, block.nbytes, offset)


def same(first, second):
    return first.tobytes() == second.tobytes()


def adam(blocks, dtype="float32"):
    """An update of the blocks, and a function that does the same to arrays."""
    rule = AdamRule(dtype, 3, 1e-3, 0.9, 0.99, 1e-4, 0.01, True, False, gradient_scale=0.5)
    count = blocks[2].nbytes // 4
    update = Update(list(blocks), count, rule)
    return update, lambda arrays: rule.run([array.ctypes.data for array in arrays], count)


@contextlib.contextmanager
def files_limited_to(size):
    """To a swap file, this is a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
