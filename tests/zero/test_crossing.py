"""Checkpoints that DeepSpeed wrote load, and training goes on as it did there."""

import json
import os
import shutil
import sys

import pytest
import torch
from distributed import launch
from memory import growth_mib
from oracle import assert_went_to_disk
from standin.commands import run
from swapstore.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from zero import trainer_run
from zero.written import CLIENT_STATE, RUNS, SAVED, Model, config_of, outcome, start, train

import swapstore

# 16-bit gradients differ in their last place with the number of ranks and the CPU's kernels.
TOLERANCE = {"fp32": 2e-6, "bf16": 2e-3, "fp16": 3e-4}


def ours(name, folder, **more):
    config = config_of(name, folder) | {"swapstore": {"host_memory": "64KiB"} | more}
    config["zero_optimization"]["offload_optimizer"] = {"device": "nvme", "nvme_path": str(folder)}
    return config


def resume_and_compare(name, folder):
    expected = torch.load(SAVED / name / "later.pt")
    with start(swapstore, ours(name, folder), seed=1) as engine:
        train(engine, [9])  # so that it has state of its own to lose
        path, client_state = engine.load_checkpoint(SAVED / name)
        assert path.endswith("global_step3") and engine.global_steps == 3
        assert client_state.keys() == CLIENT_STATE.keys()
        assert client_state["args"] == CLIENT_STATE["args"]
        assert client_state["seen"].tolist() == [0, 2, 4]
        torch.testing.assert_close(outcome(swapstore, engine), expected["saved"], rtol=2e-7, atol=0)
        train(engine, range(3, 6))
        atol = TOLERANCE[RUNS[name][2]]
        torch.testing.assert_close(outcome(swapstore, engine), expected["later"], rtol=0, atol=atol)
        if engine.world_size == 1:
            assert_went_to_disk(engine.store)


@pytest.mark.parametrize("name", RUNS)
def test_training_goes_on_as_in_deepspeed(tmp_path, name):
    resume_and_compare(name, tmp_path)


@pytest.mark.repeat
def test_on_another_number_of_ranks(tmp_path):
    assert "resumed all" in launch.run("crossing", tmp_path, ranks=2)


@pytest.mark.parametrize("name", ["stage2", "stage3"])
def test_weights_alone(tmp_path, name):
    masters = torch.load(SAVED / name / "later.pt")["saved"]["masters"]
    state = get_fp32_state_dict_from_zero_checkpoint(SAVED / name)
    torch.testing.assert_close({key: state[key] for key in masters}, masters, rtol=0, atol=0)
    assert state["head.weight"] is state["embedding.weight"]
    assert torch.equal(state["order"], Model(0).order)
    with swapstore.initialize(model=Model(1), config={})[0] as engine:
        engine.load_checkpoint(SAVED / name, load_module_only=True)
        torch.testing.assert_close(dict(engine.module.state_dict()), state, rtol=0, atol=0)


def test_into_compact_state(tmp_path):
    expected = torch.load(SAVED / "stage2/later.pt")["later"]
    with start(swapstore, ours("stage2", tmp_path, state_bits=16), seed=1) as engine:
        engine.load_checkpoint(SAVED / "stage2")
        train(engine, range(3, 6))
        assert engine.optimizer.state[engine.module.hidden.weight]["exp_avg"].itemsize == 2
        torch.testing.assert_close(outcome(swapstore, engine), expected, rtol=0, atol=2e-3)


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def flip_a_byte(folder):
    path = max(folder.glob("*optim_states.pt"))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut_short(folder):
    os.truncate(min(folder.glob("*optim_states.pt")), 5000)


def lose_a_rank(folder):
    max(folder.glob("*optim_states.pt")).unlink()


def plant_code(folder):
    torch.save({"module": Planted(folder / "ran")}, min(folder.glob("*model_states.pt")))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (flip_a_byte, "is damaged"),
        (cut_short, "is damaged"),
        (lose_a_rank, "from 3 ranks, and lacks"),
        (plant_code, "could run code"),
    ],
)
def test_a_bad_one_changes_nothing(tmp_path, harm, message):
    harm(shutil.copytree(SAVED / "stage3", tmp_path / "run") / "global_step3")
    with start(swapstore, ours("stage3", tmp_path), seed=1) as engine:
        with pytest.raises(swapstore.SwapError, match=message):
            engine.load_checkpoint(tmp_path / "run")
        assert torch.equal(engine.module.hidden.weight, Model(1).hidden.weight)
    assert not (tmp_path / "run/global_step3/ran").exists()


def test_another_model_or_optimizer_is_refused(tmp_path):
    config = ours("stage1", tmp_path)
    sgd = config | {"optimizer": {"type": "SGD", "params": {"momentum": 0.9}}}
    cases = {
        "only the model has weight": swapstore.initialize(
            model=torch.nn.Linear(2, 2), config=config
        ),
        "other parameter groups": swapstore.initialize(model=Model(1), config=config),
        "keeps exp_avg, exp_avg_sq, unlike SGD": [start(swapstore, sgd, 1)],
    }
    for message, (engine, *_) in cases.items():
        with engine, pytest.raises(swapstore.ConfigError, match=message):
            engine.load_checkpoint(SAVED / "stage1")


def test_loading_stays_within_the_budget(tmp_path):
    """A checkpoint of DeepSpeed's with one flat partition of 192 MiB, made from a small one."""
    folder = shutil.copytree(SAVED / "stage2-fp16", tmp_path / "run") / "global_step3"
    model, optimizer = (next(folder.glob(f"*{kind}_states.pt")) for kind in ("model", "optim"))
    state, flat = torch.load(model, weights_only=False), torch.ones(1 << 24)
    shapes = {"weight": torch.Size([4096, 4096])}
    torch.save(state | {"module": {}, "param_shapes": [shapes], "shared_params": {}}, model)
    base = {"state": {0: {"step": 3, "exp_avg": flat * 2, "exp_avg_sq": flat * 3}}}
    base["param_groups"] = [{"params": [0]}]
    inner = {"base_optimizer_state": base, "single_partition_of_fp32_groups": [flat]}
    torch.save({"optimizer_state_dict": inner}, optimizer)
    setup = """
        offload = {"offload_param": {"device": "nvme", "nvme_path": folder}}
        config = {"zero_optimization": offload, "swapstore": {"host_memory": "8MiB"}}
        config["optimizer"] = {"type": "AdamW"}
        engine = swapstore.initialize(model=nn.Linear(4096, 4096, bias=False), config=config)[0]
    """
    measured = """
        engine.load_checkpoint(folder + "/run")
        assert engine.optimizer.state[engine.weight]["exp_avg_sq"][-1, -1] == 3
        assert engine.weight[7, 7] == 1
    """
    assert growth_mib(tmp_path, setup, measured) < 48


def test_our_trainer_resumes_a_run_of_deepspeeds(tmp_path):
    expected = json.loads((SAVED / "trainer/losses.json").read_text())
    offload = {"offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path)}}
    config = trainer_run.CONFIG | {"zero_optimization": offload}
    losses = trainer_run.train(swapstore.hf, tmp_path, str(SAVED / "trainer/checkpoint-2"), config)
    assert losses == pytest.approx(expected, rel=1e-5)


@pytest.mark.repeat
def test_transformers_own_resumes_it_under_run(tmp_path):
    run(tmp_path, sys.executable, trainer_run.__file__, tmp_path, SAVED / "trainer/checkpoint-2")
    ours, theirs = (
        json.loads((f / "losses.json").read_text()) for f in (tmp_path, SAVED / "trainer")
    )
    assert ours == pytest.approx(theirs, rel=1e-5)
