"""Opening, training and closing, again and again, leaks nothing."""

import gc

import torch
from faults.processes import holdings
from torch import nn

import swapstore


def one_round(folder, number):
    backend = ("auto", "threads")[number % 2]
    with swapstore.Store(folder, "256KiB", io_backend=backend) as store:
        with swapstore.building(store):
            model = nn.Sequential(nn.Linear(160, 160), nn.Linear(160, 160))
        optimizer = swapstore.AdamW(model.parameters())
        for _ in range(2):  # the last updates are still pending at the close
            optimizer.zero_grad()
            model(torch.ones(160)).sum().backward()
            optimizer.step()
        assert store.stats().written_bytes


def test_200_rounds(tmp_path):
    def after(rounds):
        for number in range(rounds):
            one_round(tmp_path, number)
        gc.collect()
        return (*holdings(), len(gc.get_objects()))

    threads, descriptors, mappings, kib, objects = after(20)
    now = after(200)
    assert now[0] <= threads + 1  # the kernel may list a thread for a moment after its join
    assert now[1] <= descriptors
    assert now[2] < mappings + 100
    assert now[3] < kib + 4096
    assert now[4] < objects + 200
