"""The kernels with 16-bit and 8-bit state, and the rules beside Adam, on ordinary tensors."""

import copy
import functools

import pytest
import torch
from compact_state import master_of, moment_of
from kernel_runs import DTYPES, PAIRS, run_both
from oracle import assert_same

import swapstore
from swapstore import kernels


class PlainLion(torch.optim.Optimizer):
    """The paper's algorithm."""

    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                mean = self.state[p].setdefault("exp_avg", torch.zeros_like(p))
                direction = mean.lerp(p.grad, 1 - group["betas"][0]).sign()
                p -= group["lr"] * (direction + group["weight_decay"] * p)
                mean.lerp_(p.grad, 1 - group["betas"][1])


RULES = {
    "AdamW": (swapstore.AdamW, torch.optim.AdamW, {}),
    "AMSGrad": (swapstore.Adam, torch.optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
    "SGD": (swapstore.SGD, torch.optim.SGD, {"maximize": True}),
    "momentum": (swapstore.SGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
    "Nesterov": (
        *(swapstore.SGD, torch.optim.SGD),
        {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1},
    ),
    "Lion": (swapstore.Lion, PlainLion, {"weight_decay": 0.1}),
}


def run_rule(name, bits, dtype, grad_dtype, **more):
    ours, theirs, options = RULES[name]
    ours = functools.partial(ours, state_bits=bits)
    return run_both(ours, theirs, dtype, grad_dtype, lr=1e-2, **options, **more)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("name", ["SGD", "momentum", "Nesterov", "Lion"])
def test_full_state_matches_torch(dtype, name):
    wide = torch.promote_types(dtype, torch.float32)
    optimizer, ours, reference, masters = run_rule(name, 32, dtype, dtype)
    for parameter, master in zip(ours, masters, strict=True):
        state = optimizer.state[parameter]
        assert_same(master_of(parameter, state), master, rtol=1e-5, atol=2e-6)
        for moment, value in reference.state[master].items():
            assert_same(state[moment], value.to(wide), moment, rtol=1e-5, atol=2e-6)
        assert len(state) == 1 + len(reference.state[master]) + (dtype.itemsize == 2)


@pytest.mark.parametrize("bits", [32, 16, 8])
@pytest.mark.parametrize(("dtype", "grad_dtype"), PAIRS)
def test_levels_agree_bit_for_bit(level, bits, dtype, grad_dtype, monkeypatch):
    def results():
        runs = (run_rule(name, bits, dtype, grad_dtype, steps=2) for name in RULES)
        return [(weights, optimizer.state_dict()["state"]) for optimizer, weights, *_ in runs]

    here = results()
    monkeypatch.setattr(kernels, "level", 0)
    torch.testing.assert_close(here, results(), rtol=0, atol=0)


@pytest.mark.parametrize(("bits", "error"), [(16, 0.008), (8, 0.07)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["AdamW", "AMSGrad", "momentum"])
def test_compact_state_stays_near_torchs_without_bias(name, dtype, bits, error):
    optimizer, ours, reference, masters = run_rule(name, bits, dtype, dtype)
    state, expected = optimizer.state[ours[-1]], reference.state[masters[-1]]
    for moment in expected.keys() - {"step"}:
        ours_now, theirs = moment_of(state, moment), expected[moment]
        assert 0 < (ours_now - theirs).norm() / theirs.norm() < error
        assert (ours_now * theirs).sum() / theirs.square().sum() == pytest.approx(1, abs=2e-3)
    assert (master_of(ours[-1], state) - masters[-1]).square().mean().sqrt() < 0.06 * error


@pytest.mark.parametrize(
    ("dtype", "bits", "nbytes"),
    [
        *((torch.float32, 16, 4), (torch.bfloat16, 16, 6), (torch.float16, 16, 8)),
        *((torch.float32, 8, 2.125), (torch.bfloat16, 8, 3.125), (torch.float16, 8, 3.125)),
    ],
)
def test_bytes_of_state(dtype, bits, nbytes):
    state = stepped(torch.ones(64, 96, dtype=dtype), state_bits=bits)[1]
    assert sum(value.nbytes for value in state.values() if value.dim()) == nbytes * 64 * 96


def stepped(gradient, steps=1, weight=None, **options):
    weight = (torch.ones_like(gradient) if weight is None else weight.clone()).requires_grad_()
    optimizer = swapstore.Adam([weight], **options)
    for step in range(steps):
        weight.grad = gradient if step == 0 else torch.zeros_like(gradient)
        optimizer.step()
    return weight.detach(), optimizer.state[weight]


@pytest.mark.parametrize("bits", [16, 8])
def test_a_slow_decay_is_not_frozen_by_rounding(bits):
    gradient = torch.rand(8192, generator=torch.Generator().manual_seed(0)) + 0.5
    square = moment_of(stepped(gradient, 701, state_bits=bits)[1], "exp_avg_sq")
    share = square / (0.001 * gradient.square() * 0.999**700)
    assert share.mean() == pytest.approx(1, abs=0.01) and share.min() > 0.5


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("start", [1.5, 1.0, -1.0])
@pytest.mark.parametrize("direction", [1, -1])
def test_updates_below_a_24_bit_masters_last_place_add_up(dtype, start, direction):
    weight = torch.full((4096,), start, dtype=dtype, requires_grad=True)
    optimizer = swapstore.SGD([weight], lr=2**-20, state_bits=8)
    weight.grad = torch.full_like(weight, direction)
    for _ in range(600):
        optimizer.step()
    moved = start - master_of(weight, optimizer.state[weight]).double()
    assert moved.mean() == pytest.approx(direction * 600 * 2**-20, rel=0.01)


@pytest.mark.parametrize("size", [4096, 4096 + 7])
def test_every_scale_of_gradient_beside_every_other(level, size):
    generator = torch.Generator().manual_seed(0)
    exponents = torch.randint(-50, 50, (size // 32 + 1, 1), generator=generator)
    spreads = torch.rand(size // 32 + 1, 1, generator=generator) * 13
    below = spreads * torch.rand(size // 32 + 1, 32, generator=generator)
    gradient = (2.0 ** (exponents - below)).view(-1)[:size] * (-1) ** torch.arange(size)
    gradient[::5] = gradient[64:96] = 0
    state = stepped(gradient, state_bits=8, betas=(0.0, 0.0))[1]
    assert_same(moment_of(state, "exp_avg"), gradient, rtol=0.125, atol=1e-38)
    assert_same(moment_of(state, "exp_avg_sq"), gradient.square(), rtol=0.125, atol=1e-38)


def test_an_outlier_never_makes_its_neighbours_steps_larger(level):
    gradient = torch.full((4096,), 1e-6)
    gradient[::32] = 1e6
    weight, state = stepped(gradient, 5, state_bits=8, lr=1.0, eps=0)
    assert moment_of(state, "exp_avg_sq").min() > 0
    exact, _ = stepped(gradient, 5, lr=1.0, eps=0)
    assert (weight > exact - 0.3).all()


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_value_survives_an_empty_update(level, dtype, bits):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    weight, _ = stepped(torch.zeros_like(values), 2, values, state_bits=bits)
    assert_same(weight, values)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("before", [32, 16, 8])
@pytest.mark.parametrize("after", [32, 16, 8])
def test_loading_into_another_width(dtype, before, after):
    saved, weights, *_ = run_rule("AMSGrad", before, dtype, dtype, steps=2)
    copies = [weight.detach().clone().requires_grad_() for weight in weights]
    loaded = swapstore.Adam(copies, state_bits=after)
    loaded.load_state_dict(copy.deepcopy(saved.state_dict()))
    old, new = saved.state[weights[-1]], loaded.state[copies[-1]]
    assert ("exp_avg_codes" in new) == (after == 8) != ("exp_avg" in new)
    for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
        tolerance = {} if after >= before else {"rtol": 2**-8 if after == 16 else 0.125}
        assert_same(
            moment_of(new, name), moment_of(old, name), atol=2e-5 * (after < 16), **tolerance
        )

    loaded.param_groups[0]["lr"], copies[-1].grad = 0, torch.zeros_like(copies[-1])
    loaded.step()  # which converts the master
    tolerance = {"rtol": 2**-14, "atol": 2**-31} if after == 8 != before else {}
    if before == 8 != after and dtype == torch.float16:
        tolerance = {"rtol": 2**-23}
    assert_same(master_of(copies[-1], new), master_of(weights[-1], old), **tolerance)
    assert len(new) == 1 + (6 if after == 8 else 3) + (dtype.itemsize == 2)


@pytest.mark.parametrize("bits", [4, "8", 8.0, None, True])
def test_other_widths_are_refused(bits):
    weights = [torch.ones(3, requires_grad=True)]
    with pytest.raises(swapstore.ConfigError, match="state_bits"):
        swapstore.Lion(weights, state_bits=bits)
    with pytest.raises(swapstore.ConfigError, match="state_bits"):
        swapstore.SGD([{"params": weights, "state_bits": bits}])
