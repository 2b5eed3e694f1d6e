"""Settings, swap files, and what is left behind."""

import fcntl
import gc
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from store.raw import KIB, MIB, noise, same

from swapstore import ConfigError, StorageError, Store
from swapstore.sizes import GIB, format_size, parse_size
from swapstore.store import blocks_of


def open_files_in(folder):
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return [link for link in links if link.startswith(str(folder))]


@pytest.mark.parametrize(
    ("size", "count"),
    [
        *[(5, 5), (1e9, 10**9), (np.int64(7), 7), ("4096", 4096), ("512MiB", 512 * MIB)],
        *[(" 8 gb ", 8 * 10**9), ("1.5GiB", 3 * GIB // 2), ("2k", 2000), ("1e3B", 1000)],
    ],
)
def test_sizes(size, count):
    assert parse_size(size, "setting") == count


@pytest.mark.parametrize(
    "size",
    [
        "",
        "lots",
        "8 GiBs",
        "-1GB",
        "1,5GB",
        "1e99",
        "1KiB",
        0,
        -1,
        True,
        [1],
        1e999,
        np.nan,
        9**400,
    ],
    ids=lambda size: repr(size)[:10],
)
def test_a_malformed_size_is_named(size):
    with pytest.raises(ConfigError, match=re.escape(f"host_memory={size!r}")):
        Store(None, size)


def test_sizes_are_written_for_people():
    written = [format_size(count) for count in (0, 1023, 1536, 512 * MIB, 2048 * GIB)]
    assert written == ["0 bytes", "1023 bytes", "1.5 KiB", "512 MiB", "2 TiB"]


@pytest.mark.parametrize(
    "setting", [{"io_backend": "uring"}, {"queue_depth": 0}, {"request_size": "big"}], ids=str
)
def test_a_bad_setting_is_named_and_leaves_nothing_open(tmp_path, setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        Store(tmp_path, "1MiB", **setting)
    assert not open_files_in(tmp_path)


@pytest.mark.parametrize("path", ["", [], [None], 3, b"/tmp", "a\0b", ["x"] * 65], ids=str)
def test_a_malformed_path(path):
    with pytest.raises(ConfigError, match="nvme_path"):
        Store(path, "1MiB")


def test_a_folder_that_cannot_hold_files_is_named(tmp_path):
    (tmp_path / "file").touch()
    # Permissions do not stop root, but nobody can make a file in /proc.
    for path in (tmp_path / "file", tmp_path / "file/below", "/proc", "/proc/swap"):
        with pytest.raises(ConfigError, match=re.escape(str(path))):
            Store([tmp_path / "good", path], "1MiB")
    assert not open_files_in(tmp_path)


def test_swap_files_are_private_nameless_and_direct(tmp_path, open_store):
    folder = tmp_path / "not/there/yet"
    store = open_store(nvme_path=folder)
    store.put("x", noise(2 * MIB))
    assert list(folder.iterdir()) == []
    (file,) = blocks_of(store).drives.files
    status = os.fstat(file.fd)
    assert (status.st_nlink, status.st_mode & 0o777) == (0, 0o600)
    assert status.st_size >= 2 * MIB
    assert fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_DIRECT
    assert not os.get_inheritable(file.fd)
    store.close()
    assert not open_files_in(tmp_path)


def test_a_forgotten_store_closes_itself(tmp_path):
    threads = set(threading.enumerate())
    store = Store(tmp_path, "1MiB")
    store.put("x", noise(2 * MIB))
    assert open_files_in(tmp_path)
    del store
    gc.collect()
    assert not open_files_in(tmp_path)
    assert set(threading.enumerate()) <= threads


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_harms_nothing(tmp_path, open_store):
    store = open_store()
    for key in range(8):
        store.put(key, noise(200 * KIB, key))
    if not (child := os.fork()):
        try:
            with pytest.raises(StorageError, match="forked"):
                store.get(0)
            store.close()
            os._exit(len(open_files_in(tmp_path)))
        finally:
            os._exit(99)
    assert os.waitpid(child, 0)[1] == 0
    assert all(same(store.get(key), noise(200 * KIB, key)) for key in range(8))


def test_resident_memory_stays_within_the_budget(open_store):
    def resident():
        return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * KIB

    value = torch.ones(MIB // 4)
    before = resident()
    store = open_store("32MiB")
    assert resident() - before < 8 * MIB
    for key in range(128):
        store.put(key, value)
    assert all(store.get(key)[-1] == 1 for key in range(128))
    full = resident()
    assert full - before < 40 * MIB
    store.close()
    assert full - resident() > 24 * MIB
