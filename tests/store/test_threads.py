"""Several threads at once, closing under them, and Ctrl-C."""

import itertools
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from daemons import engine_of
from oracle import assert_went_to_disk
from store.books import check_books, check_empty
from store.raw import KIB, MIB, adam, filled, noise, read, same, view

from swapstore import StorageError
from swapstore.store import Access, BlockStore, blocks_of, monitor

pytestmark = pytest.mark.usefixtures("either_store")


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def in_threads(count, work, store):
    with ThreadPoolExecutor(count) as pool:
        try:
            return list(pool.map(work, range(count), timeout=100))
        except BaseException:
            store.close()  # or a deadlock would keep the pool from shutting down
            raise


@pytest.mark.parametrize("budget", ["64KiB", "400KiB"])
def test_threads_keep_their_own_values(open_store, backend, budget):
    store = open_store(budget, io_backend=backend)
    capacity = blocks_of(store).capacity

    def work(me):
        generator, model = random.Random(me), {}
        for step in range(80):
            key, action = (me, generator.randrange(5)), generator.random()
            if action < 0.35 or key not in model:
                size = int(capacity * generator.choice([0.001, 0.05, 0.3, 0.5, 1.2]))
                model[key] = noise(size, step)
                store.put(key, model[key])
            elif action < 0.8:
                assert same(store.get(key), model[key])
            elif action < 0.87:
                store.prefetch(model)
            elif action < 0.9:
                store.flush()
            else:
                store.delete(key)
                del model[key]
        for key in model:
            store.delete(key)

    in_threads(6, work, store)
    assert_went_to_disk(store)
    check_empty(engine_of(store))


def test_a_shared_key_always_has_one_whole_value(open_store):
    store = open_store("128KiB")
    values = {size: noise(size, size) for size in (100, 20_000, 39_000, 200_000)}
    store.put("shared", values[100])

    def work(me):
        for value in [*values.values()] * 15:
            if me % 2:
                store.put("shared", value)
            seen = store.get("shared")
            assert same(seen, values[len(seen)])

    in_threads(4, work, store)
    check_books(engine_of(store))


def test_leases_that_each_need_most_of_the_pool_take_turns_with_updates(open_store, backend):
    store = open_store("400KiB", io_backend=backend)
    blocks = blocks_of(store)

    def work(me):
        size = [blocks.capacity // 4 // 4096 * 4096, 40 * KIB, 1000][me % 3]
        family = dict(filled(blocks, size, 4 * me + role) for role in range(4))
        for step in range(12):
            update, oracle = adam(list(family))
            blocks.update([update], me)
            oracle(family.values())
            with blocks.lease(dict.fromkeys(family, Access.WRITE)) as offsets:
                for (block, data), offset in zip(family.items(), offsets, strict=True):
                    assert same(view(blocks, block, offset), data)
                    view(blocks, block, offset)[:100] = data[:100] = noise(100, step)
        for block, data in family.items():
            assert same(read(blocks, block), data)
            blocks.free(block)

    in_threads(6, work, store)
    assert_went_to_disk(store)
    check_empty(engine_of(store))


@pytest.mark.parametrize("steps", [1, 10, 40])
def test_closing_stops_working_threads_with_an_error(open_store, backend, steps):
    store, progress = open_store("128KiB", io_backend=backend), threading.Semaphore(0)

    def work(me):
        if me == 0:
            for _ in range(steps):
                progress.acquire()
            store.close()
            return
        with pytest.raises(StorageError, match="closed"):
            for step in itertools.count():
                value = noise([100, 30_000, 200_000][(me + step) % 3], step)
                store.put(me, value)
                assert same(store.get(me), value)
                progress.release()

    in_threads(5, work, store)
    assert blocks_of(store).is_closed
    if isinstance(blocks_of(store), BlockStore):
        assert not blocks_of(store).monitor._helper.is_alive()


@pytest.fixture
def default_ctrl_c():
    """A shell starts background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("default_ctrl_c")
@pytest.mark.not_on("service", reason="it looks inside the embedded store")
def test_ctrl_c_while_waiting_for_the_disk_leaves_the_store_usable(open_store, disk, monkeypatch):
    store = open_store()
    store.put("x", noise(2 * MIB))
    disk.held = 1
    monkeypatch.setattr(monitor, "stall_label", lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        store.get("x")
    disk.held = 0
    monkeypatch.undo()
    assert same(store.get("x"), noise(2 * MIB))


@pytest.mark.usefixtures("default_ctrl_c")
@pytest.mark.not_on("service", reason="it looks inside the embedded store")
def test_ctrl_c_at_any_step_leaves_the_store_usable(open_store):
    """Sends the signal after each native call in turn, which is where Python delivers it."""
    store = open_store("128KiB")
    values = [noise(30_000, key) for key in range(4)]
    for key, value in enumerate(values):
        store.put(key, value)

    def interrupt(frame, event, argument):
        in_store = "swapstore" in frame.f_globals["__name__"]
        if event == "c_return" and in_store and next(calls) == target:
            signal.raise_signal(signal.SIGINT)

    interrupted = 0
    for target in range(120):  # noqa: B007 (read by `interrupt`)
        calls = itertools.count()
        try:
            sys.setprofile(interrupt)
            for key in range(4):
                store.get(key)
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.setprofile(None)
        assert not blocks_of(store).monitor.is_mine()
        assert all(same(store.get(key), value) for key, value in enumerate(values))
    assert interrupted == 120
    check_books(engine_of(store))
