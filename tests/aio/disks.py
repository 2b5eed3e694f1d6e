"""Fixtures that choose what the I/O layer runs on: a real back end, or `fake_disk.c`."""

import ctypes
import errno
import os
import subprocess
from pathlib import Path

import pytest

from swapstore.aio import pipeline


class FakeDisk(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("seed", "shorten", "interrupt", "refuse", "delay", "fail_reads", "fail_writes"),
            *("corrupt", "error", "setup_error", "held", "injected"),
            *("lose_writes", "corrupt_writes", "misplace", "rarity", "harmed"),
        )
    )

    @classmethod
    def load(cls, library):
        return cls.in_dll(ctypes.CDLL(str(library)), "fake_disk")

    def behave(self, seed=0, error=errno.EIO, **faults):
        """Has these faults from now on, and no others."""
        settings = {"seed": seed, "error": error, **faults}
        for name, _ in self._fields_:
            setattr(self, name, settings.pop(name, 0))
        assert not settings


def compile_library(source, folder):
    library = folder / f"{source.stem}.so"
    flags = ["-O2", "-shared", "-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror"]
    flags += os.environ.get("SWAPSTORE_TEST_CFLAGS", "").split()
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    return library


def need_libaio():
    for name in pipeline.LIBAIO_NAMES:
        try:
            ctypes.CDLL(name)
        except OSError:
            continue
        return
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("libaio is not installed")


@pytest.fixture(params=["libaio", "threads"])
def backend(request):
    if request.param == "libaio":
        need_libaio()
    return request.param


@pytest.fixture(scope="session")
def fake_library(tmp_path_factory):
    return compile_library(Path(__file__).with_name("fake_disk.c"), tmp_path_factory.mktemp("c"))


@pytest.fixture
def disk(fake_library, monkeypatch):
    """Puts the fake disk in libaio's place. It is healthy until told otherwise."""
    monkeypatch.setattr(pipeline, "LIBAIO_NAMES", [str(fake_library)])
    disk = FakeDisk.load(fake_library)
    disk.behave()
    yield disk
    disk.behave()
