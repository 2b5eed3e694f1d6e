"""The Adam kernel in RAM, on as many threads as torch uses, for every system."""

import time

import pytest
import torch

import swapstore
from swapstore import kernels

TENSORS, ELEMENTS = 8, 16 << 20


def parameters(dtype=torch.float32):
    made = torch.nn.ParameterList(torch.randn(ELEMENTS).to(dtype) for _ in range(TENSORS))
    for parameter in made:
        parameter.grad = torch.randn(ELEMENTS).to(dtype)
    return made


def rate(optimizer, finish=lambda: None):
    def measure():
        started = time.perf_counter()
        optimizer.step()
        finish()
        return TENSORS * ELEMENTS / (time.perf_counter() - started) / 1e9

    measure()  # the first step allocates the moments
    return measure


def deepspeed_adam(tensors):
    return pytest.importorskip("deepspeed.ops.adam").DeepSpeedCPUAdam(tensors, weight_decay=0.01)


@pytest.mark.timeout(900)  # DeepSpeed compiles on first use
@pytest.mark.parametrize(
    ("name", "make", "target"),
    [
        ("DeepSpeedCPUAdam", deepspeed_adam, 1.0),
        ("torch's fused AdamW", lambda tensors: torch.optim.AdamW(tensors, fused=True), None),
    ],
    ids=["deepspeed", "torch"],
)
def test_kernel(versus, name, make, target):
    peer = rate(make(list(parameters())))
    with swapstore.Store(None, "3GiB") as store:
        ours = swapstore.AdamW(swapstore.offload(parameters(), store))
        versus("Adam, fp32", "billion/s", rate(ours, store.flush), name, peer, target, rounds=15)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("level", kernels.LEVELS[1:])
def test_compact_state(versus, monkeypatch, level, bits, dtype):
    monkeypatch.setattr(kernels, "level", kernels.LEVELS.index(level))
    with swapstore.Store(None, "5GiB") as store:

        def rate_at(state_bits):
            tensors = swapstore.offload(parameters(getattr(torch, dtype)), store)
            return rate(swapstore.AdamW(tensors, state_bits=state_bits), store.flush)

        name = f"Adam, {dtype}, {bits}-bit state (approximates), {level}"
        versus(name, "billion/s", rate_at(bits), "32-bit state", rate_at(32), 0.8, rounds=9)
