"""Triton, cuDNN's recurrent layers, and DataParallel."""

import pytest
import torch
from oracle import assert_same, assert_same_gradients, batch, mlp
from pointers import raw_bytes
from tiers import tier_of
from torch import nn
from twins import compare

import swapstore
from swapstore.paging import is_paged


@pytest.mark.not_on("mock", reason="Triton has no back end for it")
def test_a_triton_kernel(accelerator, open_store, monkeypatch):
    if accelerator.type != "cuda":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    pytest.importorskip("triton")
    from gpu.scale_kernel import scale_rows

    def scale(rows, weight):
        operands = [rows.contiguous(), weight, result := torch.empty_like(rows)]
        if accelerator.type != "cuda":  # the launcher asks for addresses; the interpreter does not
            operands = [raw_bytes(t).view(t.dtype) for t in operands]
        scale_rows[(len(rows),)](*operands, 128)
        return result

    class Scale(torch.autograd.Function):
        __module__ = "liger_kernel.ops"  # so nothing is lent until Triton asks

        @staticmethod
        def forward(ctx, rows, weight):
            ctx.save_for_backward(rows, weight)
            return scale(rows, weight)

        @staticmethod
        def backward(ctx, gradient):
            rows, weight = ctx.saved_tensors
            return scale(gradient, weight), (gradient * rows).sum(0)

    def scenario(model):
        optimizer = swapstore.AdamW(model.parameters())
        for step in range(2):
            x = batch(step)
            for layer, norm in zip(model[::3], model[1::3], strict=True):
                x = Scale.apply(layer(x), norm.weight).tanh() * 2
            x.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return x, model

    compare(open_store("512KiB"), scenario, lambda: mlp(depth=10))


def packing(inputs, weights, *settings):
    packed = torch.cat([weight.flatten() for weight in weights])
    return inputs * packed[0], inputs.clone(), inputs.clone(), inputs.new_empty(0), packed


def test_the_weights_that_cudnn_packs_are_paged(card, open_store):
    def run(layer):
        if card.type == "cuda":
            return layer(inputs)[0]
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("_cudnn_rnn", packing, "CPU")
            settings = 2, 64, 0, 1, False, 0.0, True, False, [], None
            return torch._cudnn_rnn(inputs, layer._flat_weights, 4, None, inputs, None, *settings)[
                0
            ]

    def lstm():
        torch.manual_seed(0)
        return nn.LSTM(64, 64).to(card)

    layer, plain = swapstore.offload(lstm(), open_store(), card, "512KiB"), lstm()
    inputs = torch.randn(5, 2, 64, device=card)
    ours, theirs = run(layer), run(plain)
    assert_same(ours, theirs)
    packed = ours.grad_fn._saved_result4
    assert is_paged(packed)
    assert tier_of(layer).held_bytes <= 512 << 10
    assert_same(packed, theirs.grad_fn._saved_result4)
    if card.type == "cuda":
        ours.sum().backward(), theirs.sum().backward()
        assert_same_gradients(layer, plain)


@pytest.mark.parametrize(("layers", "uses_cudnn"), [(1, True), (12, False)])
def test_a_recurrent_module_that_is_too_large_does_without(card, open_store, layers, uses_cudnn):
    def gru():
        torch.manual_seed(0)
        return nn.GRU(64, 64, layers).to(card)

    module, seen = swapstore.offload(gru(), open_store(), card, "512KiB"), []
    module.check_forward_args = lambda *_: seen.append(torch.backends.cudnn.enabled)
    inputs = torch.randn(5, 2, 64, device=card)
    (ours := module(inputs)[0]).sum().backward()
    assert (seen, torch.backends.cudnn.enabled) == ([uses_cudnn], True)
    assert_same(ours, gru()(inputs)[0], atol=0 if uses_cudnn else 2e-3)  # cuDNN's is in TF32


def test_data_parallel_is_refused_by_name(card, open_store):
    wrapper = nn.DataParallel(mlp(depth=1), [0] if card.type == "cuda" else None)
    swapstore.offload(wrapper, open_store(), card)
    assert_same(wrapper(batch(0).to(card)), mlp(depth=1).to(card)(batch(0).to(card)))
    for replicate in (wrapper.replicate, nn.parallel.replicate):
        with pytest.raises(swapstore.ConfigError, match=r"DataParallel .* CUDA_VISIBLE_DEVICES"):
            replicate(wrapper.module, [0, 0])
