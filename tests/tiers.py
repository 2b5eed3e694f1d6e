"""Helpers for the tests of the device tier."""

import pytest
import torch
from oracle import loss_of

twin_only = pytest.mark.not_on("cuda", reason="it steers the twin")
labelled = pytest.mark.not_on("twin", reason="the twin's tensors are labelled cpu")


def tier_of(model):
    return next(model.parameters())._storage.tier


def train(model, optimizer, steps=3, accumulate=1):
    dtype = next(model.parameters()).dtype
    for step in range(steps):
        optimizer.zero_grad()
        for part in range(accumulate):
            loss_of(model, 10 * step + part, dtype=dtype).backward()
        optimizer.step()
    return model


def sgd(model, **options):
    return train(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), **options)
