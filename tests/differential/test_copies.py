"""Copying, averaging, casting, resizing and materializing a paged model."""

import copy

import pytest
import torch
from oracle import assert_same_gradients, assert_same_weights, assert_went_to_disk, loss_of, mlp
from torch import nn
from torch.optim import swa_utils
from twins import compare, language_model, train

import swapstore
from swapstore.paging import is_paged


def tied():
    model = mlp()
    model[3].weight = model[0].weight
    model[6].bias.requires_grad = False
    return model


def paged_like(model, other):
    return {is_paged(p) for p in model.parameters()} == {is_paged(p) for p in other.parameters()}


def test_a_deep_copy_is_paged_and_independent(open_store):
    def scenario(model):
        train(model, swapstore.AdamW(model.parameters()))
        twin, state = copy.deepcopy(model), copy.deepcopy(model.state_dict())
        assert paged_like(twin, model)
        assert twin[3].weight is twin[0].weight
        yield [(isinstance(p, nn.Parameter), p.requires_grad, p.grad) for p in twin.parameters()]
        yield train(twin, steps=2), train(model), twin, model
        state["0.weight"].zero_()
        yield state

    compare(open_store(), scenario, tied)


def test_copying_a_model_together_with_its_optimizer(open_store):
    def scenario(model):
        optimizer = swapstore.AdamW(model.parameters())
        train(model, optimizer)
        twin, twins_optimizer = copy.deepcopy((model, optimizer))
        return train(twin, twins_optimizer), train(model, optimizer), twin, model

    compare(open_store(), scenario)


@pytest.mark.parametrize(
    "options",
    [{}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9), "use_buffers": True}],
    ids=["swa", "ema"],
)
def test_moving_averages(open_store, options):
    def scenario(model):
        average = swa_utils.AveragedModel(model, **options)
        by_hand = [p.detach().clone() for p in model.parameters()]
        optimizer = swapstore.AdamW(model.parameters())
        for _ in range(3):
            train(model, optimizer)
            average.update_parameters(model)
            for mean, p in zip(by_hand, model.parameters(), strict=True):
                mean.mul_(0.9).add_(p.data, alpha=0.1)
        assert paged_like(average, model)
        return average, by_hand, loss_of(average, 0)

    compare(open_store(), scenario)


def test_casts_keep_parameters_paged_tied_and_trainable(open_store):
    here = torch.get_default_device()

    def scenario(model):
        parameters, before = list(model.parameters()), is_paged(model[0].weight)
        train(model)
        for cast in (model.half, model.double, lambda: model.to(here, torch.bfloat16), model.float):
            cast()
            assert all(p is q for p, q in zip(model.parameters(), parameters, strict=True))
            assert all(is_paged(p) == before for p in parameters)
            assert is_paged(model[0].weight.grad) == before
            yield [p.grad for p in parameters]
            yield train(model), model

    compare(open_store(), scenario, tied)


def test_channels_last(open_store):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Conv2d(48, 48, 3, padding=1) for _ in range(14)))

    def scenario(model):
        model.to(memory_format=torch.channels_last)
        model(torch.randn(2, 48, 4, 4)).sum().backward()
        return [(p, p.stride(), p.grad, p.grad.stride()) for p in model.parameters()]

    compare(open_store(), scenario, make)


@pytest.mark.parametrize("tie", [False, True])
def test_resize_token_embeddings(open_store, tie):
    def scenario(model):
        before = is_paged(model.lm_head.weight)
        for size in (530, 500):
            model.resize_token_embeddings(size)
            yield train(model, swapstore.AdamW(model.parameters())), model
            model.zero_grad()
        assert (model.lm_head.weight is model.get_input_embeddings().weight) == tie
        assert is_paged(model.get_input_embeddings().weight) == before

    compare(open_store(), scenario, lambda: language_model(tie_word_embeddings=tie))


def test_a_materialized_model_outlives_its_store(open_store):
    store = open_store()
    paged, plain = swapstore.offload(tied(), store), tied()
    parameters = list(paged.parameters())
    optimizers = [swapstore.AdamW(model.parameters()) for model in (paged, plain)]
    for model, optimizer in zip((paged, plain), optimizers, strict=True):
        train(model, optimizer, steps=2)

    assert swapstore.materialize(paged) is paged
    assert_went_to_disk(store)
    store.close()

    assert all(p is q for p, q in zip(paged.parameters(), parameters, strict=True))
    assert all(type(p) is nn.Parameter and not vars(p) for p in parameters)
    assert_same_gradients(paged, plain)
    train(paged), train(plain)
    assert_same_weights(paged, plain)


def test_an_optimizer_carries_on_through_materializing_and_paging_again(open_store):
    store = open_store()

    def scenario(model):
        paged = is_paged(model[0].weight)
        optimizer = swapstore.AdamW(model.parameters())
        yield train(model, optimizer)
        yield train(swapstore.materialize(model), optimizer)
        yield train(swapstore.offload(model, store) if paged else model, optimizer), model

    compare(store, scenario, lambda: mlp(depth=36).bfloat16())


def test_materializing_keeps_memory_shared_with_assigned_data(open_store):
    def scenario(model):
        model[0].weight.data = source = torch.randn(128, 128)
        train(model)
        swapstore.materialize(model)
        source.mul_(0.1)
        return train(model), model, source

    compare(open_store(), scenario)
