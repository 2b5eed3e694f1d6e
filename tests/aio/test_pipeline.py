import errno
import os
import random
from pathlib import Path

import pytest
from aio.rig import PAGE, REQUEST, SIZE, Rig, address_of

from swapstore import ConfigError
from swapstore.aio import READ, SUM, WRITE, copy_and_checksum, copy_kernel, pipeline
from swapstore.log import warn_once


@pytest.fixture
def rig(tmp_path, backend):
    with Rig(tmp_path, backend) as rig:
        assert rig.pipeline.backend == backend
        yield rig


@pytest.mark.parametrize("size", [0, 1, 4095, PAGE, REQUEST + 1, SIZE - 1, SIZE])
def test_round_trip(rig, size):
    assert rig.write_random(size=size) == rig.read(size)
    padded = -(-size // 4096) * 4096
    counters = rig.pipeline.counters
    assert sum(counters.read_bytes) == sum(counters.written_bytes) == padded
    assert counters.requests == 2 * -(-size // REQUEST)


def test_pages_never_written_are_zeros_without_a_read(rig):
    assert rig.read() == bytes(SIZE)
    assert rig.pipeline.counters.requests == 0


def test_staged_copies_move_exactly_their_range(rig):
    data = bytearray(rig.write_random())
    first, end = PAGE + 5, SIZE - 3 * REQUEST - 7
    data[first:end] = patch = bytearray(random.Random(1).randbytes(end - first))
    copy_in = copy_kernel(address_of(patch), first, end, True, patch)
    assert rig.run(READ | SUM | WRITE, first=PAGE, kernel=copy_in) is None
    assert rig.read() == data

    out = bytearray(end - first + 2)
    assert rig.run(READ, kernel=copy_kernel(address_of(out) + 1, first, end, False, out)) is None
    assert out == b"\0" + patch + b"\0"


def test_sums_noted_while_copying_verify(rig):
    data = bytearray(random.Random(0).randbytes(SIZE - 13))
    sums = rig.sums.buffer_info()[0]
    copy_and_checksum(address_of(data), len(data), address_of(rig.memory), sums, PAGE)
    assert rig.run(WRITE, end=len(data)) is None
    assert rig.read(len(data)) == data


def test_every_one_of_many_jobs_finishes_once(rig):
    data = rig.write_random()
    rig.memory[:] = bytes(SIZE)
    results = []
    for i in range(1000):
        # Most are empty, to finish more jobs than one call can reap.
        first, end = min(i * PAGE, SIZE), min((i + 1) * PAGE, SIZE)
        job = rig.pipeline.submit(
            [rig.operand(READ)], first, end, results.append, urgent=i % 3 == 0
        )
        if i % 5 == 0:
            rig.pipeline.hurry(job)
    rig.wait_for(results, 1000)
    assert results == [None] * 1000
    assert rig.memory[:] == data
    assert not rig.pipeline.running


def test_a_changed_page_is_located(rig):
    rig.write_random()
    with open(f"/proc/self/fd/{rig.files[1].fd}", "r+b", buffering=0) as file:
        file.seek(2 * REQUEST + PAGE + 100)
        file.write(b"not what was written")
    assert rig.run(READ) == (errno.EBADMSG, 0, 1, 2 * REQUEST + PAGE, False)


@pytest.mark.parametrize("length", [0, REQUEST + 100])
def test_a_file_that_ends_early_fails(rig, length):
    rig.write_random()
    os.ftruncate(rig.files[0].fd, length)
    failure = rig.run(READ)
    assert (failure.errno, failure.drive) == (errno.ENODATA, 0)


def test_a_submission_that_the_kernel_refuses_names_the_cause(rig):
    fd = rig.files[1].fd
    read_only = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
    os.dup2(read_only, fd)
    os.close(read_only)
    failure = rig.run(SUM | WRITE)
    assert (failure.errno, failure.drive, failure.writing) == (errno.EBADF, 1, True)


def test_stopping_with_work_in_flight_ends_every_thread(tmp_path, backend):
    def threads():
        return {path.name for path in Path("/proc/self/task").iterdir()}

    before = threads()
    for _ in range(10):
        with Rig(tmp_path, backend) as rig:
            assert threads() - before
            for flags in (SUM | WRITE, WRITE) * 5:
                rig.pipeline.submit([rig.operand(flags)], 0, SIZE, print)
    # The kernel may list a thread for a moment after it has been joined.
    while threads() - before:
        os.sched_yield()


@pytest.mark.parametrize("drives", [1, 4])
def test_each_drive_has_a_reaper(tmp_path, drives):
    def reapers():
        names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
        return sum(name == "swapstore-io\n" for name in names)

    before = reapers()
    with Rig(tmp_path, "libaio", drives) as rig:
        assert reapers() - before == drives
        for seed in range(20):
            assert rig.write_random(seed) == rig.read()


def test_without_libaio_threads_are_used_and_that_is_said_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(pipeline, "LIBAIO_NAMES", [str(tmp_path / "absent.so"), "libm.so.6"])
    warn_once.cache_clear()
    for _ in range(2):
        with Rig(tmp_path, "auto") as rig:
            assert rig.pipeline.backend == "threads"
            assert rig.write_random() == rig.read()
    (message,) = caplog.messages
    assert "apt install libaio" in message


@pytest.mark.parametrize(
    ("error", "cause"), [(errno.EAGAIN, "aio-max-nr"), (errno.ENOSYS, "kernel refuses")]
)
def test_a_kernel_that_refuses_libaio(tmp_path, disk, caplog, error, cause):
    disk.behave(setup_error=error)
    warn_once.cache_clear()
    with Rig(tmp_path, "auto") as rig:
        assert rig.pipeline.backend == "threads"
    assert cause in caplog.text
    with pytest.raises(ConfigError, match=cause):
        Rig(tmp_path, "libaio")
