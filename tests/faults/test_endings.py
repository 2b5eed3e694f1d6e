"""However a process ends, with updates pending, it ends promptly and leaves nothing."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from faults.processes import swap_files
from faults.training import Job

PROMPT_SECONDS = 20  # tells an exit from a hang, even on a busy machine


class Program:
    def __init__(self, process, folder, log):
        self.process, self.folder, self.log = process, folder, log

    def start(self, ending):
        self.log.write_text("")
        self.process.stdin.write(f"{ending}\n".encode())
        ids = self._numbers(100)
        assert min(ids) > 1, self.log.read_text()
        return ids

    def exit_code(self):
        (code,) = self._numbers(PROMPT_SECONDS)
        assert not any(self.folder.iterdir())
        return code

    def _numbers(self, seconds):
        assert select.select([self.process.stdout], [], [], seconds)[0], "it hangs"
        return [int(word) for word in self.process.stdout.readline().split()]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder, log = tmp_path_factory.mktemp("swap"), tmp_path_factory.mktemp("log") / "stderr"
    with (
        log.open("a") as stderr,
        subprocess.Popen(
            [sys.executable, "-m", "faults.program", folder],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            bufsize=0,
            start_new_session=True,
        ) as process,
    ):
        yield Program(process, folder, log)
        os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_signal(program, number):
    (pid,) = program.start("never")
    assert swap_files(program.folder, pid)
    time.sleep(0.05)
    os.kill(pid, number)
    assert program.exit_code() == -number
    assert program.log.read_text().count("Traceback") == (number == signal.SIGINT)


@pytest.mark.parametrize(("ending", "code"), [("return", 0), ("raise", 1)])
def test_exit_without_close(program, ending, code):
    program.start(ending)
    assert program.exit_code() == code
    assert program.log.read_text().count("Traceback") == code


def test_a_worker_that_outlives_a_killed_parent_holds_no_space(program):
    pid, worker = program.start("with a worker")
    try:
        assert swap_files(program.folder, pid)
        os.kill(pid, signal.SIGKILL)
        assert program.exit_code() == -signal.SIGKILL
        assert not swap_files(program.folder, worker)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)


def test_stores_and_processes_in_one_folder_never_meet(program, open_store):
    stores = [open_store("512KiB", program.folder) for _ in range(2)]
    jobs = [Job(stores[0], "bf16"), Job(stores[1], "torch")]
    program.start("check")
    for step in range(1, 4):
        for job in jobs:
            job.train(step)
    jobs[0].check()
    stores[0].close()
    jobs[1].check()
    assert program.exit_code() == 0
