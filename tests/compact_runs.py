"""A model of awkward shapes whose gradients are given, so that only the optimizer can differ."""

import functools
import math

import pytest
import torch
from compact_state import master_of, moment_of, plain
from runs import assert_same_state
from torch import nn

import swapstore

RULES = {
    "AdamW": swapstore.AdamW,
    "AMSGrad": functools.partial(swapstore.Adam, amsgrad=True, weight_decay=0.1),
    "SGD": swapstore.SGD,
    "momentum": functools.partial(swapstore.SGD, momentum=0.9, dampening=0.25),
    "Lion": functools.partial(swapstore.Lion, weight_decay=0.1),
}
SHAPES = {
    "blocks": (701, 256),  # its rows are whole blocks, and no number of ranks divides them
    "odd": (613, 167),
    "row": (1, 4128),  # fewer rows than ranks
    "flat": (4099,),
    "kernel": (17, 32, 3, 3),
    "small": (5, 7),
    **{f"slab{number}": (65 + number, 64) for number in range(3)},
}
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")


def repeats(*cases):
    """Cases of a test that wait for `make test-all`."""
    rows = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*row, marks=pytest.mark.repeat) for row in rows]


@functools.cache
def _values(shape, seed):
    mixed = (torch.arange(math.prod(shape), device="cpu") + 1009 * seed + 1).square() % 65521
    return ((mixed % 255 - 127) * 2**12 // 2 ** (mixed % 7) / 2**19).view(shape)


def values(shape, seed):
    """Of many sizes, and the same with any version of torch."""
    return _values(tuple(shape), seed).to(torch.get_default_device(), copy=True)


class Weights(nn.Module):
    def __init__(self, shapes=SHAPES, dtype=torch.float32, seed=0):
        super().__init__()
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(values(shape, seed).to(dtype)))

    def forward(self, step):
        parameters = (p for _, p in self.named_parameters(remove_duplicate=False))
        return sum((p * values(p.shape, step + 1).to(p.dtype)).float().sum() for p in parameters)


def awkward(dtype=torch.float32, seed=0):
    """With what FSDP would not take, too."""
    model = Weights(SHAPES | {"scalar": (), "nothing": (0, 64)}, dtype, seed)
    model.tied = model.odd
    last = values((9, 64, 3, 3), seed).to(dtype, memory_format=torch.channels_last)
    model.last = nn.Parameter(last)
    model.gaps = nn.Parameter(values((96, 400), seed).to(dtype)[:, ::2].t())
    return model


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
    return model, optimizer


def stored(model, optimizer):
    """Whole, ordinary copies of the weights and their state."""
    found = {}
    for name, parameter in model.named_parameters():
        state = optimizer.state.get(parameter, {}) | {"weight": parameter}
        found |= {f"{name}.{key}": plain(value) for key, value in state.items()}
    return found


def decoded(model, optimizer):
    """The masters and moments in fp32, whatever their form."""
    found = {}
    for name, parameter in model.named_parameters():
        state = optimizer.state.get(parameter, {})
        found[f"{name}.master"] = master_of(parameter, state)
        for moment in (m for m in MOMENTS if m in state or f"{m}_codes" in state):
            found[f"{name}.{moment}"] = moment_of(state, moment)
    return found


def assert_same_run(ours, theirs):
    assert_same_state(stored(*ours), stored(*theirs))
