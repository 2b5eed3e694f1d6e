"""Machines that lack something: training works, and what is slower is said once."""

import ctypes
import errno
import fcntl
import logging
import os
import resource
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from faults.training import Job
from oracle import assert_went_to_disk

from swapstore.aio.files import file_system_of
from swapstore.log import warn_once
from swapstore.store import blocks_of

libc = ctypes.CDLL(None)
PR_SET_THP_DISABLE, PR_GET_THP_DISABLE, CAP_IPC_LOCK = 41, 42, 14


@pytest.fixture
def said(open_store, caplog):
    """Opens two stores, trains in one, and returns the messages that contain some words."""
    caplog.set_level(logging.INFO, "swapstore")
    warn_once.cache_clear()

    def run(words, opener=open_store):
        opener()
        store = opener()
        Job(store).train(2).check()
        assert_went_to_disk(store)
        assert not any(blocks_of(store).drives.files[0].folder.iterdir())
        return [message for message in caplog.messages if words in message]

    yield run
    warn_once.cache_clear()


def test_no_direct_io(said, monkeypatch):
    real = fcntl.fcntl

    def refusing(fd, command, argument=0):
        if command == fcntl.F_SETFL and argument & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(fd, command, argument)

    monkeypatch.setattr(fcntl, "fcntl", refusing)
    (message,) = said("no direct I/O")
    assert "slower" in message


def test_no_nameless_files(said, monkeypatch):
    real, refused = os.open, []

    def refusing(path, flags, *rest, **options):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            refused.append(path)
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return real(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", refusing)
    assert not said("O_TMPFILE")  # nothing is slower
    assert len(refused) == 2


def test_aio_contexts_used_up(said, disk):
    disk.behave(setup_error=errno.EAGAIN)
    (message,) = said("aio-max-nr")
    assert "slower" in message


def test_no_huge_pages(said):
    def prctl(option, value=0):
        return libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

    before = prctl(PR_GET_THP_DISABLE)
    assert prctl(PR_SET_THP_DISABLE, 1) == 0
    try:
        (message,) = said("huge pages are off")
    finally:
        prctl(PR_SET_THP_DISABLE, before & 1)
    assert "bandwidth" in message


def test_mlock_refused(said, open_store):
    def open_unprivileged():
        # Root ignores the limit. A capability belongs to one thread, and this one soon ends.
        header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert libc.capget(header, sets) == 0
        sets[0] &= ~(1 << CAP_IPC_LOCK)
        assert libc.capset(header, sets) == 0
        return open_store()

    before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, before[1]))
    try:
        with ThreadPoolExecutor(1) as thread:
            lines = said("not pinned", lambda: thread.submit(open_unprivileged).result())
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)
    assert len(lines) == 1
    assert "slower" in lines[0]


def test_a_folder_on_tmpfs(said, open_store):
    if not os.access("/dev/shm", os.W_OK) or file_system_of(Path("/dev/shm")) != "tmpfs":
        pytest.skip("/dev/shm is no writable tmpfs")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        (message,) = said("which is RAM", lambda: open_store(nvme_path=folder))
    assert folder in message
