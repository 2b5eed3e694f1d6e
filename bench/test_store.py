"""`put` and `get` of far more than the pool holds, copies included."""

import pytest
import torch

import swapstore

SHAPES = {"64 of 16 MiB": (64, 4 << 20), "20,000 of 16 KiB": (20_000, 4 << 10)}


@pytest.fixture(params=SHAPES.values(), ids=list(SHAPES))
def filled(request, folder):
    count, elements = request.param
    value = torch.randn(elements)
    with swapstore.Store(folder, "128MiB") as store:
        for key in range(count):
            store.put(key, value)
        yield store, range(count), value


def test_put(benchmark, filled):
    store, keys, value = filled

    def put_all():
        for key in keys:
            store.put(key, value)
        store.flush()

    benchmark.pedantic(put_all, rounds=3)
    assert store.stats().written_bytes >= 3 * len(keys) * value.nbytes


def test_get(benchmark, filled):
    store, keys, value = filled

    def get_all():
        store.prefetch(keys)
        for key in keys:
            last = store.get(key)
        return last

    assert torch.equal(benchmark.pedantic(get_all, rounds=3), value)
