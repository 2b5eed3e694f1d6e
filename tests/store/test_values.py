"""What goes into a Store comes back."""

import gc
import pickle

import numpy as np
import pytest
import torch
from daemons import engine_of
from oracle import assert_went_to_disk
from store.books import check_empty
from store.raw import KIB, MIB, evict_everything, noise, same

from swapstore import BudgetError, StorageError
from swapstore.store import blocks_of

pytestmark = pytest.mark.usefixtures("either_store")

TORCH_DTYPES = (
    "bool uint8 int8 int16 uint16 int32 int64 float16 bfloat16 float32 float64 "
    "float8_e4m3fn float8_e5m2 complex64 complex128"
)
NUMPY_DTYPES = [
    *("?", "u1", "<f2", ">f4", ">i8", "g", "c16", "M8[ns]", "m8[D]", "S3", "U5", "V7"),
    [("id", ">u2"), ("position", "f4", (3,)), ("tag", "S1")],
]


def push_out(store):
    evict_everything(engine_of(store))
    assert store.stats().resident_bytes == 0


def bits(tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return plain.reshape(-1).view(torch.uint8).numpy()


def layouts(value):
    """Of a 37 x 11 x 5 tensor or array."""
    return [
        value,
        value[3, 2, 1, ...],
        value[:0],
        value[:, 4:4],
        value[5, 0, :3],
        value[7:],
        value[::3, 1::2],
        value.swapaxes(0, 2),
        value[:1, :1, 2],
    ]


@pytest.mark.parametrize("name", TORCH_DTYPES.split())
def test_tensors(open_store, name):
    store, dtype = open_store("512KiB"), getattr(torch, name)
    raw = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, 2035 * dtype.itemsize)
    base = torch.from_numpy(raw.astype(np.uint8)).view(dtype).view(37, 11, 5)
    values = [*layouts(base), base[0, 0].expand(9, 5)]
    for key, value in enumerate(values):
        store.put(key, value)
    push_out(store)
    for key, value in enumerate(values):
        back = store.get(key)
        assert (type(back), back.dtype, back.shape) == (torch.Tensor, dtype, value.shape)
        assert back.is_contiguous()
        assert same(bits(back), bits(value))
    assert_went_to_disk(store)


@pytest.mark.parametrize("dtype", [*map(np.dtype, NUMPY_DTYPES)], ids=str)
def test_arrays(open_store, dtype):
    store = open_store("512KiB")
    base = np.frombuffer(noise(2035 * dtype.itemsize).tobytes(), dtype).reshape(37, 11, 5)
    values = [*layouts(base), base[::-1], np.broadcast_to(base[0, 0], (9, 5))]
    for key, value in enumerate(values):
        store.put(key, value)
    push_out(store)
    for key, value in enumerate(values):
        back = store.get(key)
        assert (type(back), back.dtype, back.shape) == (np.ndarray, dtype, value.shape)
        assert back.flags.writeable and back.flags.c_contiguous
        assert same(back, value)
    assert_went_to_disk(store)


def test_lazy_bits_and_autograd_are_resolved(open_store):
    store, base = open_store(), torch.randn(300, dtype=torch.complex64)
    weight = torch.nn.Parameter(torch.randn(7))
    values = [base.conj(), base.conj().imag, base[:1].conj().imag, weight, weight * 2]
    for key, value in enumerate(values):
        store.put(key, value)
        back = store.get(key)
        assert torch.equal(back, value)
        assert not (back.requires_grad or back.is_conj() or back.is_neg())
    store.put("scalar", np.float32(1.5))
    assert store.get("scalar") == np.float32(1.5)


@pytest.mark.parametrize("budget", ["64KiB", "1MiB"])
def test_sizes_round_every_boundary_and_beyond_the_pool(open_store, backend, budget):
    store = open_store(budget, io_backend=backend)
    capacity = blocks_of(store).capacity
    edges = [1, 64, 2048, 4096, 8192, 65536, capacity // 2, capacity, 2 * capacity]
    sizes = sorted({edge + step for edge in edges for step in (-1, 0, 1)})
    for size in sizes:
        store.put(size, noise(size, size))
    for size in sizes:
        assert same(store.get(size), noise(size, size))
    assert_went_to_disk(store, 2 * capacity)


@pytest.mark.parametrize("count", [10, 50_000, 500_000])
def test_copies_in_and_out_are_independent(open_store, count):
    store, value = open_store(), torch.ones(count)
    store.put("x", value)
    value.zero_()
    store.get("x").zero_()
    kept = store.get("x")
    store.put("x", value)
    store.close()
    assert torch.equal(kept, torch.ones(count))


def test_overwrite_delete_and_missing_keys(open_store):
    store = open_store()
    store.put(("layer", 1), torch.ones(500_000))
    store.put(("layer", 1), np.arange(3))
    assert same(store.get(("layer", 1)), np.arange(3))
    assert store.stats().stored_bytes == 24
    store.delete(("layer", 1))
    assert ("layer", 1) not in store
    for call in (store.get, store.delete, lambda key: store.prefetch([key])):
        with pytest.raises(KeyError, match="layer"):
            call(("layer", 1))
    check_empty(engine_of(store))


def test_bad_values_are_refused_and_change_nothing(open_store):
    store, hollow = open_store(), torch.ones(5)
    hollow.untyped_storage().resize_(0)
    store.put("x", torch.ones(2))
    bad = [None, [1.0], b"bytes", np.array([object()]), np.ma.masked_array([1]), hollow]
    for value in [*bad, torch.eye(2).to_sparse(), torch.empty(2, device="meta")]:
        with pytest.raises(TypeError, match="Cannot store 'x'"):
            store.put("x", value)
    with pytest.raises(TypeError, match="unhashable"):
        store.put([], torch.ones(2))
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(store)
    assert store.get("x").tolist() == [1, 1]
    assert store.stats().stored_bytes == 8


def test_use_after_close(open_store):
    with open_store() as store:
        store.put("x", torch.ones(2))
    store.close()
    calls = [store.flush, store.stats, store.__enter__, lambda: store.put("y", torch.ones(0))]
    calls += [lambda: store.get("x"), lambda: store.delete("x"), lambda: "x" in store]
    for call in [*calls, lambda: store.prefetch([])]:
        with pytest.raises(StorageError, match="closed"):
            call()


@pytest.mark.parametrize("budget", ["1MiB", "1MB"])
def test_a_full_ram_only_store_refuses_and_loses_nothing(open_store, budget):
    store = open_store(budget, nvme_path=None)
    for key in range(9):
        store.put(key, noise(104 * KIB, key))
    for key, size in [(0, 200 * KIB), ("new", 200 * KIB), ("new", 2 * MIB)]:
        with pytest.raises(BudgetError, match=r"at least \dMiB, or give the store an nvme_path"):
            store.put(key, noise(size))
    store.flush()
    assert "new" not in store
    assert all(same(store.get(key), noise(104 * KIB, key)) for key in range(9))
    assert store.stats().requests == 0


def test_a_fragmented_ram_only_store_repacks(open_store):
    store = open_store("1MiB", nvme_path=None)
    for key in range(16):
        store.put(key, noise(64 * KIB, key))
    for key in range(0, 16, 2):
        store.delete(key)
    store.put("large", noise(512 * KIB))
    assert same(store.get("large"), noise(512 * KIB))
    assert all(same(store.get(key), noise(64 * KIB, key)) for key in range(1, 16, 2))


@pytest.mark.not_on("service", reason="it looks inside the embedded store")
def test_replaced_values_leave_no_records_behind(open_store):
    store = open_store()

    def records_after(count):
        for i in range(count):
            store.put(i % 3, noise(3000))
        gc.collect()
        kind = type(store._entries[0].block.segment)
        return sum(type(item) is kind for item in gc.get_objects())

    before = records_after(1)
    assert records_after(12_000) - before < 5000


def test_padding_between_large_values_never_costs_room(open_store):
    store = open_store(128 << 20, nvme_path=None)
    for key in range(32):
        store.put(key, torch.full((1 << 20,), float(key)))
    assert all(store.get(key).eq(key).all() for key in range(32))
