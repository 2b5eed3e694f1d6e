"""The real command, with real processes for clients."""

import os
import re
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from configs import ADAMW, nvme_config
from daemons import Daemon, eventually, scrape
from oracle import assert_same_weights, assert_went_to_disk, loss_of, mlp
from store.raw import MIB, noise, same

import swapstore
from swapstore.store import Access, blocks_of

# It fills the drive, takes all of the pool that it may, forks, and waits.
HOG = """
import os, sys, time, numpy as np, swapstore
from swapstore.store import Access, blocks_of
blocks = blocks_of(store := swapstore.connect(sys.argv[1]))
data = np.ones(blocks.capacity, np.uint8)
held = [blocks.allocate(data.nbytes, "hogged") for _ in range(8)]
for block in held:
    blocks.write(block, 0, data.nbytes, data.ctypes.data, data)
with blocks.lease({held[0]: Access.WRITE}):
    if not os.fork():
        os._exit(len(sys.stdin.read()))
    print("holding", flush=True)
    time.sleep(100)
"""


@pytest.fixture
def daemon(tmp_path):
    with Daemon(tmp_path) as daemon:
        yield daemon


def start_hog(daemon):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    hog = subprocess.Popen([sys.executable, "-c", HOG, daemon.socket], **pipes)
    assert hog.stdout.readline() == b"holding\n"
    return hog


def swap_file_bytes(daemon):
    files = Path(f"/proc/{daemon.process.pid}/fd").iterdir()
    return sum(f.stat().st_blocks * 512 for f in files if "/swap/" in os.path.realpath(f))


def test_jobs_train_side_by_side_as_plain_pytorch_does(daemon):
    def train(model, optimizer):
        for step in range(4):
            loss_of(model, step, width=256).backward()
            optimizer.step()
            optimizer.zero_grad()

    config = nvme_config("unused", zero_optimization=None, swapstore={"server": daemon.socket})
    engine = swapstore.initialize(model=mlp(256, 12), config=config)[0]
    with engine, swapstore.connect(daemon.socket) as store, ThreadPoolExecutor(2) as pool:
        other = swapstore.offload(mlp(256, 12, seed=1), store)
        jobs = [
            (engine.module, engine.optimizer),
            (other, swapstore.AdamW(other.parameters(), **ADAMW)),
        ]
        list(pool.map(lambda job: train(*job), jobs))
        for seed, (model, _) in enumerate(jobs):
            plain = mlp(256, 12, seed)
            train(plain, torch.optim.AdamW(plain.parameters(), **ADAMW))
            assert_same_weights(model, plain, rtol=1e-5, atol=1e-5)
        assert_went_to_disk(store)
        assert store.stats().clients == 2
    assert "torch" not in Path(f"/proc/{daemon.process.pid}/maps").read_text()


def test_keys_are_private_and_bytes_stay_off_the_socket(daemon, monkeypatch):
    sent, sendall = [], socket.socket.sendall
    monkeypatch.setattr(
        socket.socket, "sendall", lambda s, data: sent.append(data) or sendall(s, data)
    )
    with swapstore.connect(daemon.socket) as first, swapstore.connect(daemon.socket) as second:
        first.put("only", noise(20 * MIB))
        for seed, store in enumerate((first, second)):
            store.put("both", noise(MIB, seed))
        assert "only" not in second and same(first.get("only"), noise(20 * MIB))
        assert same(first.get("both"), noise(MIB)) and same(second.get("both"), noise(MIB, 1))
    assert sum(map(len, sent)) < 100_000


def test_the_pool_is_on_huge_pages(daemon):
    if "huge pages" in daemon.log or tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (
        6,
        1,
    ):
        pytest.skip("this kernel gives shared memory none")
    smaps = Path(f"/proc/{daemon.process.pid}/smaps_rollup")
    eventually(lambda: re.search(r"ShmemPmdMapped: +12288 kB", smaps.read_text()))
    with swapstore.connect(daemon.socket) as store:
        store.put("x", noise(3 * MIB))
        assert re.search(r"ShmemPmdMapped: +[1-9]", Path("/proc/self/smaps_rollup").read_text())


def test_a_stopped_client_starves_nobody_and_a_killed_one_gives_all_back(daemon):
    with start_hog(daemon) as hog, swapstore.connect(daemon.socket) as store:
        try:
            hog.send_signal(signal.SIGSTOP)
            blocks = blocks_of(store)
            for key in range(6):
                store.put(key, noise(blocks.capacity, key))
            for key in range(6):
                with blocks.lease({store._entries[key].block: Access.READ}) as (offset,):
                    assert blocks.memory[offset : offset + 99] == noise(blocks.capacity, key)[:99]
                store.delete(key)
            assert swap_file_bytes(daemon) > store.stats().disk_bytes > 16 * MIB
        finally:
            hog.kill()
        eventually(lambda: scrape(daemon.port)["clients"] == 1, seconds=5)
        eventually(lambda: swap_file_bytes(daemon) < MIB, seconds=5)
        stats = store.stats()
        assert stats.stored_bytes == stats.resident_bytes == stats.disk_bytes == 0
        store.put("again", noise(30 * MIB))
        assert same(store.get("again"), noise(30 * MIB))


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_clients_of_a_dead_daemon_raise_and_never_hang(daemon, ending):
    def work():
        while True:
            store.get("x")

    with swapstore.connect(daemon.socket) as store, ThreadPoolExecutor(2) as pool:
        store.put("x", noise(20 * MIB))
        workers = [pool.submit(work) for _ in range(2)]
        daemon.process.send_signal(ending)
        for worker in workers:
            assert isinstance(worker.exception(timeout=10), swapstore.StorageError)
        for _ in range(100):
            with pytest.raises(swapstore.StorageError, match=re.escape(str(daemon.socket))):
                store.stats()
    if ending == signal.SIGTERM:
        assert daemon.process.wait(10) == 0
        assert [path.name for path in daemon.socket.parent.rglob("*")] == ["swap"]


def test_resident_weights_stay_whole_when_the_daemon_dies(daemon):
    with swapstore.connect(daemon.socket) as store:
        model = swapstore.offload(mlp(depth=1), store)
        with pytest.raises(swapstore.StorageError), swapstore.resident(model):
            daemon.process.kill()
            eventually(lambda: blocks_of(store).is_closed)
            loss = loss_of(model, 0)
    assert loss == loss_of(mlp(depth=1), 0)


def test_ctrl_c_leaves_a_client_usable(daemon):
    with swapstore.connect(daemon.socket) as store:
        store.put("x", noise(MIB))
        main = signal.pthread_kill, threading.get_ident(), signal.SIGINT
        with ThreadPoolExecutor(1) as pool:
            for delay in range(20):
                with pytest.raises(KeyboardInterrupt):
                    pool.submit(lambda d=delay: time.sleep(0.005 + d / 3000) or main[0](*main[1:]))
                    while True:
                        store.get("x")
        assert same(store.get("x"), noise(MIB))


def test_a_stale_socket_is_replaced_and_nothing_else(tmp_path):
    folder = tmp_path / ("long" * 30)
    with pytest.raises(swapstore.StorageError, match="swapstore serve"):
        swapstore.connect(folder / "socket")
    with Daemon(folder) as first:
        assert stat.S_IMODE(first.socket.stat().st_mode) == 0o600
        second = subprocess.run(first.command, capture_output=True, text=True, timeout=60)
        assert (second.returncode, "Another server" in second.stderr) == (1, True)
        swapstore.connect(first.socket).close()
    with pytest.raises(swapstore.StorageError, match="refused"):
        swapstore.connect(first.socket)
    with Daemon(folder):
        swapstore.connect(first.socket).close()
    first.socket.unlink()
    first.socket.write_text("mine")
    assert "not a socket" in subprocess.run(first.command, capture_output=True, text=True).stderr
    assert first.socket.read_text() == "mine"


def test_it_tells_systemd_when_it_is_ready(tmp_path):
    address = f"swapstore-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{address}")
        systemd.settimeout(10)
        with Daemon(tmp_path, env=os.environ | {"NOTIFY_SOCKET": f"@{address}"}) as daemon:
            assert systemd.recv(100) == b"READY=1"
            swapstore.connect(daemon.socket).close()
