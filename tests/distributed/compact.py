"""Run under torchrun: continues each checkpoint of compact state in one folder, into another."""

import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from compact_runs import RULES, Weights, assert_same_run, decoded, stored, train
from oracle import assert_same, assert_went_to_disk
from runs import assert_same_state
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import fully_shard

import swapstore
from swapstore.distributed import sharding
from swapstore.optim import base

CASES = {"AMSGrad": torch.bfloat16, "momentum": torch.float32}
SHAPES = {"blocks": (701, 256), "odd": (613, 167), "row": (1, 4128), "flat": (4099,), "few": (2, 7)}


def started(rule, store=None, bits=8, seed=0):
    model = Weights(SHAPES, CASES[rule], seed)
    if store:
        swapstore.offload(model, store)
    if dist.is_initialized():
        fully_shard(model)
    if store:
        swapstore.offload(model, store)
    return model, RULES[rule](model.parameters(), lr=1e-3, state_bits=bits)


def save(folder, rule, run):
    swapstore.save_checkpoint(folder / rule, *run)
    values = decoded(*run)
    if not dist.is_initialized() or dist.get_rank() == 0:
        save_file(values, folder / f"{rule}.safetensors")


def loaded(folder, rule, run):
    swapstore.load_checkpoint(folder / rule, *run)
    return run


def assert_loads(folder, rule, store):
    """Exactly, but for what has to be coded anew."""
    expected = load_file(folder / f"{rule}.safetensors")
    assert_same_state(decoded(*loaded(folder, rule, started(rule, store, 32, seed=1))), expected)
    run = loaded(folder, rule, started(rule, store, seed=1))
    for name, value in decoded(*run).items():
        is_recoded = name.startswith(("odd", "flat")) and not dist.is_initialized()
        error = 0.06 if is_recoded and not name.endswith("master") else 0
        assert (value - expected[name]).norm() <= error * expected[name].norm(), name
    return run


def continue_from(source, target, rule, store):
    run, unpaged = assert_loads(source, rule, store), assert_loads(source, rule, None)
    with mock.patch.object(base, "update_now", side_effect=AssertionError("not queued")):
        train(*run, [2, 3])
    assert_same_run(run, train(*unpaged, [2, 3]))
    names = {name for name in stored(*run) if name.endswith("_codes")}
    assert {name.partition(".")[0] for name in names} == {"blocks", "row"}

    save(target, rule, run)
    resumed = loaded(target, rule, train(*started(rule, store, seed=1), [0]))
    by_state_dict = started(rule, store, seed=1)
    for own, other in zip(by_state_dict, run, strict=True):
        own.load_state_dict(other.state_dict())
    train(*run, [4])
    for other in (resumed, by_state_dict):
        assert_same_run(train(*other, [4]), run)


def torch_continues_from(source, store):
    model, _ = started("momentum", store, seed=1)
    run = loaded(source, "momentum", (model, torch.optim.SGD(model.parameters())))
    assert_same_state(decoded(*run), load_file(source / "momentum.safetensors"))
    train(*run, [2])


def an_export_has_the_masters(source, target, store):
    run = loaded(source, "AMSGrad", started("AMSGrad", store, seed=1))
    swapstore.export_weights(target, *run, dtype=torch.float32)
    expected = load_file(source / "AMSGrad.safetensors")
    for name, value in load_file(target / "model.safetensors").items():
        assert_same(value, expected[f"{name}.master"], name)


def state_from_before_sharding_is_rank_0s(store):
    def after(rank):
        model = Weights(SHAPES)
        optimizer = swapstore.SGD(model.parameters(), momentum=0.5, state_bits=8)
        (model(0) * 4**rank).backward()
        optimizer.step()
        return model, optimizer

    expected, (model, optimizer) = decoded(*after(0)), after(dist.get_rank())
    optimizer.zero_grad()
    with sharding.standing_in(model):
        sharding.shard(model, torch.device("cpu"))
        swapstore.offload(model, store)
    sharding.rebind(optimizer)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for name, value in decoded(model, optimizer).items():
        if name.endswith("buffer"):
            assert (2 * value - expected[name]).norm() < 0.06 * expected[name].norm(), name


def main(source, target):
    dist.init_process_group("gloo")
    with swapstore.Store(target / "swap", "384KiB") as store:
        for rule in CASES:
            continue_from(source, target, rule, store)
        assert_went_to_disk(store)
        torch_continues_from(source, store)
        an_export_has_the_masters(source, target / "export", store)
        state_from_before_sharding_is_rank_0s(store)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
