"""Whatever one client sends, the others are served."""

import contextlib
import os
import random
import signal
import threading

import msgspec
import pytest
from daemons import engine_of, eventually, serving
from store.books import check_empty
from store.raw import KIB, MIB, noise, same

import swapstore
from swapstore.service import connection, sockets
from swapstore.service import messages as m
from swapstore.store import Access, blocks_of

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


def greet(stack, path, hello):
    channel = sockets.Channel(stack.enter_context(sockets.dial(path, 10)))
    channel.socket.sendall(m.framed(hello))
    reply = m.replies.decode(channel.receive(m.MAX_BYTES, with_file=True))
    for fd in channel.files:
        os.close(fd)
    return channel, reply


def random_batch(chance, number):
    """Well formed, and mostly about blocks that exist, so that it gets past the first checks."""
    size = lambda: chance.choice([0, 1, 256, 256, 256, 64 * KIB, MIB, 1 << 61])  # noqa: E731
    block = lambda: chance.randrange(7)  # noqa: E731
    flag = lambda: chance.random() < 0.5  # noqa: E731
    if number == 0:
        sizes = [chance.choice([256, 64 * KIB])] * 4 + [size(), size(), size()]
        return m.Batch(0, [m.Allocate(i, nbytes, "n", "g") for i, nbytes in enumerate(sizes)], None)
    settings = {"dtype": chance.choice(["float32"] * 8 + ["float64", "x", 9]), "lr": 0.5}
    rule = chance.choice(["Adam"] * 15 + ["Eve"]), settings | {"step": chance.choice([1, 1, 1, 0])}
    operands = chance.choice([[0, 1, 2, 3]] * 3 + [[block() for _ in range(4)], []])
    notes = [m.Clear(block()), m.Prefetch([block()]), m.Rename(block(), "\n"), m.SkippedStep()] * 4
    notes += [m.Free(block()), m.Release(number - 1, flag()), m.Release(number - 1, False, b"1234")]
    requests = [
        m.Lease(
            number,
            [(block(), chance.choice([*Access])) for _ in range(chance.randrange(3))],
            flag(),
        ),
        m.Copy(number, block(), 0, size(), flag(), flag()),
        m.Stream(block(), chance.choice([0, 1]), size(), flag()),
        m.Update(block(), [rule], [m.Operands(operands, chance.choice([64, 16 * KIB]), 0)]),
        m.MarkFailed(block(), "failed"),
        m.ClearIfLost(block()),
        m.Finish(flag()),
        m.Count(),
    ]
    return m.Batch(number, chance.sample(notes, chance.randrange(3)), chance.choice(requests))


def garbled(chance, frame):
    at = chance.randrange(4, len(frame))
    return chance.choice(
        [
            frame[:at] + chance.randbytes(1) + frame[at + 1 :],
            frame[:at],
            chance.randbytes(40),
            m.LENGTH.pack(m.MAX_BYTES + 1),
            m.LENGTH.pack(100_000) + b"\x91" * 100_000,
            m.framed({"version": [None]}),
        ]
    )


def misbehave(path, seed):
    """Returns how many of its requests were carried out."""
    chance, answered = random.Random(seed), 0
    with contextlib.ExitStack() as stack, contextlib.suppress(EOFError, ConnectionError):
        if seed % 10 == 0:
            stranger = stack.enter_context(sockets.dial(path, 10))
            stranger.sendall(garbled(chance, m.framed(m.Hello(m.VERSION))))
            return 0
        _control, welcome = greet(stack, path, m.Hello(m.VERSION))  # it closes when dropped
        lane, _ = greet(stack, path, m.Hello(m.VERSION, welcome.session))
        lane.socket.settimeout(0.2)  # it may have asked for what it holds itself
        for number in range(30):
            batch = random_batch(chance, number)
            if number and chance.random() < 0.05:
                lane.socket.sendall(garbled(chance, m.framed(batch)))
                break
            lane.socket.sendall(m.framed(batch))
            try:
                if batch.request is not None:
                    answered += isinstance(m.replies.decode(lane.receive(m.MAX_BYTES)), m.Done)
            except TimeoutError:
                break
    return answered


def test_seeded_bad_clients_harm_only_themselves(tmp_path, caplog):
    with (
        serving(tmp_path, "1MiB", server={"max_clients": 500}) as path,
        swapstore.connect(path) as store,
    ):
        values, answered = {key: noise(100 * KIB * key + 7, key) for key in range(6)}, 0
        for key, value in values.items():
            store.put(key, value)
        for seed in range(int(os.environ.get("SEEDS", 400))):
            answered += misbehave(path, seed)
            assert same(store.get(seed % 6), values[seed % 6]), f"seed {seed}"
        for key in values:
            store.delete(key)
        eventually(lambda: store.stats().clients == 1)
        check_empty(engine_of(store))
    assert answered > 500
    for cause in ("over the limit", "bad range", "do not fit Adam", "unknown lease", "Expected"):
        assert cause in caplog.text


def test_a_malformed_message_is_answered_by_hanging_up(tmp_path):
    with serving(tmp_path, "1MiB") as path, contextlib.ExitStack() as stack:
        control, welcome = greet(stack, path, m.Hello(m.VERSION))
        lane, _ = greet(stack, path, m.Hello(m.VERSION, welcome.session))
        lane.socket.sendall(m.LENGTH.pack(1) + msgspec.msgpack.encode(7))
        assert isinstance(m.replies.decode(lane.receive(KIB)), m.Failure)
        eventually(lambda: not control.socket.recv(KIB))


def test_a_dropped_client_keeps_its_lease_until_it_lets_go(tmp_path):
    with serving(tmp_path, "1MiB") as path, swapstore.connect(path) as other:
        with swapstore.connect(path) as store:
            blocks, ones = blocks_of(store), b"\1" * 200 * KIB
            block = blocks.allocate(len(ones), "leased")
            with (
                pytest.raises(swapstore.StorageError),
                blocks.lease({block: Access.WRITE}) as (at,),
            ):
                blocks.memory[at : at + len(ones)] = ones
                blocks._notes.append(m.Free(999))
                eventually(lambda: blocks.is_closed)
                for key in range(12):
                    other.put(key, noise(100 * KIB, key))
                kept = bytes(blocks.memory[at : at + len(ones)])
                blocks.memory[at : at + len(ones)] = bytes(len(ones))
            assert kept == ones
            eventually(lambda: other.stats().clients == 1)
        assert all(same(other.get(key), noise(100 * KIB, key)) for key in range(12))


def test_resident_tensors_cannot_take_the_whole_pool(tmp_path):
    with serving(tmp_path, "3MiB") as path, contextlib.ExitStack() as stack:
        first, second = (blocks_of(stack.enter_context(swapstore.connect(path))) for _ in range(2))
        stack.enter_context(first.lease({first.allocate(first.capacity, "a"): Access.READ}, True))
        block = second.allocate(second.capacity, "b")
        with pytest.raises(swapstore.BudgetError, match="clients together"):
            second.lease({block: Access.READ}, lasting=True)
        stack.enter_context(second.lease({block: Access.READ}))


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_a_signal_while_waiting_is_raised_at_once_and_loses_nothing(tmp_path, monkeypatch, error):
    def interrupt(*_):
        if error is SystemExit:
            raise SystemExit
        signal.raise_signal(signal.SIGINT)

    with serving(tmp_path, "3MiB") as path, swapstore.connect(path) as store:
        store.put("x", noise(100 * KIB))
        go_on, lease = threading.Event(), engine_of(store).lease_for_copying
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(
                engine_of(store), "lease_for_copying", lambda *a: go_on.wait() and lease(*a)
            )
            patch.setattr(connection, "await_input", interrupt)
            store.get("x")
        go_on.set()
        assert same(store.get("x"), noise(100 * KIB))
        store.delete("x")
        check_empty(engine_of(store))


def test_another_version_another_user_and_one_client_too_many_are_refused(tmp_path, monkeypatch):
    with (
        serving(tmp_path, "1MiB", server={"max_clients": 1}) as path,
        contextlib.ExitStack() as stack,
    ):
        assert f"protocol {m.VERSION}" in greet(stack, path, m.Hello(1))[1].message
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
            assert "serves only user" in greet(stack, path, m.Hello(m.VERSION))[1].message
            with pytest.raises(swapstore.StorageError, match="belongs to user"):
                swapstore.connect(path)
        with swapstore.connect(path), pytest.raises(swapstore.StorageError, match="limit of 1"):
            swapstore.connect(path)


def test_a_client_is_held_to_its_share_of_the_pool_and_of_the_drive(tmp_path):
    with (
        serving(tmp_path, "3MiB", server={"client_limit": 4 * MIB}) as path,
        swapstore.connect(path) as store,
    ):
        store.put("kept", noise(2 * MIB))
        with pytest.raises(swapstore.StorageError, match="--client-limit"):
            store.put("kept", noise(3 * MIB))
        with pytest.raises(swapstore.BudgetError, match=r"'kept'.*a client of the service"):
            blocks_of(store).lease({store._entries["kept"].block: Access.READ})
        assert same(store.get("kept"), noise(2 * MIB))
