import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from memory import growth_mib
from oracle import assert_same, assert_same_weights, assert_went_to_disk, final_stats, loss_of, mlp
from runs import Run, assert_same_state, flattened
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import swapstore
from swapstore.checkpoint import saving, writer
from swapstore.paging import is_paged

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
RESUME = """
import sys, torch, swapstore
from runs import Run
folder = sys.argv[1]
for dtype in (torch.float32, torch.bfloat16, torch.float16):
    with swapstore.Store(folder + "/swap", "1500KiB") as store:
        run = Run(store, dtype, seed=9).load(f"{folder}/{dtype}").train(3)
        torch.save(run.state(), f"{folder}/{dtype}.pt")
"""


def test_a_new_process_with_another_budget_continues_bit_for_bit(open_store, tmp_path):
    expected = {}
    for dtype in DTYPES:
        expected[dtype] = Run(open_store("512KiB"), dtype).train(5).state()
        store = open_store("512KiB")
        run = Run(store, dtype).train(2).save(tmp_path / str(dtype), compress=dtype.itemsize == 2)
        assert_went_to_disk(store)
        assert_same_state(run.train(3).state(), expected[dtype])  # saving changes nothing
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run([sys.executable, "-c", RESUME, tmp_path], env=environment, check=True)
    for dtype in DTYPES:
        assert_same_state(torch.load(tmp_path / f"{dtype}.pt"), expected[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("paged", [(True, False), (False, True), (False, False)])
def test_paged_and_unpaged_runs_take_over_from_each_other(open_store, path, dtype, paged):
    first, second = (open_store("512KiB") if flag else None for flag in paged)
    expected = Run(first, dtype).train(2).save(path).train(2).state()
    run = Run(second, dtype, seed=1).load(path)
    moments = [state["exp_avg"] for state in run.optimizer.state.values()]
    assert all(is_paged(moment) == paged[1] for moment in moments if moment.dim())
    assert_same_state(run.train(2).state(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("where", ["disk", "ram", "unpaged"])
def test_rolling_a_live_run_back_needs_no_more_room(open_store, path, dtype, where):
    store = open_store("4MiB", None) if where == "ram" else open_store("512KiB")
    run = Run(None if where == "unpaged" else store, dtype).train(2).save(path)
    expected = run.train(2).state()
    before = store.stats().stored_bytes
    run.load(path)
    assert store.stats().stored_bytes <= before
    assert_same_state(run.train(2).state(), expected)


TORCH_OPTIMIZERS = {
    name: getattr(torch.optim, name)
    for name in ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop"]
} | {
    "SGD": functools.partial(torch.optim.SGD, momentum=0.9),
    "RMSprop": functools.partial(torch.optim.RMSprop, momentum=0.5, centered=True),
    "Adam": functools.partial(torch.optim.Adam, amsgrad=True, fused=True),
}


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_any_torch_optimizer(open_store, path, name):
    # In bf16, where torch's own load_state_dict rounds the fp32 scalars that some of these keep.
    def start(store, seed):
        run = Run(store, torch.bfloat16, TORCH_OPTIMIZERS[name], seed, depth=8)
        run.model.nothing.requires_grad_(False)
        return run

    expected = start(None, 0).train(4).state()
    start(open_store("256KiB"), 0).train(2).save(path)
    store = open_store("320KiB")
    assert_same_state(start(store, 1).load(path).train(2).state(), expected)
    assert_went_to_disk(store)


@pytest.mark.parametrize("kind", ["LBFGS", "SGD", "SparseAdam"])
def test_state_in_lists_and_sparse_state(open_store, path, kind):
    def start():
        model = swapstore.offload(nn.Embedding(300, 16, sparse=kind != "LBFGS"), open_store())
        options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2}}.get(kind, {})
        return model, getattr(torch.optim, kind)(model.parameters(), lr=0.1, **options)

    def train(model, optimizer):
        def closure():
            optimizer.zero_grad()
            loss = model(torch.tensor([1, 5, 5, 200])).sin().sum()
            loss.backward()
            return loss

        optimizer.step(closure)
        optimizer.step(closure)
        return model

    saved, resumed = start(), start()
    train(*saved)
    swapstore.save_checkpoint(path, *saved)
    swapstore.load_checkpoint(path, *resumed)
    assert_same_weights(train(*resumed), train(*saved))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_our_adam_and_torchs_read_each_other(open_store, path, dtype):
    for first, second in [
        (swapstore.AdamW, torch.optim.AdamW),
        (torch.optim.AdamW, swapstore.AdamW),
    ]:
        saved = Run(open_store(), dtype, first).train(2).save(path)
        resumed = Run(open_store(), dtype, second, seed=1).load(path)
        moments = [run.optimizer.state[run.model.turned]["exp_avg"] for run in (resumed, saved)]
        assert_same(moments[0].to(dtype), moments[1].to(dtype))
        assert resumed.train(1).optimizer.state[resumed.model.turned]["step"] == 3


def test_state_follows_names_when_the_parameters_come_in_another_order(open_store, path):
    def start(order):
        model = swapstore.offload(mlp(depth=3), open_store())
        return model, swapstore.AdamW(list(model.parameters())[::order])

    def step(model, optimizer):
        optimizer.zero_grad()
        loss_of(model, 0).backward()
        optimizer.step()
        return model

    saved, resumed = start(1), start(-1)
    step(*saved)
    swapstore.save_checkpoint(path, *saved)
    swapstore.load_checkpoint(path, *resumed)
    assert_same_weights(step(*resumed), step(*saved))


def test_wrappers_leave_no_trace_in_the_names(open_store, path):
    def start(wrapped, seed):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), Odd(seed))
        optimizer = swapstore.AdamW(swapstore.offload(model, open_store())[:2].parameters())
        model[:2](torch.ones(4)).sum().backward()
        optimizer.step()
        layers = list(model)

        def state():
            return flattened([[layer.state_dict() for layer in layers], optimizer.state_dict()])

        if wrapped:
            model[1] = checkpoint_wrapper(model[1])
            model[0], model[2] = (torch.compile(model[i], backend="eager") for i in (0, 2))
            model = torch.compile(nn.DataParallel(model), backend="eager")
        return model, optimizer, state

    for wrapped in (True, False):
        saved, resumed = start(wrapped, 1), start(not wrapped, 2)
        swapstore.save_checkpoint(path, *saved[:2])
        swapstore.load_checkpoint(path, *resumed[:2])
        assert_same_state(resumed[2](), saved[2]())


def test_an_edit_right_after_loading_counts_as_it_would_have(open_store, path):
    def go_on(run):
        run.model.turned.data.neg_()  # which keeps its norm
        return run.train(1).state()

    expected = go_on(Run(open_store(), torch.bfloat16).train(1).save(path))
    assert_same_state(go_on(Run(open_store(), torch.bfloat16, seed=1).load(path)), expected)


def test_a_tensor_with_gaps_does_not_undo_the_loading_of_what_lies_in_them(open_store, path):
    def start():
        flat = torch.randn(400_000)
        return nn.ParameterList([nn.Parameter(flat[::16]), nn.Parameter(flat)])

    swapstore.save_checkpoint(path, saved := start())
    store = open_store("128KiB")
    for _ in range(8):
        model = swapstore.offload(start(), store)
        swapstore.load_checkpoint(path, model)
        assert_same_weights(model, saved)


def test_a_parameter_outside_the_model_and_skipped_steps_are_kept(path):
    def start(value):
        model, temperature = nn.Linear(2, 2), nn.Parameter(torch.tensor([value]))
        return model, swapstore.Adam([temperature, *model.parameters()]), temperature

    model, optimizer, _ = start(3.0)
    optimizer.skipped_steps = 4
    swapstore.save_checkpoint(path, model, optimizer)
    model, optimizer, temperature = start(0.0)
    swapstore.load_checkpoint(path, model, optimizer)
    assert (temperature.item(), optimizer.skipped_steps) == (3.0, 4)


def test_gradients_in_the_middle_of_accumulation(open_store, path):
    saved = Run(open_store("512KiB")).train(1)
    swapstore.clip_grad_norm_(saved.model.parameters(), 0.01)
    saving.save(path, saved.model, saved.optimizer, {}, False, with_gradients=True)
    resumed = Run(open_store("512KiB"), seed=1).load(path)
    gradients = [flattened([p.grad for p in run.model.parameters()]) for run in (resumed, saved)]
    assert_same_state(*gradients)
    assert is_paged(resumed.model.turned.grad)


class Odd(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.seed = seed
        flat = torch.randn(60_000)
        self.low, self.high = nn.Parameter(flat[:40_000]), nn.Parameter(flat[20_001::2])
        self.cube = nn.Parameter(torch.randn(7, 50, 301).permute(2, 0, 1))
        self.complex = nn.Parameter(torch.randn(9_001, dtype=torch.complex128).conj())
        self.codes = nn.Parameter(torch.randint(99, (70_001,), dtype=torch.int8), False)
        self.register_buffer("mask", torch.rand(5) > 0.5)
        self.register_buffer("graph", torch.randn(4, 4).relu().to_sparse())
        self.register_buffer("scratch", torch.randn(2), persistent=False)
        self.register_buffer("__metadata__", torch.randn(2))
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))

    def get_extra_state(self):
        return {"seed": self.seed}

    def set_extra_state(self, state):
        self.seed = state["seed"]


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("budget", [None, "128KiB", "16MiB"])
def test_unusual_tensors_and_extra_state(open_store, path, budget, compress):
    def start(seed):
        return swapstore.offload(Odd(seed), open_store(budget)) if budget else Odd(seed)

    swapstore.save_checkpoint(path, start(1), compress=compress)
    model = start(2)
    with torch.inference_mode():
        assert swapstore.load_checkpoint(path, model) is None
    assert_same_state(flattened(model.state_dict()), flattened(Odd(1).state_dict()))


def test_a_model_whose_state_dict_is_computed(path):
    class Doubling(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.register_state_dict_post_hook(lambda _, s, *r: s.update(bias=s["bias"] * 2))
            self.register_load_state_dict_pre_hook(lambda _, s, *r: s.update(bias=s["bias"] / 2))

    saved, model = Doubling(), Doubling()
    swapstore.save_checkpoint(path, saved)
    swapstore.load_checkpoint(path, model)
    assert_same(model.bias, saved.bias)


def test_tied_weights_are_stored_once_and_open_with_plain_safetensors(open_store, path):
    run = Run(open_store("512KiB")).train(1).save(path)
    plain = Run(seed=1).model
    weights = safetensors.torch.load_file(path / "model.safetensors")
    assert plain.load_state_dict(weights, strict=False).missing_keys == ["layers.11.weight"]
    assert_same_weights(run.model, plain)
    moments = safetensors.torch.load_file(path / "optimizer.safetensors")
    assert_same(run.optimizer.state[run.model.turned]["exp_avg"], moments["turned.exp_avg"])

    plain.layers[-1].weight = nn.Parameter(torch.zeros(128, 128))
    swapstore.load_checkpoint(path, plain)
    assert_same_weights(run.model, plain)


def test_a_graph_made_before_loading_is_refused_as_torch_would(open_store, path):
    model = swapstore.offload(mlp(depth=2), open_store())
    swapstore.save_checkpoint(path, model)
    loss = loss_of(model, 0)
    swapstore.load_checkpoint(path, model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_compression_makes_training_state_smaller(path):
    Run().train(3).save(path, compress=True)
    files = json.loads((path / "manifest.json").read_text())["files"]
    for name in ("model.safetensors.zplanes", "optimizer.safetensors.zplanes"):
        assert (path / name).stat().st_size < 0.9 * files[name]["size"]


def test_a_checkpoint_of_version_1_still_resumes():
    folder = Path(__file__).parent / "version1"
    for name in ("plain", "compressed"):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).bfloat16()
        model[2].weight = model[0].weight
        optimizer = swapstore.AdamW(model.parameters())
        extra = swapstore.load_checkpoint(folder / name, model, optimizer)
        expected = safetensors.torch.load_file(folder / "expected.safetensors")
        state = flattened([model.state_dict(), optimizer.state_dict()["state"], torch.rand(3)])
        assert_same_state({k: v for k, v in state.items() if torch.is_tensor(v)}, expected)
        assert optimizer.param_groups[0]["betas"] == (0.8, 0.9)
        assert extra == {"step": 2, "best": float("inf"), 7: (b"\0", None)}


def test_saving_and_loading_stream(tmp_path):
    setup = """
        store = swapstore.Store(folder + "/swap", "32MiB")
        with swapstore.building(store):
            model = nn.Sequential(*(nn.Linear(1024, n) for n in [1024] * 16 + [12288]))
        optimizer = swapstore.AdamW(model.parameters())
        model(torch.ones(1024)).sum().backward()
        optimizer.step()
        swapstore.save_checkpoint, store.flush()
    """
    measured = """
        for compress in (False, True):
            swapstore.save_checkpoint(folder + "/saved", model, optimizer, compress=compress)
            swapstore.load_checkpoint(folder + "/saved", model, swapstore.AdamW(model.parameters()))
    """
    assert growth_mib(tmp_path, setup, measured) < 96  # of 336 MiB of state


def test_saving_reads_nothing_but_what_it_saves(open_store, path, monkeypatch):
    """Its order is not the loop's, so the loop's forecast must not follow it."""
    monkeypatch.setattr(writer, "CHUNK_BYTES", 4 << 20)  # small ones would each round up to pages
    store = open_store("4MiB")
    model = swapstore.offload(mlp(256, depth=48), store)
    optimizer = swapstore.AdamW(model.parameters())
    for _ in range(3):
        model(torch.ones(256)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    store.flush()
    before = final_stats(store)
    swapstore.save_checkpoint(path, model, optimizer)
    after = final_stats(store)
    assert 0.5 < (after.read_bytes - before.read_bytes) / before.stored_bytes <= 1
