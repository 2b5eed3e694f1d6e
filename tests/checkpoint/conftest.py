import errno
import fcntl
import os
import stat

import pytest

from swapstore.checkpoint import writer


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that small models have many chunks, with tensors across their edges."""
    monkeypatch.setattr(writer, "CHUNK_BYTES", 64 << 10)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "step-1"


@pytest.fixture(params=["local", "nfs", "bucket"])
def file_system(request, monkeypatch):
    """On "nfs" each saver is as on a node of its own, whose locks no other sees.

    A "bucket" has no locks, cannot rename or sync a folder, and takes only appending writes.
    """
    if request.param == "nfs":
        monkeypatch.setattr(fcntl, "flock", lambda fd, operation: None)
    if request.param != "bucket":
        return request.param

    def refuse(module, name, code, applies):
        call = getattr(module, name)

        def refusing(*args):
            if applies(*args):
                raise OSError(code, os.strerror(code))
            return call(*args)

        monkeypatch.setattr(module, name, refusing)

    refuse(fcntl, "flock", errno.ENOSYS, lambda *_: True)
    for name in ("rename", "replace"):
        refuse(os, name, errno.EMFILE, lambda old, _: os.path.isdir(old))
    refuse(os, "fsync", errno.EINVAL, lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode))
    refuse(os, "pwrite", errno.EINVAL, lambda fd, _, offset: offset != os.fstat(fd).st_size)
    monkeypatch.setattr(writer, "preallocate", lambda *_: False)
    return request.param
