"""Saved activations on their way through the device tier."""

import pytest
import torch
from oracle import assert_same_gradients, assert_went_to_disk, mlp
from torch.utils.checkpoint import checkpoint_sequential

import swapstore
from swapstore.paging.device import tier_for


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("paged", [False, True])
def test_gradients_are_identical(open_store, accelerator, paged, checkpointing):
    store, model, plain = open_store(), mlp(depth=16), mlp(depth=16)
    if paged:
        swapstore.offload(model, store)
    tier = tier_for(store, accelerator, "512KiB")

    def loss_of(network, inputs):
        if checkpointing:
            return checkpoint_sequential(network, 16, inputs, use_reentrant=False).sum()
        return network(inputs).sum()

    for _ in range(2):
        inputs = torch.randn(256, 128)
        with swapstore.offload_activations(store):
            loss = loss_of(model, inputs)
        loss.backward()
        loss_of(plain, inputs).backward()
        assert_same_gradients(model, plain)
    assert tier.downloads.moved_bytes >= 2 * 12 * inputs.nbytes
    assert tier.uploads.moved_bytes >= 2 * 8 * inputs.nbytes
    assert_went_to_disk(store, 4 * inputs.nbytes)
