"""Saving and loading 3 GiB of training state through a 256 MiB pool, beside the drive's speed.

The swap file and the checkpoint share the drive, so each byte crosses it twice, and a weight that
is loaded three times: it is verified before it may overwrite anything.
"""

import contextlib
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from test_io import fio
from torch import nn

import swapstore
from swapstore.cli.bandwidth import Rig
from swapstore.store import Access
from swapstore.store.arena import Arena


def traffic():
    counts = re.findall(r"^(?:read|write)_bytes: (\d+)", Path("/proc/self/io").read_text(), re.M)
    return sum(map(int, counts))


@pytest.fixture
def run(folder):
    with swapstore.Store(folder, "256MiB") as store:
        with swapstore.building(store):
            model = nn.Sequential(*(nn.Linear(1024, 4096) for _ in range(64)))
        optimizer = swapstore.AdamW(model.parameters())
        sum(layer(torch.randn(4, 1024)).square().sum() for layer in model).backward()
        optimizer.step()
        optimizer.zero_grad()
        store.flush()
        yield Path(folder, "checkpoint"), model, optimizer


def timed(action, *arguments):
    """Seconds, and bytes that crossed the drive."""
    started, before = time.perf_counter(), traffic()
    action(*arguments)
    return time.perf_counter() - started, traffic() - before


def save_afresh(path, model, optimizer, compress=False):
    shutil.rmtree(path, ignore_errors=True)
    os.sync()
    return timed(swapstore.save_checkpoint, path, model, optimizer, None, compress)


def load_afresh(path, model, _):
    return timed(swapstore.load_checkpoint, path, model, swapstore.AdamW(model.parameters()))


@pytest.mark.parametrize(("verb", "action"), [("Saving", save_afresh), ("Loading", load_afresh)])
def test_traffic(versus, folder, run, verb, action):
    def ours():
        seconds, moved = action(*run)
        return moved / seconds / 1e9

    def drive():
        speeds = [rig.bandwidth(access, 1) for access in (Access.READ, Access.OVERWRITE)]
        return 2 / sum(1 / speed for speed in speeds)

    swapstore.save_checkpoint(*run)
    with contextlib.closing(Rig([Path(folder)], 2 << 30)) as rig:
        rig.lay_out(seconds=30)
        name = f"{verb} a checkpoint: traffic"
        versus(name, "GB/s", ours, "`swapstore bench`", drive, target=0.7, rounds=3)


@pytest.mark.skipif(not shutil.which("fio"), reason="needs fio")
def test_saving_beside_a_synced_write(versus, folder, run):
    """Swapping rewrites old blocks and never syncs, which many drives do much faster."""
    size = 3 * sum(parameter.nbytes for parameter in run[1].parameters())

    def ours():
        return size / save_afresh(*run)[0] / 1e9

    def peer():
        Path(folder, "fio.dat").unlink(missing_ok=True)
        os.sync()
        return fio(folder, "write", size, "--end_fsync=1")

    name = "Saving a checkpoint: its bytes"
    versus(name, "GB/s", ours, "fio, a new file, synced", peer, target=0.7, rounds=3)


def copy_directly(source, target, size, request=4 << 20, threads=8):
    """What a save asks of the drive, with no checksums and no tensors."""
    reader = os.open(source, os.O_RDONLY | os.O_DIRECT)
    writer = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(writer, 0, size)
    huge_pages = Arena(threads * request)

    def copy(first):
        buffer = huge_pages.memory[first : first + request]
        for offset in range(first, size - request + 1, threads * request):
            assert os.preadv(reader, [buffer], offset) == request
            assert os.pwrite(writer, buffer, offset) == request

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(copy, range(0, threads * request, request)))
    os.fsync(writer)
    os.close(reader)
    os.close(writer)


@pytest.mark.skipif(not shutil.which("fio"), reason="needs fio")
def test_saving_beside_a_copy(versus, folder, run):
    size = 3 * sum(parameter.nbytes for parameter in run[1].parameters())
    source, target = Path(folder, "fio.dat"), Path(folder, "copy.dat")
    fio(folder, "write", size, "--end_fsync=1")

    def peer():
        target.unlink(missing_ok=True)
        os.sync()
        return timed(copy_directly, source, target, size)[0]

    def ours():
        return save_afresh(*run)[0]

    name = "a bare copy on the drive, synced"
    versus("Saving a checkpoint", "s", ours, name, peer, target=0.8, rounds=7)


def test_compressing(versus, run):
    def saving(compress):
        return lambda: save_afresh(*run, compress)[0]

    def size(compress):
        saving(compress)()
        return sum(file.stat().st_size for file in run[0].iterdir())

    name = f"Saving with `compress=True`, to {size(True) / size(False):.2f} of the size"
    versus(name, "s", saving(True), "without", saving(False), rounds=1)
