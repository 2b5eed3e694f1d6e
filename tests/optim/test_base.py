"""A new optimizer needs only its rule: here, one with 8-bit state and a scale for each block."""

import copy

import pytest
import torch
from narrow_rule import NarrowRule, narrow_rule  # noqa: F401
from torch import nn

import swapstore
from swapstore.optim import base

pytestmark = pytest.mark.usefixtures("narrow_rule")


class Narrow(base.RuleOptimizer):
    __module__ = "swapstore.optim.narrow"  # checkpoints check the state of our own classes only

    def __init__(self, params, lr=1e-3, **options):
        super().__init__(params, {"lr": lr}, **options)

    def _rule_for(self, dtype, group, step, scale):
        return NarrowRule(dtype, group["lr"] * scale / step)


def start(store=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(301, 203), nn.Tanh(), nn.Linear(203, 7))
    model[2].weight.data = model[2].weight.data.t().contiguous().t()
    if store:
        swapstore.offload(model, store)
    return model, Narrow(model.parameters(), max_grad_norm=0.5)


def train(model, optimizer, steps):
    for step in steps:
        inputs = torch.randn(4, 301, generator=torch.Generator().manual_seed(step))
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), optimizer.state_dict()["state"]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("deferred", [True, False])
def test_paged_as_unpaged(open_store, either_store, monkeypatch, deferred):
    expected, store = train(*start(), range(3)), open_store("512KiB")
    assert expected[1][0]["mean_scale"].shape == (1910,) and expected[1][0]["mean_scale"].any()
    if deferred:
        monkeypatch.delattr(base, "update_now")
    else:
        monkeypatch.setattr(base, "can_defer", lambda *_: False)
    assert_identical(train(*start(store), range(3)), expected)
    assert store.stats().read_bytes > 0 and store.stats().written_bytes > 0


def test_resuming(open_store, tmp_path):
    expected, first = train(*start(), range(4)), start(open_store("512KiB"))
    train(*first, range(2))
    swapstore.save_checkpoint(tmp_path / "saved", *first)
    for resumed in start(), start(open_store("1MiB")):
        swapstore.load_checkpoint(tmp_path / "saved", *resumed)
        assert_identical(train(*resumed, range(2, 4)), expected)
    resumed = start()
    for target, source in zip(resumed, first, strict=True):
        target.load_state_dict(source.state_dict())
    assert_identical(train(*copy.deepcopy(resumed), range(2, 4)), expected)


@pytest.mark.parametrize("problem", ["lacks mean_scale", "mean_scale does not fit"])
def test_checkpoints_are_checked_against_the_rule(tmp_path, problem):
    model, optimizer = start()
    train(model, optimizer, range(1))
    state = optimizer.state[model[0].weight]
    scales = state.pop("mean_scale")
    if "fit" in problem:
        state["mean_scale"] = scales[1:].clone()
    swapstore.save_checkpoint(tmp_path / "saved", model, optimizer)
    with pytest.raises(swapstore.SwapError, match=problem):
        swapstore.load_checkpoint(tmp_path / "saved", *start())


def test_a_checkpoint_may_lack_the_step_as_torchs_sgd_does(tmp_path):
    model, optimizer = start()
    train(model, optimizer, range(1))
    del optimizer.state[model[0].weight]["step"]
    swapstore.save_checkpoint(tmp_path / "saved", model, optimizer)
    swapstore.load_checkpoint(tmp_path / "saved", *(resumed := start()))
    assert_identical(train(*resumed, range(1, 2)), train(model, optimizer, range(1, 2)))


def test_a_dtype_without_a_kernel_is_refused():
    weight = nn.Parameter(torch.ones(3, dtype=torch.float64))
    weight.grad = torch.ones_like(weight)
    with pytest.raises(swapstore.ConfigError, match="Narrow does not support float64"):
        Narrow([weight]).step()
