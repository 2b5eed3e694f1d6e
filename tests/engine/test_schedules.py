"""Learning rates and loss scales, against values recorded from DeepSpeed."""

import json
from pathlib import Path

import pytest
import torch

import swapstore
from swapstore.engine.startup import scheduler_from
from swapstore.training.scaling import LossScaler

RECORDED = json.loads(Path(__file__).with_name("deepspeed_values.json").read_text())


def start(kind, params):
    groups = [{"params": [torch.zeros(1)]}, {"params": [torch.zeros(1)], "lr": 0.02}]
    optimizer = torch.optim.Adam(groups, lr=0.01)
    config = swapstore.load_config({"scheduler": {"type": kind, "params": params}})
    return scheduler_from(config, optimizer)


@pytest.mark.parametrize("case", RECORDED["schedules"], ids=lambda case: case["type"])
def test_a_schedule_has_deepspeeds_values_across_a_resume(case):
    scheduler, values = start(case["type"], case["params"]), []
    for step in range(14):
        if step == 6:
            state, scheduler = scheduler.state_dict(), start(case["type"], case["params"])
            scheduler.load_state_dict(state)
        first, second = scheduler.optimizer.param_groups
        assert scheduler.get_last_lr() == [first["lr"], second["lr"]]
        values += [first["lr"], second["lr"], *second["betas"]]
        scheduler.step()
    assert values == pytest.approx(case["values"], rel=1e-10, abs=1e-15)


def test_auto_without_a_trainer_warms_up_to_the_optimizers_rate_and_stays(caplog):
    names = "warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"
    scheduler = start("WarmupDecayLR", dict.fromkeys(names, "auto"))
    scheduler.step(100_000)
    assert scheduler.get_last_lr() == [0.01, 0.02]
    assert "will not decay" in caplog.text


def test_torchs_schedulers_by_name():
    scheduler = start("steplr", {"step_size": "2", "gamma": 0.5})
    assert (type(scheduler), scheduler.step_size) == (torch.optim.lr_scheduler.StepLR, 2)


@pytest.mark.parametrize("case", RECORDED["loss_scales"])
def test_the_loss_scale_moves_as_deepspeeds(case):
    scaler, scales = LossScaler(swapstore.load_config({"fp16": case["fp16"]}).fp16), []
    for overflowed in case["overflows"]:
        scaler.update(overflowed)
        scales.append(scaler.scale)
    assert scales == case["scales"]


@pytest.mark.parametrize("least", [1, -1000])
def test_endless_overflow_ends_the_run(least):
    config = swapstore.load_config({"fp16": {"enabled": True, "min_loss_scale": least}})
    scaler = LossScaler(config.fp16)
    with pytest.raises(swapstore.SwapError, match="overflow fp16"):
        for _ in range(100):
            scaler.update(True)
