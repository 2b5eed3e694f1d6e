"""Running out of device memory, recovering from it, and the default budget."""

import pytest
import torch
from device_twin import Twin
from oracle import assert_same_weights, loss_of, mlp
from tiers import sgd, tier_of, twin_only
from torch import nn

import swapstore
from swapstore.paging import device
from swapstore.paging.device.tier import Tier

KIB, MIB = 1 << 10, 1 << 20


@twin_only
def test_out_of_memory_drops_the_cache_and_retries(accelerator, open_store, monkeypatch):
    monkeypatch.setattr(Twin, "enforced", True)
    model = swapstore.offload(mlp(), open_store(), accelerator, "900KiB")
    tier = tier_of(model)
    loss_of(model, 0)
    tier._backend.foreign = 700 << 10
    assert_same_weights(sgd(model), sgd(mlp()))
    assert tier.held_bytes <= 324 << 10

    tier._backend.foreign = 1000 << 10
    with pytest.raises(torch.OutOfMemoryError) as error:
        loss_of(model, 0)
    for part in ("The twin is out", "swapstore holds", "activations, take 1000 KiB", "smaller"):
        assert part in str(error.value)
    tier._backend.foreign = 0
    assert_same_weights(model, sgd(mlp()))


@twin_only
def test_out_of_memory_in_an_ordinary_operation(accelerator, open_store, monkeypatch, caplog):
    monkeypatch.setattr(Twin, "enforced", True)
    model = swapstore.offload(mlp(), open_store(), accelerator, "900KiB")
    loss_of(model, 0)
    with pytest.raises(torch.OutOfMemoryError):
        tier_of(model)._backend.demand(500 << 10)
    assert "swapstore holds" in caplog.text
    loss_of(model, 0)
    tier_of(model)._backend.demand(500 << 10)  # the user's second try finds room


@twin_only
@pytest.mark.parametrize("steps", [True, False])
@pytest.mark.parametrize(("activations", "limit"), [(100, 600), (560, 400)])
def test_a_batch_size_search_costs_only_what_the_batch_needs(
    accelerator, open_store, monkeypatch, steps, activations, limit
):
    monkeypatch.setattr(Twin, "enforced", True)
    model = swapstore.offload(mlp(depth=12), open_store(), accelerator, "600KiB")
    tier = tier_of(model)
    for size in (4096, 2048, 1024):
        loss_of(model, 0)
        with pytest.raises(torch.OutOfMemoryError):
            tier._backend.demand(size * KIB)
    for _ in range(1 if steps else 20):
        loss_of(model, 0)
        tier._backend.demand(activations * KIB)
    if steps:
        assert tier.limit.nbytes < 150 * KIB
        torch.optim.SGD(model.parameters()).step()
    assert limit <= tier.limit.nbytes / KIB <= min(600, 1024 - activations)


@twin_only
@pytest.mark.parametrize("empties", [False, True])
@pytest.mark.parametrize(("activations", "limit"), [(64, 832), (256, 448), (640, 256)])
def test_the_first_step_sizes_the_default(
    accelerator, open_store, monkeypatch, activations, limit, empties
):
    monkeypatch.setattr(device, "Tier", Tier)
    monkeypatch.setattr(Twin, "enforced", True)
    model, plain = swapstore.offload(mlp(), open_store(), accelerator), mlp()
    tier, optimizer = tier_of(model), torch.optim.SGD(model.parameters())
    optimizer.step()  # which says nothing about this model
    loss_of(model, 0)
    tier._backend.demand(activations * KIB)
    if empties:
        tier._backend.empty_cache()
    assert tier.limit.nbytes == 256 * KIB
    optimizer.step()
    assert tier.limit.nbytes == pytest.approx(limit * KIB, rel=0.1)
    assert_same_weights(sgd(model), sgd(plain))
    assert limit - 70 < tier._backend.peak / KIB <= limit


@pytest.fixture
def full_gpu(open_store):
    """A model with 768 MiB of cached weights, its input, and ballast that leaves 256 MiB free."""
    with swapstore.building(open_store("512MiB"), "cuda", "1GiB"):
        model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(12)))
    inputs = torch.ones(1 << 15, 4096, device="cuda")
    model.requires_grad_(False)(inputs[:2])
    torch.cuda.empty_cache()
    size = torch.cuda.mem_get_info()[0] - 256 * MIB
    ballast = [torch.empty(size, dtype=torch.uint8, device="cuda")]
    yield model, inputs, ballast
    ballast.clear()
    torch.cuda.empty_cache()  # or the next test's tensors would hold on to it


@pytest.mark.gpu
def test_a_real_device_runs_out_in_a_paged_operation(full_gpu):
    model, inputs, _ = full_gpu
    assert model[0](inputs)[0].isfinite().all()  # 512 MiB fit only without the cached weights
    with pytest.raises(torch.OutOfMemoryError, match="swapstore holds"):
        model[0](inputs[:1].expand(1 << 20, -1))  # whose result is the first thing allocated


@pytest.mark.gpu
def test_a_real_device_runs_out_in_an_ordinary_operation(full_gpu, caplog):
    model, inputs, ballast = full_gpu
    with pytest.raises(torch.OutOfMemoryError):
        inputs.clone()
    assert "swapstore holds" in caplog.text
    model[0](inputs[:2])
    inputs.clone()
    assert tier_of(model).limit.nbytes < 512 * MIB
    ballast.clear()
    torch.cuda.empty_cache()
    torch.optim.SGD(model.parameters()).step()
    assert tier_of(model).limit.nbytes == 1024 * MIB
