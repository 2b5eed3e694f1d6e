"""`autograd.Function`s whose kernels take raw pointers, and know nothing of paging."""

import pytest
import torch
from oracle import assert_same, batch, mlp
from pointers import bytes_at, read_raw, zero_raw
from torch.utils.checkpoint import checkpoint
from twins import compare, train

import swapstore
from swapstore.paging import versions_of


def read_as_cpp_does(tensor):
    """Without a word to the tensor."""
    address = torch._C.TensorBase.data_ptr(tensor)
    assert address
    return bytes_at(address, tensor).view(tensor.dtype).view(tensor.shape).clone()


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, read, stashes):
        ctx.read, ctx.weight = read, weight if stashes else None
        ctx.save_for_backward(x, None if stashes else weight)
        return x @ read(weight).t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        weight = ctx.weight if weight is None else weight
        return gradient @ ctx.read(weight), gradient.t() @ x, None, None


linear = Linear.apply  # bound before anything is paged, as libraries do


def through(model, x, read=read_raw, stashes=False):
    for layer in model[::3]:
        x = linear(x, layer.weight, read, stashes).tanh() * 2
    return x


@pytest.mark.parametrize(
    ("read", "stashes", "reentrant"),
    [
        (read_raw, False, None),
        (read_raw, True, True),
        (read_as_cpp_does, False, False),
        (read_as_cpp_does, True, None),
    ],
)
def test_training(open_store, read, stashes, reentrant):
    def scenario(model):
        optimizer = swapstore.AdamW(model.parameters())
        for step in range(2):
            call = through, model, batch(step).requires_grad_(), read, stashes
            x = (
                through(*call[1:])
                if reentrant is None
                else checkpoint(*call, use_reentrant=reentrant)
            )
            x.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return x, model

    compare(open_store(), scenario)


def test_reading_changes_nothing(open_store):
    model = swapstore.offload(mlp().requires_grad_(False), store := open_store())
    store.flush()
    written, versions = store.stats().written_bytes, versions_of(model.parameters())
    for step in range(2):
        through(model, batch(step).requires_grad_()).sum().backward()
    assert_same(model[0].weight.cpu(), mlp()[0].weight.cpu())
    store.flush()
    assert (store.stats().written_bytes, versions_of(model.parameters())) == (written, versions)
    assert store.stats().read_bytes > 1 << 20
    if tier := model[0].weight._storage.tier:
        assert tier.downloads.moved_bytes == 0
    with pytest.raises(swapstore.SwapError, match="resident"):
        model[0].weight.data_ptr()


class Edit(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, edit):
        edit(weight)
        return read_raw(weight[:4]).sum()


def fail(weight):
    zero_raw(weight[1])
    raise KeyError


def in_residence(weight):
    with swapstore.resident(weight):
        zero_raw(weight[2])


def test_edits_are_kept_however_they_are_made(open_store):
    def scenario(model):
        weights = [layer.weight for layer in model[::3]]
        edits = lambda w: zero_raw(w[0]), lambda w: w.data[3].add_(1), in_residence, lambda w: None
        for _ in range(2):
            for weight, edit in zip(weights, edits, strict=False):
                yield Edit.apply(weight, edit)
                yield Edit.apply(weight, edits[-1])  # which must not hide the edit
            with pytest.raises(KeyError):
                Edit.apply(weights[4], fail)
            yield train(model), model
            Edit.apply(weights[0].grad, edits[0])
            yield swapstore.clip_grad_norm_(model.parameters(), 0.1), weights[0].grad

    compare(open_store(), scenario)


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *weights):
        return sum(weight.sum() for weight in weights)


def test_a_function_may_take_more_than_fits(open_store):
    compare(open_store(), lambda model: [Sum.apply(*model.parameters())])
