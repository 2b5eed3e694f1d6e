"""Manifests that are wrong and yet have the right checksum."""

import copy
import functools
import json
import random
import tracemalloc

import pytest
import torch
from compact_runs import repeats
from runs import assert_same_state, flattened
from torch import nn

import swapstore
from swapstore import BudgetError, ConfigError, CorruptionError
from swapstore.checkpoint import manifest, saving
from swapstore.optim import compact

STRANGERS = [
    *(None, True, 0, 1, -1, 1 << 31, 1 << 70, 0.5, "", "step", "\ud800", [], [[]], [0, 0], {}),
    *({kind: []} for kind in ("dict", "tuple", "Size", "tensor", "array", "sparse")),
    *({"float": "nan"}, {"int": "f" * 40}, {"bytes": "00"}, {"dtype": "float16"}),
    *({"scalar": ["<f4", "00000000"]}, {"dict": [["step", 1]]}, "uint4", "int32"),
]


def fields_of(path):
    fields = json.loads((path / "manifest.json").read_text())
    del fields["checksum"]
    return fields


def sign(path, fields):
    text = json.dumps(fields, separators=(",", ":")).encode()
    ending = f',"checksum":"{manifest.checksum(text)}"}}'.encode()
    return (path / "manifest.json").write_bytes(text[:-1] + ending)


def places_in(tree):
    """Each container with each of its keys, but only the ends of a long list."""
    keys = list(tree if isinstance(tree, dict) else range(len(tree)))
    for key in keys if len(keys) < 100 else keys[:1] + keys[-1:]:
        yield tree, key
        if isinstance(tree[key], list | dict):
            yield from places_in(tree[key])


def mutate(fields, chance):
    section = chance.choice([*["optimizer"] * 4, "model", "tensors", "gradients", "random", None])
    places = list(places_in(fields[section] if section else fields))
    (parent, key), (donor, donors_key) = chance.choice(places), chance.choice(places)
    match chance.randrange(4):
        case 0:
            del parent[key]
        case 1:
            parent[key] = copy.deepcopy(donor[donors_key])
        case 2 if isinstance(parent, list):
            parent.insert(key, copy.deepcopy(parent[key]))
        case _:
            parent[key] = copy.deepcopy(chance.choice(STRANGERS))


@pytest.mark.parametrize("count", [150, pytest.param(1500, marks=pytest.mark.repeat)])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (swapstore.AdamW, torch.bfloat16),
        (torch.optim.Adam, torch.float32),
        (functools.partial(swapstore.SGD, momentum=0.9, state_bits=8), torch.bfloat16),
        *repeats((functools.partial(swapstore.Lion, state_bits=8), torch.float16)),
    ],
)
def test_a_mutated_manifest_loads_or_changes_nothing(
    open_store, path, monkeypatch, kind, dtype, count
):
    monkeypatch.setattr(compact, "_LEAST_CODED", 12)

    def start():
        model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, affine=False)).to(dtype)
        optimizer = kind(swapstore.offload(model, store).parameters())
        model(torch.randn(5, 4, dtype=dtype)).square().sum().backward()
        optimizer.step()
        return model, optimizer

    def state():
        gradients = [parameter.grad for parameter in model.parameters()]
        return flattened(
            [model.state_dict(), optimizer.state_dict(), gradients, torch.get_rng_state()]
        )

    store = open_store()
    saving.save(path, *start(), {"seen": torch.ones(2)}, compress=False, with_gradients=True)
    whole, refusals = json.dumps(fields_of(path)), 0
    model, optimizer = start()
    for seed in range(count):
        mutate(fields := json.loads(whole), random.Random(seed))
        sign(path, fields)
        before = state()
        try:
            try:
                swapstore.load_checkpoint(path, model, optimizer)
            except (CorruptionError, ConfigError):
                refusals += 1
                assert_same_state(state(), before)
            else:
                model, optimizer = start()
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    assert count / 2 < refusals < count


BULK = {
    "checksums": lambda f, n: f["files"]["model.safetensors"].update(checksums=[0] * n),
    "parts": lambda f, n: f["tensors"]["model/bias"].update(parts=[{}] * n),
    "shape": lambda f, n: f["tensors"]["model/bias"].update(shape=[-1] * n),
    "unknown key": lambda f, n: f.update(novelty=[[]] * n),
    "value": lambda f, n: f.update(extra=[{}] * n),
}


@pytest.mark.parametrize("bulk", BULK)
def test_a_long_run_of_errors_is_refused_at_the_first(path, bulk):
    swapstore.save_checkpoint(path, model := nn.Linear(2, 2))
    BULK[bulk](fields := fields_of(path), 200_000)
    size = sign(path, fields)
    tracemalloc.start()
    try:
        with pytest.raises(CorruptionError, match=r"manifest\.json"):
            swapstore.load_checkpoint(path, model)
        assert tracemalloc.get_traced_memory()[1] < 5 * size
    finally:
        tracemalloc.stop()


def test_a_manifest_that_would_not_fit_in_ram_is_not_parsed(path, monkeypatch):
    swapstore.save_checkpoint(path, model := nn.Linear(2, 2))
    sign(path, fields_of(path) | {"extra": [[]] * 500_000})
    monkeypatch.setattr(manifest, "available_memory", lambda: 64 << 20)
    with pytest.raises(BudgetError, match="only 64 MiB is left"):
        swapstore.load_checkpoint(path, model)
