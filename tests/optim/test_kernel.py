"""The native kernel, at each SIMD level that this processor runs, against torch."""

import pytest
import torch
from compact_state import master_of
from kernel_runs import DTYPES, PAIRS, SIZES, run_both
from oracle import assert_same

import swapstore
from swapstore.paging.norms import square_sum


@pytest.mark.parametrize(("dtype", "grad_dtype"), PAIRS)
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize(
    "options",
    [
        {"lr": 1e-2},
        {"lr": 1e-2, "weight_decay": 0.1, "betas": (0.8, 0.95), "eps": 1e-3},
        {"lr": 1e-2, "weight_decay": 0.1, "amsgrad": True, "maximize": True, "betas": (0.0, 0.5)},
    ],
)
def test_matches_torch_on_fp32_masters(level, dtype, grad_dtype, name, options):
    classes = getattr(swapstore, name), getattr(torch.optim, name)
    optimizer, ours, reference, masters = run_both(*classes, dtype, grad_dtype, **options)
    for parameter, master in zip(ours, masters, strict=True):
        our_master = master_of(parameter, optimizer.state[parameter])
        assert_same(our_master, master, rtol=1e-5, atol=2e-6)
        for moment, value in reference.state[master].items():
            assert_same(optimizer.state[parameter][moment], value, moment, rtol=1e-5, atol=1e-6)
        # bf16 breaks ties away from zero, where torch's cast goes to even.
        tie = (our_master.view(torch.int32) & 0xFFFF == 0x8000) & (dtype == torch.bfloat16)
        assert_same(parameter[~tie], our_master.to(dtype)[~tie])


@pytest.mark.parametrize(
    ("dtype", "grad_dtype"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)]
)
def test_other_gradients_are_refused(dtype, grad_dtype):
    parameter = torch.ones(4, dtype=dtype, requires_grad=True)
    parameter.grad_dtype = grad_dtype
    parameter.sum().backward()
    with pytest.raises(swapstore.ConfigError, match="grad_dtype"):
        swapstore.Adam([parameter]).step()
    assert parameter.tolist() == [1] * 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_survives_an_empty_update(level, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    parameter = values.clone().requires_grad_()
    parameter.grad = torch.zeros_like(values)
    swapstore.Adam([parameter]).step()
    assert_same(parameter, values)


def test_fp16_rounds_as_torch_does(level):
    halves = torch.arange(0, 0x7C00).to(torch.int16).view(torch.float16)
    gaps = torch.cat([halves[1:].float(), torch.tensor([65536.0])]) - halves.float()
    for fraction in (0.25, 0.5, 0.75):
        parameter = halves.clone().requires_grad_()
        # With no momentum and a huge eps, the update is exactly minus the gradient's moment.
        optimizer = swapstore.Adam([parameter], lr=2.0**40, betas=(0.5, 0.0), eps=2.0**40)
        parameter.grad = torch.zeros_like(halves)
        optimizer.state[parameter]["exp_avg"] = -gaps * fraction
        optimizer.step()
        master = optimizer.state[parameter]["master"]
        assert_same(master, halves.float() + gaps * fraction)
        assert_same(parameter, master.half())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [0, *SIZES, 3_000_001])
def test_sum_of_squares(level, dtype, size):
    values = torch.randn(size).to(dtype)
    assert square_sum(values) == pytest.approx(values.double().square().sum().item(), rel=1e-6)
