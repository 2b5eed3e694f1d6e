"""Helpers for comparing paged runs with plain PyTorch."""

import torch
from daemons import engine_of
from torch import nn


def assert_went_to_disk(store, at_least=1):
    stats = store.stats()
    assert stats.written_bytes >= at_least, stats
    assert stats.read_bytes >= at_least, stats


def final_stats(store):
    """The counters, once no request is in flight."""
    blocks = engine_of(store)
    with blocks.monitor:
        blocks.demand.advance()
        while blocks.pipeline.running:
            blocks.monitor.wait()
            blocks.demand.advance()
    return store.stats()


def weight_bytes(model):
    return sum(p.nbytes for p in model.parameters())


def assert_same_weights(paged, plain, **tolerance):
    """Bit for bit, unless a tolerance is given."""
    ours, theirs = paged.state_dict(), plain.state_dict()
    assert list(ours) == list(theirs)
    for name in ours:
        assert_same(ours[name], theirs[name], name, **tolerance)


def assert_same_gradients(paged, plain, **tolerance):
    pairs = zip(paged.named_parameters(), plain.parameters(), strict=True)
    for (name, ours), theirs in pairs:
        assert (ours.grad is None) == (theirs.grad is None), name
        if ours.grad is not None:
            assert_same(ours.grad, theirs.grad, f"{name}.grad", **tolerance)


def assert_same(ours, theirs, name="", rtol=0, atol=0):
    torch.testing.assert_close(
        ours.detach().clone(),
        theirs.detach(),
        rtol=rtol,
        atol=atol,
        equal_nan=True,
        msg=lambda message: f"{name}: {message}",
    )


def mlp(width=128, depth=24, seed=0):
    """1.5 MiB of weights by default, which is more than `open_store`'s pool."""
    torch.manual_seed(seed)
    layers = [(nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(*(module for layer in layers for module in layer))


def batch(step, width=128, dtype=torch.float32):
    return drawn((8, width), torch.Generator().manual_seed(step)).to(dtype)


def drawn(shape, generator):
    """The same normal values on any default device."""
    return torch.randn(shape, generator=generator, device="cpu").to(torch.get_default_device())


def loss_of(model, step, width=128, dtype=torch.float32):
    target = batch(step + 1000, width)
    return (model(batch(step, width, dtype)).float() - target).square().mean()
