"""Scenarios that look at a model several times as they change it, and models to run them on."""

import torch
import transformers
from oracle import loss_of, mlp
from scenarios import both_ways

_DECODER = {
    "vocab_size": 512,
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}


def tokens():
    return torch.arange(3, 19).view(2, 8)


def compare(store, scenario, make=mlp):
    """The scenario returns or yields values, each of which is compared as it was at that time."""
    both_ways(lambda _: store, make, lambda model: list(map(_frozen, scenario(model))))


def _frozen(value):
    if isinstance(value, torch.nn.Module):
        return _frozen(value.state_dict())
    if isinstance(value, dict):
        return _frozen(list(value.items()))
    if isinstance(value, list | tuple):
        return [_frozen(item) for item in value]
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def train(model, optimizer=None, steps=1):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        if hasattr(model, "config"):
            loss = model(input_ids=tokens(), labels=tokens()).loss
        else:
            loss = loss_of(model, step, dtype=next(model.parameters()).dtype)
        loss.backward()
        optimizer.step()
    return loss.detach()


def language_model(name="LlamaForCausalLM", **settings):
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    return cls(cls.config_class(**_DECODER | settings))
