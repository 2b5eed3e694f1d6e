"""Tensors with no memory at their address: torch's lazy zeros, and those with a freed storage."""

import pytest
import torch
from scenarios import both_ways, dense, stack

import swapstore
from swapstore.paging import is_paged

pytestmark = pytest.mark.not_on("mock", reason="it has no lazy zeros")


def lazy_zeros(like):
    leaf = torch.ones(like.shape, requires_grad=True)
    (zeros,) = torch.autograd.grad(leaf.sgn().sum(), leaf)
    assert not zeros.data_ptr()
    return zeros


def backward_through_signs(model):
    first, *others = model
    signs = torch.nn.functional.linear(torch.ones(2, 64), first[0].weight.sgn())
    torch.nn.Sequential(*others)(signs).sum().backward()


def backward_twice_through_abs(model):
    weights = list(model.parameters())
    norm = sum(weight.abs().sum() for weight in weights)
    gradients = torch.autograd.grad(norm, weights, create_graph=True)
    sum(gradient.square().sum() for gradient in gradients).backward()


@pytest.mark.parametrize("scenario", [backward_through_signs, backward_twice_through_abs])
def test_as_a_gradient(open_store, scenario):
    both_ways(open_store, lambda: stack(dense), scenario)


def test_as_a_gradient_from_before_paging(open_store):
    def build():
        backward_through_signs(model := stack(dense))
        return model

    both_ways(open_store, build, lambda model: model(torch.ones(64)))


def test_as_data_and_as_an_operand(open_store):
    def scenario(model):
        first, second, third = (block[0].weight for block in model[:3])
        first.data = lazy_zeros(first)
        second.data.copy_(lazy_zeros(second))
        return third + lazy_zeros(third), third * lazy_zeros(third), model(torch.ones(64))

    both_ways(open_store, lambda: stack(dense), scenario)


def test_clipping_and_our_adam_take_them_for_real_zeros(open_store):
    def scenario(model):
        optimizer = swapstore.AdamW(model.parameters(), max_grad_norm=1e-3)
        backward_through_signs(model)
        weight = model[0][0].weight
        if not is_paged(weight):
            weight.grad = torch.zeros_like(weight)
        swapstore.clip_grad_norm_(model.parameters(), 1e9)
        optimizer.step()
        optimizer.zero_grad()

    both_ways(open_store, lambda: stack(dense), scenario)


def test_a_freed_storage_is_never_read(open_store):
    layer = torch.nn.Linear(8, 8)
    layer.weight.untyped_storage().resize_(0)
    swapstore.offload(layer, open_store())
    assert is_paged(layer.bias) and not is_paged(layer.weight)
    with pytest.raises(swapstore.SwapError, match=r"bias.*with memory"):
        layer.bias.data = layer.weight.data
