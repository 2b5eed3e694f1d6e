"""Programs that compute on several streams, as FSDP does. They wait only for their own tensors."""

import contextlib

import pytest
import torch
from device_twin import HOME
from oracle import assert_same, assert_same_gradients, mlp
from tiers import tier_of, twin_only

import swapstore
from swapstore.paging.device import tier_for


@pytest.fixture
def on_side(accelerator):
    """A context for a side stream, whose work comes late. Afterwards the main one waits for it."""

    @contextlib.contextmanager
    def context(tier):
        if accelerator.type != "cuda":
            with tier._backend.on("side"):
                yield
                ended = tier._backend.record()
            tier._backend.wait(ended)
            return
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            torch.cuda._sleep(20_000_000)
            yield
        torch.cuda.current_stream().wait_stream(side)

    return context


def test_a_side_stream_reads_and_overwrites_weights(accelerator, open_store, on_side):
    model, plain = (
        swapstore.offload(mlp(depth=6), open_store(), accelerator, "200KiB"),
        mlp(depth=6),
    )
    with torch.no_grad():
        for number in range(3):
            with on_side(tier_of(model)):
                copies = [p.clone() for p in model.parameters()]
                model[0].weight.fill_(number)
            for copy, ours, theirs in zip(
                copies, model.parameters(), plain.parameters(), strict=True
            ):
                assert_same(copy, theirs)
                ours.add_(1), theirs.add_(1)
            plain[0].weight.fill_(number + 1)


@twin_only
def test_a_stream_waits_for_a_copy_that_another_has_made(accelerator, open_store):
    """As of an activation or a gradient, which the program cannot know to wait for."""
    model = swapstore.offload(mlp(depth=1), open_store(), accelerator)
    with torch.no_grad():
        with tier_of(model)._backend.on("side"):
            model[0].weight.fill_(2)
        assert model[0].weight.sum() == 2 * 128 * 128


@twin_only
def test_an_activation_is_moved_only_after_the_stream_that_made_it(accelerator, open_store):
    twin = tier_for(store := open_store(), accelerator)._backend
    inputs = torch.randn(256, 128, requires_grad=True)
    with swapstore.offload_activations(store), twin.on("side"):
        loss = inputs.exp().sum()
        twin.stream = HOME
        assert "side" not in twin.follows[HOME]
    assert "side" in twin.follows[HOME]
    loss.backward()
    assert_same(inputs.grad, inputs.exp())


def test_half_of_a_model_runs_on_a_side_stream(accelerator, open_store, on_side):
    store = open_store()
    model, plain = swapstore.offload(mlp(depth=8), store, accelerator, "512KiB"), mlp(depth=8)
    inputs = torch.randn(256, 128)
    for _ in range(2):
        with swapstore.offload_activations(store):
            with on_side(tier_of(model)):
                hidden = model[:12](inputs)
            loss = model[12:](hidden).sum()
        loss.backward()
        plain(inputs).sum().backward()
        assert_same_gradients(model, plain)


@pytest.mark.gpu
def test_buffers_belong_to_one_stream_whichever_asks(open_store):
    model = swapstore.offload(mlp(width=1024, depth=2), open_store("64MiB"), "cuda", "32MiB")
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        model[0].weight.sum()
    assert tier_of(model).held_bytes
    address = model[0].weight._storage.slot.memory.data_ptr()
    segments = torch.cuda.memory_snapshot()
    (own,) = (s for s in segments if 0 <= address - s["address"] < s["total_size"])
    assert own["stream"] == torch.cuda.current_stream().cuda_stream
