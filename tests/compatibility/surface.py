"""Describes what programs can rely on, as a list of facts for each public name.

`released/surface.json` is what this prints with the release first on PYTHONPATH.
"""

import dataclasses
import inspect
import json

import pydantic
import torch
import typer

import swapstore
from swapstore.cli import app
from swapstore.engine.config import keys
from swapstore.metrics.collector import StoreCollector

CONFIG = {"train_batch_size": 1, "optimizer": {"type": "AdamW"}, "scheduler": {"type": "WarmupLR"}}
PROTOCOLS = ("__call__", "__enter__", "__exit__")


def is_ours(value):
    return getattr(value, "__module__", "").startswith("swapstore")


def signature_facts(function):
    """A new optional argument after the others changes none of them."""
    facts, required = [], []
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        bare = argument.replace(annotation=argument.empty)
        has_place = argument.kind <= argument.POSITIONAL_OR_KEYWORD
        facts.append(f"{place}: {bare}" if has_place else str(bare))
        if argument.default is argument.empty and "*" not in str(bare):
            required.append(argument.name)
    return [*facts, f"needs ({', '.join(required)})"]


def of_object(name, value):
    if inspect.ismodule(value):
        for member in dir(value):
            if not member.startswith("_") and is_ours(inner := getattr(value, member)):
                yield from of_object(f"{name}.{member}", inner)
    elif inspect.isclass(value):
        yield from of_class(name, value)
    else:
        yield name, signature_facts(value) if callable(value) else []


def of_class(name, cls):
    """Without what it inherits from other libraries, which changes with their versions."""
    if issubclass(cls, Exception):
        yield name, [f"is a {base.__name__}" for base in cls.__mro__[1:-3]]
        return
    members = {member for base in filter(is_ours, cls.__mro__) for member in vars(base)}
    is_built_by_us = "__init__" in members and not dataclasses.is_dataclass(cls)
    yield name, signature_facts(cls.__init__) if is_built_by_us else []
    for member in members:
        if not member.startswith("_") or member in PROTOCOLS:
            yield from of_object(f"{name}.{member}", getattr(cls, member))


def of_names():
    for module in (swapstore, swapstore.hf):
        for name in module.__all__:
            yield from of_object(f"{module.__name__}.{name}", getattr(module, name))


def of_instances(store):
    engine, optimizer, _, scheduler = swapstore.initialize(
        model=torch.nn.Linear(1, 1), config=CONFIG
    )
    for name, value in {"engine": engine, "optimizer": optimizer}.items():
        members = {
            *vars(value),
            *(m for base in filter(is_ours, type(value).__mro__) for m in vars(base)),
        }
        yield name, sorted(member for member in members if not member.startswith("_"))
    _, *methods = of_class("scheduler", type(scheduler))  # users do not construct one
    yield from methods
    engine.destroy()
    stats = store.stats()
    for value in (stats, stats.drives[0], stats.read_latencies):
        yield type(value).__name__, [field.name for field in dataclasses.fields(value)]


def of_commands():
    for name, command in typer.main.get_command(app).commands.items():
        facts = [
            f"needs ({', '.join(option.name for option in command.params if option.required)})"
        ]
        for option in command.params:
            facts += [f"{flag}={option.default}" for flag in option.opts]
        yield f"swapstore {name}", facts


def of_config(section, prefix=""):
    """The keys that are accepted, and the defaults of those that are honoured."""
    facts = [*section.model_fields, *keys.NOT_NEEDED.get(prefix, "").split()]
    for key, field in section.model_fields.items():
        kinds = (field.annotation, *getattr(field.annotation, "__args__", ()))
        if inner := [k for k in kinds if inspect.isclass(k) and issubclass(k, pydantic.BaseModel)]:
            yield from of_config(inner[0], f"{prefix}{key}.")
        elif not field.is_required():
            facts.append(f"{key}={field.get_default(call_default_factory=True)}")
    yield f"config.{prefix}", facts if prefix else [*facts, *keys.IGNORED]


def of_metrics():
    for family in StoreCollector().collect():
        labels = sorted({label for sample in family.samples for label in sample.labels})
        yield family.name, [family.type, *labels]


def describe(folder):
    with swapstore.Store(folder, "4MiB") as store:
        config = of_config(type(swapstore.load_config(CONFIG)))
        parts = of_names(), of_instances(store), of_commands(), config, of_metrics()
        return {name: facts for part in parts for name, facts in part}


if __name__ == "__main__":
    entries = sorted(describe(".").items())
    print("{\n" + ",\n".join(json.dumps(dict([entry]))[1:-1] for entry in entries) + "\n}")
