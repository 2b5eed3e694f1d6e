"""Runs one scenario twice, unpaged and paged, and demands identical results."""

import torch
from oracle import assert_same, assert_went_to_disk, weight_bytes
from torch import nn
from torch.utils._pytree import keystr, tree_flatten_with_path

import swapstore
from swapstore.paging import is_paged


def both_ways(open_store, build, scenario, budget=None):
    """Compares what `scenario(model)` returns, and the model's state and gradients afterwards.

    Returns the paged model.
    """
    torch.manual_seed(0)
    plain = build()
    expected = _outcome(plain, scenario)

    torch.manual_seed(0)
    model = build()
    store = open_store(budget or weight_bytes(model) * 2 // 3)
    assert store.stats().host_memory < weight_bytes(model)
    swapstore.offload(model, store)
    assert all(map(is_paged, model.parameters()))
    actual = _outcome(model, scenario)
    assert_went_to_disk(store, weight_bytes(model) // 8)

    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert_same(actual[name], value, name)
        else:
            assert actual[name] == value, name
    return model


def _outcome(model, scenario):
    torch.manual_seed(1)
    results = {
        "returned": scenario(model),
        "state": dict(model.state_dict()),
        "gradients": {name: p.grad for name, p in model.named_parameters()},
        "random state": torch.get_rng_state(),
    }
    return {keystr(path): value for path, value in tree_flatten_with_path(results)[0]}


def training(loss_of, steps=3):
    """A scenario: SGD with momentum on `loss_of(model, step)`. The last gradients stay."""

    def scenario(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        losses = []
        for step in range(steps):
            optimizer.zero_grad()
            loss = loss_of(model, step)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        assert all(loss.isfinite() for loss in losses)
        return losses

    return scenario


def stack(make_layer, count=12):
    return nn.Sequential(*(make_layer() for _ in range(count)))


def dense(width=64):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh())
