"""What offloading activations adds to a training step, beside the same step with them in RAM."""

import contextlib
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import swapstore

WIDTH, LAYERS, BATCH = 256, 12, (8, 256)

CASES = {  # paged weights, gradient checkpointing, pool
    "ordinary weights": (False, False, "64MiB"),
    "paged weights": (True, False, "32MiB"),
    "checkpoints only": (False, True, "8MiB"),
}


def make_layers():
    torch.manual_seed(0)
    return nn.ModuleList(
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True)
        for _ in range(LAYERS)
    )


def step_seconds(layers, context, checkpointing):
    hidden = torch.randn(*BATCH, WIDTH)
    started = time.perf_counter()
    with context:
        for layer in layers:
            hidden = (
                checkpoint(layer, hidden, use_reentrant=False) if checkpointing else layer(hidden)
            )
        loss = hidden.square().mean()
    loss.backward()
    layers.zero_grad()
    return time.perf_counter() - started


@pytest.mark.parametrize("name", CASES)
def test_step(versus, folder, name):
    paged, checkpointing, pool = CASES[name]
    with swapstore.Store(folder, pool) as store, swapstore.Store(folder, pool) as peer_store:
        layers, peer_layers = make_layers(), make_layers()
        if paged:
            swapstore.offload(layers, store)
            swapstore.offload(peer_layers, peer_store)

        def ours():
            return step_seconds(layers, swapstore.offload_activations(store), checkpointing)

        def peer():
            return step_seconds(peer_layers, contextlib.nullcontext(), checkpointing)

        ours(), peer()  # the first step grows the swap file and the heap
        versus(f"A step with activations offloaded, {name}", "s", ours, "in RAM", peer)
        assert store.stats().read_bytes > 0
