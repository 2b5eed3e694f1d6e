"""Reading and editing a paged model's weights and gradients from outside its modules."""

import ctypes

import numpy as np
import pytest
import torch
from oracle import assert_same, loss_of, mlp, weight_bytes
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from twins import compare, train

import swapstore
from swapstore import SwapError
from swapstore.paging import is_paged
from swapstore.paging.locations import IN_BLOCK


def test_an_l2_penalty(open_store):
    def scenario(model):
        loss = loss_of(model, 0) + 1e-3 * sum(p.square().sum() for p in model.parameters())
        loss.backward()
        return loss, [p.grad for p in model.parameters()]

    compare(open_store(), scenario)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_edits_at_any_time_survive_the_next_step(open_store, dtype):
    def scenario(model):
        optimizer = swapstore.AdamW(model.parameters(), lr=1e-3)
        for step in range(3):
            loss_of(model, step, dtype=dtype).backward()
            model[0].weight.grad[3:9] = 0
            model[3].weight.grad.data.mul_(0.5)
            model[6].bias.grad = torch.ones_like(model[6].bias)
            model[9].weight.data.add_(0.01)
            optimizer.step()
            yield model[0].weight.grad, model[3].weight.grad, model[-3].weight
            if step:
                assert_same(model[0].weight[0], torch.full((128,), 3.0, dtype=dtype), atol=0.01)
                assert model[3].weight.abs().max() < 0.01
            with torch.no_grad():
                model[0].weight[0] = 3
                model[3].weight.data.zero_()
                model[6].weight.clamp_(-0.05, 0.05)
                model[12].weight.data = model[12].weight.data * 0.5
                nn.init.normal_(model[18].weight, std=0.1)
            optimizer.zero_grad(set_to_none=bool(step))
        yield model

    compare(open_store(), scenario, lambda: mlp(depth=36).to(dtype))


def test_state_dict_entries_are_live_views(open_store):
    def scenario(model):
        state = model.state_dict()
        state["0.weight"].mul_(2)
        train(model, swapstore.AdamW(model.parameters()))
        return state, model

    compare(open_store(), scenario)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("source_is_paged", [False, True])
def test_load_state_dict(open_store, assign, source_is_paged):
    store = open_store()

    def scenario(model):
        source, paged = mlp(seed=5), is_paged(model[0].weight)
        if source_is_paged and paged:
            swapstore.offload(source, store)
        train(model, swapstore.AdamW(model.parameters()))
        model[3].load_state_dict(source[6].state_dict(), assign=assign)
        yield train(model), source
        model.load_state_dict(source.state_dict(), assign=assign)
        yield train(model), model, source
        assert all(isinstance(p, nn.Parameter) for p in model.parameters())
        assert all(is_paged(p.grad) == is_paged(p) for p in model.parameters())
        if paged:
            swapstore.offload(model, store)  # assigned tensors are used as they are, until this
            assert all(map(is_paged, model.parameters()))
        yield train(model), model

    compare(store, scenario)


def test_an_ordinary_model_loads_a_paged_state_dict(open_store):
    def scenario(model):
        other = mlp(seed=5)
        other.load_state_dict(model.state_dict())
        assert not any(map(is_paged, other.parameters()))
        return train(other), other, model

    compare(open_store(), scenario)


def test_assigned_data_is_shared_with_its_source(open_store):
    def scenario(model):
        source = torch.randn(128, 128) / 10
        model[0].weight.data = source
        model[3].weight.data = model[6].weight.data
        model[9].weight.data = model[12].weight.data = torch.randn(128, 128).t() / 10
        model[15].bias.data = torch.zeros(1)
        model[15].bias.data = torch.ones(128)
        source[0] = 0
        train(model, swapstore.AdamW(model[:3].parameters()))
        train(model)
        return source, model, model[9].weight.stride()

    compare(open_store(), scenario)


def test_swapping_data_out_and_back(open_store):
    def scenario(model):
        kept = [p.data for p in model.parameters()]
        for p in model.parameters():
            p.data = p.data * 0.5
        yield loss_of(model, 0)
        for p, data in zip(model.parameters(), kept, strict=True):
            p.data = data
        yield train(model), model

    compare(open_store(), scenario)


def test_ordinary_data_cannot_become_paged(open_store):
    paged, plain = swapstore.offload(mlp(depth=1), open_store()), mlp(depth=1, seed=1)
    with pytest.raises(SwapError, match=r"0\.weight, which is paged.*clone"):
        plain[0].weight.data = paged[0].weight.data
    plain[0].weight.data = paged[0].weight.data.clone()
    assert_same(paged[0].weight, plain[0].weight)


def test_parameters_to_a_vector_and_back(open_store):
    store = open_store()

    def scenario(model):
        vector = parameters_to_vector(model.parameters()).detach() * 0.5
        vector_to_parameters(vector, model.parameters())
        vector.add_(0.01)
        yield train(model), vector
        del vector
        before = store.stats().read_bytes
        with torch.no_grad():
            yield loss_of(model, 0), loss_of(model, 1)
        if is_paged(model[0].weight):  # the weights left the vector, once nothing else used it
            assert store.stats().read_bytes - before > weight_bytes(model) // 4
            assert all(p._storage.location is IN_BLOCK for p in model.parameters())
        yield train(model), model

    compare(store, scenario)


def test_printing(open_store):
    def scenario(model):
        train(model)
        weight, bias = model[0].weight, model[0].bias
        values = weight, bias, weight.data, weight.grad, weight.t(), bias[0], bias.data[:0]
        yield str(model), [(repr(v), str(v), f"{v}") for v in values]
        yield f"{bias[0]:.3f}", f"{bias.data[1]:8.2e}", repr(model.state_dict())

    compare(open_store(), scenario)


@pytest.mark.not_on("mock", "cuda", reason="it reads the memory on the host")
def test_values_as_python_and_numpy(open_store):
    def scenario(model):
        train(model)
        weight = model[0].weight
        yield weight.tolist(), weight.grad.t()[3].tolist(), weight[2, 3].item()
        yield float(weight.data[0, 0]), bool(weight.data[0, 0]), [row.sum() for row in weight]
        arrays = weight.detach().numpy(), weight.t().numpy(force=True), np.asarray(weight.grad)
        yield [(array.tobytes(), array.strides) for array in arrays]
        yield torch.as_tensor(weight, dtype=torch.float64), weight.new_tensor([1]), weight.type()
        yield torch.tensor([weight.data[0, 0], weight.grad[0, 1]])
        yield torch.tensor([weight.data.view(torch.int32)[0, 0]])
        yield weight.data[3].apply_(abs), weight
        yield weight.data[4].map_(weight.data[5], max), torch.ones(128).map_(weight.data[5], min)
        yield weight.data[6].map2_(weight.data[7], torch.zeros(1), max), weight
        yield torch.zeros(128).map2_(torch.zeros(1), y=weight.data[7], callable=max)
        with pytest.raises(RuntimeError, match="requires grad"):
            weight.numpy()

    compare(open_store(), scenario)


@pytest.mark.not_on("mock", "cuda", reason="it reads the memory on the host")
def test_an_array_cannot_be_edited_since_the_edit_would_be_lost(open_store):
    model = swapstore.offload(mlp(depth=1), open_store())
    with pytest.raises(ValueError, match="read-only"):
        model[0].weight.detach().numpy()[0] = 1


@pytest.mark.parametrize(
    "use",
    [
        lambda t: t.data_ptr(),
        lambda t: t[1:].data_ptr(),
        lambda t: int(t.untyped_storage().data_ptr()),
        lambda t: t.const_data_ptr(),
        lambda t: torch.utils.dlpack.to_dlpack(t),
        torch.from_dlpack,
        np.from_dlpack,
    ],
)
@pytest.mark.not_on("mock", reason="DLPack does not know it")
def test_pointers_are_refused_outside_resident(open_store, use):
    model = swapstore.offload(mlp(depth=1), open_store())
    with pytest.raises(SwapError, match=r"0\.weight is paged.*resident"):
        use(model[0].weight.data)


def test_storages_tell_what_is_shared_and_hold_no_bytes(open_store):
    model = swapstore.offload(mlp(depth=2), open_store())
    weight = model[0].weight
    storage = weight.untyped_storage()
    assert storage.nbytes() == weight.nbytes
    assert storage.data_ptr() == weight.data[5].untyped_storage().data_ptr()
    assert storage.data_ptr() != model[3].weight.untyped_storage().data_ptr()
    assert "0.weight" in repr(storage)
    with pytest.raises((ctypes.ArgumentError, SwapError)):
        ctypes.string_at(storage.data_ptr(), 4)
    for use in (storage.clone, storage.float, lambda: storage[0], lambda: storage.resize_(0)):
        with pytest.raises(SwapError, match=r"0\.weight is paged.*clone"):
            use()
    with pytest.raises(SwapError, match="materialize"):
        model.share_memory()


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_typed_storages_hold_no_bytes_either(open_store):
    weight = swapstore.offload(mlp(depth=1), open_store())[0].weight
    storage = weight.storage()
    assert storage.size() == weight.numel() and "0.weight" in repr(storage)
    assert storage.data_ptr() == weight.untyped_storage().data_ptr()
    for use in (storage.double, storage.tolist, lambda: storage.fill_(0), lambda: storage[0]):
        with pytest.raises(SwapError, match=r"0\.weight is paged.*clone"):
            use()
