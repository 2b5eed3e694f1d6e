"""A daemon that runs out of something refuses what needs more of it, and serves the rest."""

import contextlib
import os
import resource
import sys
import threading
from pathlib import Path

import pytest
from daemons import Daemon, engine_of, eventually, serving
from programs import run
from store.raw import KIB, MIB, files_limited_to, noise, same

import swapstore
from swapstore.service import server
from swapstore.service.session import Session
from swapstore.store import Access, arena, blocks_of

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


@pytest.fixture
def no_threads(monkeypatch):
    """A context in which Python can start none."""

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    @contextlib.contextmanager
    def context():
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            yield

    return context


@pytest.mark.parametrize("kind", ["memory", "files"])
def test_one_client_too_many_for_a_real_limit(tmp_path, kind):
    with Daemon(tmp_path) as daemon, swapstore.connect(daemon.socket) as first:
        first.put("x", noise(20 * MIB))
        pid = daemon.process.pid
        if kind == "memory":
            mapped = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
            limit, most, cause = resource.RLIMIT_AS, mapped + 200 * MIB, "ulimit -v"
        else:  # enough for two connections, and not for the second one's buffer
            most = len(os.listdir(f"/proc/{pid}/fd")) + 2
            limit, cause = resource.RLIMIT_NOFILE, "Too many open files"
        before = resource.prlimit(pid, limit)
        resource.prlimit(pid, limit, (most, before[1]))
        with contextlib.ExitStack() as others:
            with pytest.raises(swapstore.StorageError, match=cause):
                while True:
                    others.enter_context(swapstore.connect(daemon.socket))
            assert same(first.get("x"), noise(20 * MIB))
        resource.prlimit(pid, limit, before)
        swapstore.connect(daemon.socket).close()


def test_refusals_for_want_of_a_thread_leave_no_trace(tmp_path, no_threads):
    with serving(tmp_path, "1MiB") as path:
        with no_threads():
            for _ in range(server._MAX_GREETINGS + 1):
                with pytest.raises(swapstore.StorageError, match="cannot start another thread"):
                    swapstore.connect(path)
        with swapstore.connect(path) as store:
            assert store.stats().clients == 1


def test_a_lane_that_is_refused_does_not_end_its_session(tmp_path):
    with serving(tmp_path, "1MiB") as path, swapstore.connect(path) as store:
        store.put("x", noise(KIB))
        with files_limited_to(KIB), pytest.raises(swapstore.StorageError, match="ulimit -f"):
            blocks_of(store)._connection._open_lane()
        assert same(store.get("x"), noise(KIB))


def test_a_request_that_runs_out_of_memory_ends_only_its_client(tmp_path, monkeypatch, caplog):
    def answer(*arguments):
        raise MemoryError

    with serving(tmp_path, "1MiB") as path, swapstore.connect(path) as other:
        other.put("x", noise(KIB))
        with swapstore.connect(path) as store, monkeypatch.context() as patch:
            patch.setattr(Session, "answer", answer)
            with pytest.raises(swapstore.StorageError):
                store.stats()
        assert same(other.get("x"), noise(KIB))
    assert "it is out of memory" in caplog.text


def test_a_release_that_arrives_after_its_client_has_left_is_no_fault(
    tmp_path, monkeypatch, caplog
):
    arrived, take_notes = threading.Event(), Session.take_notes

    def late(session, batch):
        arrived.set()
        eventually(lambda: session._ended)
        take_notes(session, batch)

    with serving(tmp_path, "1MiB") as path, swapstore.connect(path) as other:
        with monkeypatch.context() as patch, swapstore.connect(path) as store:
            blocks = blocks_of(store)
            with blocks.lease({blocks.allocate(KIB, "x"): Access.WRITE}):
                patch.setattr(Session, "take_notes", late)
            assert arrived.wait(10)
        eventually(lambda: other.stats().clients == 1)
    assert "Dropping" not in caplog.text


@pytest.mark.parametrize(("setting", "warnings"), [("advise [never]", 1), ("[advise] never", 0)])
def test_without_madv_collapse_the_pool_is_left_untouched(
    tmp_path, monkeypatch, caplog, setting, warnings
):
    (tmp_path / "setting").write_text(setting)
    monkeypatch.setattr(arena, "_SHMEM_SETTING", tmp_path / "setting")
    monkeypatch.setattr(arena, "_MADV_COLLAPSE", 9999)  # as unknown as 25 is before Linux 6.1
    with serving(tmp_path, "8MiB") as path, swapstore.connect(path) as store:
        assert os.fstat(engine_of(store).arena.fd).st_blocks == 0
        store.put("x", noise(MIB))
        assert same(store.get("x"), noise(MIB))
    assert caplog.text.count("Linux 6.1") == warnings


def test_a_shared_pool_does_without_its_thread(no_threads):
    with no_threads():
        pool = arena.Arena.for_sharing(4 * MIB)
    pool.memory[0] = 7
    assert os.pread(pool.fd, 1, 0) == b"\7"
    pool.release()


def test_the_metrics_server_names_the_limit(no_threads):
    with no_threads(), pytest.raises(swapstore.StorageError, match="ulimit -u"):
        swapstore.start_metrics_server(0)


def test_a_pool_above_the_file_size_limit():
    descriptors = len(os.listdir("/proc/self/fd"))
    with files_limited_to(MIB), pytest.raises(swapstore.StorageError, match=r"1 MiB \(`ulimit -f"):
        arena.Arena.for_sharing(4 * MIB)
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_the_stores_own_threads_name_the_limit_and_do_not_blame_libaio(tmp_path):
    program = """if True:
        import resource, sys
        from swapstore import StorageError
        from swapstore.store import BlockStore
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (12 << 20), -1))
        for backend in ("auto", "libaio"):
            try:
                BlockStore([sys.argv[1]], "1MiB", 16, backend)
            except StorageError as error:
                print(error)
    """
    output = run(sys.executable, "-c", program, tmp_path)
    assert output.count("ulimit -v") == 2 and "aio-max-nr" not in output


def test_shared_memory_is_sealed_even_where_python_cannot_make_it(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Python
    with open(arena.memory_file(8192), "r+b") as file, pytest.raises(PermissionError):
        file.truncate(0)
