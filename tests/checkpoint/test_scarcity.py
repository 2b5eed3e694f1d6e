"""Saving and loading in a process that has no threads or memory to spare, or that is ending."""

import itertools
import os
import subprocess
import sys
import textwrap
import threading

import pytest
import torch
from runs import Run, assert_same_state
from safetensors.torch import load_file

import swapstore
from swapstore.checkpoint import workers


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("spare", [0, 1])
def test_without_threads_the_caller_does_the_work(open_store, path, monkeypatch, spare, compress):
    store = open_store("512KiB")
    run, other = Run(store).train(1), Run(store, seed=1).train(1)
    start, starts = threading.Thread.start, itertools.count()

    def limited(thread):
        if next(starts) >= spare:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    run.save(path, compress=compress)
    assert_same_state(other.load(path).state(), run.state())
    assert next(starts) >= 2


def test_one_buffer_is_enough_and_none_is_a_typed_error(path, monkeypatch):
    arena, limit = workers.Arena, 64 << 10
    monkeypatch.setattr(workers, "Arena", lambda size: arena(size if size <= limit else 1 << 60))
    run = Run().train(1).save(path)
    other = Run(seed=1).load(path)
    assert_same_state(other.state(), run.state())
    before, limit = other.train(1).state(), 0
    for work in (other.save, other.load):
        with pytest.raises(swapstore.BudgetError, match="ulimit -v"):
            work(path)
    assert_same_state(other.state(), before)
    assert os.listdir(path.parent) == [path.name]


ENDING = """
    import atexit, resource, sys
    import swapstore, torch

    def save():
        swapstore.save_checkpoint(folder + "/at-exit", model, optimizer)
        swapstore.export_weights(folder + "/exported", model)
        torch.save({n: p.detach().clone() for n, p in model.named_parameters()}, folder + "/plain")
        from swapstore import export_weights, load_checkpoint, save_checkpoint
        limits, outcomes = resource.getrlimit(resource.RLIMIT_AS), set()
        for spare in (0, 2, 8, 16, 40, 60, 400):
            for work in (export_weights, save_checkpoint, load_checkpoint):
                path = folder + ("/other" if work is export_weights else "/at-exit")
                used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20), limits[1]))
                try:
                    work(path, model, optimizer)
                    outcomes.add("done")
                except swapstore.BudgetError:
                    outcomes.add("refused")
                resource.setrlimit(resource.RLIMIT_AS, limits)
        print(*sorted(outcomes))

    folder = sys.argv[1]
    atexit.register(save)
    store = swapstore.Store(folder + "/swap", "2MiB", io_backend="threads")
    model = swapstore.offload(torch.nn.Linear(1024, 1024), store)
    optimizer = swapstore.AdamW(model.parameters())
    model(torch.ones(1024)).sum().backward()
    optimizer.step()
"""


def test_in_an_exit_handler_and_under_a_real_limit_on_memory(tmp_path):
    command = [sys.executable, "-c", textwrap.dedent(ENDING), tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.stdout == "done refused\n", result.stderr
    expected, model = torch.load(tmp_path / "plain"), torch.nn.Linear(1024, 1024)
    swapstore.load_checkpoint(tmp_path / "at-exit", model, torch.optim.AdamW(model.parameters()))
    assert_same_state(model.state_dict(), expected)
    assert_same_state(load_file(tmp_path / "exported/model.safetensors"), expected)
