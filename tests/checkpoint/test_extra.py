import collections
import math
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import swapstore

MODEL = nn.Linear(1, 1)
KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.tuples(st.integers(), st.text())
VALUES = st.recursive(
    KEYS | st.floats() | st.binary() | st.integers(-(1 << 200), 1 << 200),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(KEYS, inner)
        | st.dictionaries(KEYS, inner).map(collections.OrderedDict)
        | st.lists(KEYS).map(collections.Counter)
    ),
    max_leaves=20,
)
SCHEDULERS = {
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [2, 5, 5]),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 1.0, total_steps=9),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.1, 1.0, 2),
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: np.cos(step / 9)),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2, 2),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=3),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.MultiStepLR(o, [1])], [4]
    ),
}


def round_trip(path, extra):
    swapstore.save_checkpoint(path, MODEL, extra=extra)
    return swapstore.load_checkpoint(path, MODEL)


@settings(max_examples=30, deadline=None)
@given(extra=VALUES)
def test_values_keep_their_types(tmp_path_factory, extra):
    assert repr(round_trip(tmp_path_factory.mktemp("extra"), extra)) == repr(extra)


def test_tensors_arrays_and_values_that_look_like_the_encoding(path):
    extra = {
        "tensor": "extra/tensor",
        "tensors": [torch.arange(6).view(2, 3).t(), torch.tensor(1.5).half(), torch.empty(2, 0)],
        "numpy": [np.float32(0.1), np.bool_(True), np.arange(6, dtype=">i2").reshape(2, 3).T],
        "odd": [np.empty((0, 3)), "\ud800", -0.0, -math.inf, torch.Size([2]), torch.bfloat16],
        "\ud800": torch.ones(1),
        "scaler": torch.amp.GradScaler("cpu").state_dict(),
    }
    assert repr(round_trip(path, extra)) == repr(extra)


def test_a_paged_tensor_comes_back_as_an_ordinary_one(open_store, path):
    weight = swapstore.offload(nn.Linear(3, 3), open_store()).weight
    loaded = round_trip(path, weight)
    assert type(loaded) is torch.Tensor
    assert torch.equal(loaded, weight)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_continue(path, name):
    def start():
        optimizer = torch.optim.SGD(MODEL.parameters(), lr=1.0, momentum=0.9)
        return optimizer, SCHEDULERS[name](optimizer)

    def rates(optimizer, scheduler, steps):
        for _ in range(steps):
            with warnings.catch_warnings(action="ignore"):
                scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
            yield optimizer.param_groups[0]["lr"]

    optimizer, scheduler = start()
    list(rates(optimizer, scheduler, 3))
    swapstore.save_checkpoint(path, MODEL, optimizer, scheduler.state_dict())
    expected = list(rates(optimizer, scheduler, 5))
    optimizer, scheduler = start()
    scheduler.load_state_dict(swapstore.load_checkpoint(path, MODEL, optimizer))
    assert list(rates(optimizer, scheduler, 5)) == expected
    assert len(set(expected)) > 1


def endless():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (object(), r"extra\['a'\]\[0\], of type object"),
        ({1}, "of type set"),
        (print, "of type builtin_function"),
        (collections.defaultdict(int), "of type defaultdict"),
        (np.array([None]), "of type ndarray"),
        ({frozenset(): 1}, "of type frozenset"),
        (torch.empty(1, device="meta"), "meta device"),
        (endless(), "contains itself"),
    ],
)
def test_other_types_are_refused_by_name_before_anything_is_written(path, value, named):
    with pytest.raises(swapstore.ConfigError, match=named):
        swapstore.save_checkpoint(path, MODEL, extra={"a": [value]})
    assert not path.parent.exists()
