"""A small training run with every kind of state that a checkpoint has to keep."""

import random

import numpy as np
import torch
from oracle import assert_same, batch
from torch import nn
from torch.utils._pytree import keystr, tree_flatten_with_path

import swapstore


class Net(nn.Module):
    def __init__(self, depth=12):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(depth))
        self.layers[-1].weight = self.layers[0].weight
        self.norm = nn.BatchNorm1d(128)
        self.turned = nn.Parameter(torch.randn(200, 128).t() / 16)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.frozen = nn.Parameter(torch.randn(128), requires_grad=False)
        self.unused = nn.Parameter(torch.randn(3))
        self.nothing = nn.Parameter(torch.empty(0, 4))

    def forward(self, x):
        for layer in self.layers:
            x = x + nn.functional.dropout(layer(x).tanh(), 0.1, self.training)
        return (self.norm(x) * self.gain + self.frozen) @ self.turned


class Run:
    def __init__(self, store=None, dtype=torch.float32, optimizer=swapstore.AdamW, seed=0, **net):
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        self.model = Net(**net).to(dtype)
        self.dtype = dtype
        if store:
            swapstore.offload(self.model, store)
        parameters = list(self.model.parameters())
        groups = [
            {"params": [p for p in parameters if p.dim() == 2]},
            {"params": [p for p in parameters if p.dim() != 2], "lr": 3e-3},
        ]
        self.optimizer = optimizer(groups, lr=1e-3)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3], 0.5)

    def train(self, steps):
        for _ in range(steps):
            inputs = batch(random.randrange(1000), dtype=self.dtype) * np.random.uniform(1, 2)
            self.optimizer.zero_grad()
            self.model(inputs).float().square().mean().backward()
            self.optimizer.step()
            self.scheduler.step()
        return self

    def save(self, path, **options):
        extra = self.scheduler.state_dict()
        swapstore.save_checkpoint(path, self.model, self.optimizer, extra, **options)
        return self

    def load(self, path):
        self.scheduler.load_state_dict(swapstore.load_checkpoint(path, self.model, self.optimizer))
        return self

    def state(self):
        """Ordinary copies of everything, by name."""
        return flattened([self.model.state_dict(), self.optimizer.state_dict()])


def flattened(tree):
    return {
        keystr(path): value.detach().clone() if isinstance(value, torch.Tensor) else value
        for path, value in tree_flatten_with_path(tree)[0]
    }


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert_same(actual[name], value, name)
        else:
            assert actual[name] == value, name
