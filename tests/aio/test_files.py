"""Reserving space, on file systems that can and on those that cannot."""

import contextlib
import ctypes
import errno
import os

import pytest

from swapstore import StorageError, Store
from swapstore.aio import SwapFile, files
from swapstore.sizes import MIB
from swapstore.store import blocks_of


def fail_with(monkeypatch, *codes):
    """The next calls of fallocate(2) fail with these."""
    real, left = files._fallocate, list(codes)

    def fallocate(*arguments):
        if not left:
            return real(*arguments)
        ctypes.set_errno(left.pop(0))
        return -1

    monkeypatch.setattr(files, "_fallocate", fallocate)


@pytest.mark.parametrize(
    ("codes", "reserved"), [([], True), ([errno.EINTR], True), ([errno.EOPNOTSUPP] * 2, False)]
)
def test_space_is_reserved_without_writing_or_not_at_all(tmp_path, monkeypatch, codes, reserved):
    fail_with(monkeypatch, *codes)
    with contextlib.closing(SwapFile(tmp_path)) as file:
        file.grow(MIB)
        file.reserve(0, MIB)
        status = os.fstat(file.fd)
    assert status.st_size == MIB
    assert (status.st_blocks * 512 >= MIB) == reserved


def test_a_full_disk_has_its_own_advice(tmp_path, monkeypatch):
    fail_with(monkeypatch, *[errno.ENOSPC] * 100)
    with Store(tmp_path, "1MiB") as store:
        blocks = blocks_of(store)
        with pytest.raises(StorageError, match=r"No space left on device.* Free some space"):
            blocks.drives.reserve(blocks.allocate(MIB, "x").segment)
