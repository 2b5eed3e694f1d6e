"""`resident`, with kernels that really follow raw pointers."""

import contextlib
import pickle

import numpy as np
import pytest
import torch
from oracle import assert_same, assert_same_weights, batch, loss_of, mlp
from pointers import bytes_at, read_raw, zero_raw
from twins import compare, train

import swapstore
from swapstore import resident


class RawLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        with resident(x, weight, None):
            return x @ read_raw(weight).t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        with resident(weight):
            return gradient @ read_raw(weight), gradient.t() @ x


def test_a_raw_kernel_in_forward_and_backward(open_store):
    def scenario(model):
        optimizer = swapstore.AdamW(model.parameters())
        for step in range(2):
            x = batch(step)
            for layer in model[::3]:
                x = RawLinear.apply(x, layer.weight).tanh() * 2
            x.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return x, model

    compare(open_store(), scenario)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_raw_edits_are_kept_and_pointers_stay_valid_across_steps(open_store, dtype):
    def scenario(model):
        optimizer = swapstore.AdamW(model.parameters(), max_grad_norm=0.1)
        train(model, optimizer)
        weight = model[0].weight
        with resident(model[0]):
            address = weight.data_ptr()
            for row in (1, 2):
                zero_raw(weight[row])
                train(model, optimizer)
                yield bytes_at(address, weight).clone()
            zero_raw(weight[3])
        loss_of(model, 5, dtype=dtype).backward()
        with resident(weight.grad):
            zero_raw(weight.grad[:64])
        optimizer.step()
        yield model

    compare(open_store(), scenario, lambda: mlp(depth=36).to(dtype))


@pytest.mark.not_on("mock", "cuda", reason="it reads the memory on the host")
def test_arrays_and_dlpack_share_the_memory(open_store):
    def scenario(model):
        weight = model[0].weight
        with resident(weight):
            weight.detach().numpy()[0] = 1
            torch.from_dlpack(weight.data[1:])[0] = 2
            torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight.data))[2] = 3
            weight.data[3].apply_(lambda value: value + 4)
            yield np.from_dlpack(weight.data.t()).tobytes(), pickle.loads(pickle.dumps(weight))
            assert weight.untyped_storage().data_ptr() == weight.data_ptr()
        yield train(model), model

    compare(open_store(), scenario)


def test_nested_contexts_and_exceptions(open_store):
    def scenario(model):
        with pytest.raises(KeyError), resident(model[0]):
            with resident(model[0].weight.t(), model[3]):
                zero_raw(model[3].weight[0])
            yield loss_of(model, 0)
            zero_raw(model[0].weight[1])
            raise KeyError
        yield train(model), model

    compare(open_store(), scenario)


def test_contexts_may_end_in_any_order(open_store):
    def scenario(model):
        with contextlib.ExitStack() as later:
            with resident(model[0]):
                later.enter_context(resident(model[0].weight))
            yield loss_of(model, 0)
            zero_raw(model[0].weight[1])
        yield train(model), model

    compare(open_store(), scenario)


def test_assigned_data_can_be_resident(open_store):
    def scenario(model):
        model[0].weight.data = source = torch.randn(129, 128)[1:]
        with resident(model[0]):
            assert model[0].weight.data_ptr() == source.data_ptr()
            del source
            zero_raw(model[0].weight[1])
            yield train(model), read_raw(model[0].weight)
        yield train(model), model

    compare(open_store(), scenario)


def test_too_much_at_once_is_refused_and_harms_nothing(open_store):
    paged, plain = swapstore.offload(mlp(), open_store()), mlp()
    budget = "device_memory" if paged[0].weight._storage.tier else "host_memory"
    with pytest.raises(swapstore.BudgetError, match=budget), resident(paged):
        pass
    with pytest.raises(swapstore.SwapError, match="resident"):
        paged[0].weight.data_ptr()
    assert_same(train(paged), train(plain))
    assert_same_weights(paged, plain)


def test_a_resident_model_cannot_be_materialized(open_store):
    model = swapstore.offload(mlp(depth=1), open_store())
    with resident(model[1]), pytest.raises(swapstore.SwapError, match=r"1\.weight is resident"):
        swapstore.materialize(model)


def test_only_tensors_and_modules_are_taken():
    with pytest.raises(swapstore.ConfigError, match="not list"), resident([torch.ones(1)]):
        pass
