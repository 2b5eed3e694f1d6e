"""What paging adds to an operation whose operands are in the pool. The aim is under 100 µs."""

import copy
import timeit

import pytest
import torch

import swapstore

CALLS = 1000
INPUT = torch.randn(1, 16)

WORK = {
    "A view of a weight": lambda layer: layer.weight.t(),
    "One operation on a weight": lambda layer: INPUT * layer.bias,
    "A linear layer (two operations)": lambda layer: layer(INPUT),
}


@pytest.mark.parametrize("name", WORK)
def test_overhead(versus, folder, name):
    def microseconds(layer):
        return lambda: timeit.timeit(lambda: WORK[name](layer), number=CALLS) / CALLS * 1e6

    plain = torch.nn.Linear(16, 16)
    with swapstore.Store(folder, "64MiB") as store:
        paged = swapstore.offload(copy.deepcopy(plain), store)
        versus(name, "µs", microseconds(paged), "unpaged", microseconds(plain), rounds=9)
