"""A training program, in a process of its own: `python -m faults.program FOLDER`.

Each line of input names an ending, and a forked child then trains and meets it. The parent has only
imported torch, which thus takes seconds once and not each time. The child prints its id and its
worker's, if any; the parent prints the child's exit code.
"""

import os
import signal
import sys
import time

import torch._dynamo  # noqa: F401 (every optimizer imports it)
from faults.training import Job

from swapstore import Store
from swapstore.store import blocks_of


def train(folder, ending):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have had it ignored
    store = Store(folder, "512KiB")
    job = Job(store).train(2)
    assert blocks_of(store)._runner.unfinished
    if ending != "with a worker":
        print(os.getpid(), flush=True)
    elif not os.fork():
        print(os.getppid(), os.getpid(), flush=True)
        time.sleep(60)
        os._exit(0)
    if ending == "raise":
        raise ValueError("a bug in the loop")
    if ending == "check":
        job.train(12).check()
    elif ending != "return":
        job.train(10**9)
    return job


if __name__ == "__main__":
    for line in sys.stdin:
        if not (child := os.fork()):
            job = train(sys.argv[1], line.strip())
            break  # to Python's own exit, with the store open
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
