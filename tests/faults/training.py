"""A small training job in several recipes, paged or not, and what it must compute."""

import functools

import torch
from oracle import assert_same, loss_of
from torch import nn

import swapstore

STEPS = 3
# Dtype, optimizer, micro-batches per step.
RECIPES = {
    "fp32": (torch.float32, functools.partial(swapstore.AdamW, max_grad_norm=0.1), 1),
    "bf16": (torch.bfloat16, functools.partial(swapstore.AdamW, max_grad_norm=0.1), 1),
    "accumulating": (torch.float32, swapstore.AdamW, 2),
    "torch": (torch.float32, torch.optim.AdamW, 1),
}


def build():
    """1.1 MiB in fp32: tensors of one request and of many, and small ones that share slabs."""
    torch.manual_seed(0)
    layers = []
    for hidden in (128, 320, 40, 200, 128, 320):
        layers += [nn.Linear(128, hidden), nn.Tanh(), nn.Linear(hidden, 128), nn.LayerNorm(128)]
    return nn.Sequential(*layers)


class Job:
    def __init__(self, store=None, recipe="fp32"):
        self.recipe = recipe
        self.dtype, make_optimizer, self.micro_batches = RECIPES[recipe]
        self.model = build().to(self.dtype)
        self.optimizer = make_optimizer(self.model.parameters(), lr=1e-2)
        self.steps = 0
        self.losses = {}
        if store is not None:
            self.offload(store)

    def offload(self, store):
        swapstore.offload(self.model, store)

    def backward(self):
        """Starts from no gradients, so it can be called again after an error."""
        self.optimizer.zero_grad()
        for part in range(self.micro_batches):
            loss = loss_of(self.model, 10 * self.steps + part, dtype=self.dtype)
            self.losses[self.steps, part] = loss.item()
            loss.backward()

    def step(self):
        self.optimizer.step()
        self.steps += 1

    def train(self, until=STEPS):
        while self.steps < until:
            self.backward()
            self.step()
        return self

    def tensors(self):
        """The weights and the optimizer's state, by name."""
        found = {}
        for name, parameter in self.model.named_parameters():
            found[name] = parameter
            if self.steps:
                state = self.optimizer.state[parameter]
                found |= {f"{key} of {name}": value for key, value in state.items()}
        return found

    def check_losses(self):
        expected = unpaged(self.recipe, self.steps + 1).losses
        assert self.losses == {key: expected[key] for key in self.losses}

    def check(self):
        """Every loss so far and the whole state are the unpaged job's, bit for bit."""
        self.check_losses()
        ours, theirs = self.tensors(), unpaged(self.recipe, self.steps).tensors()
        assert ours.keys() == theirs.keys()
        for name, tensor in ours.items():
            if not torch.equal(copy := tensor.detach().clone(), theirs[name]):
                assert_same(copy, theirs[name], name)


@functools.cache
def unpaged(recipe, steps):
    return Job(None, recipe).train(steps)
