"""Trainers that choose the device themselves, against transformers' own on plain PyTorch."""

import sys

import device_twin
import programs
import pytest
import torch
import transformers
from configs import nvme_config
from oracle import assert_went_to_disk
from standin.commands import SCRIPTS, cpu_offload, result_in, run
from tiers import tier_of
from twins import language_model

pytest.importorskip("accelerate")
pytestmark = [pytest.mark.repeat, pytest.mark.timeout(600)]

SETTINGS = {
    "max_steps": 4,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-5,
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "disable_tqdm": True,
}
DATA = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 46).unfold(0, 12, 1)]


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 1e-2)])
def test_our_trainer(card, tmp_path, bf16, tolerance):
    import swapstore.hf

    def losses(library, **more):
        settings = SETTINGS | more | {"save_strategy": "no", "use_cpu": card.type == "cpu"}
        arguments = library.TrainingArguments(tmp_path / "out", **settings)
        trainer = library.Trainer(language_model(), arguments, train_dataset=DATA)
        trainer.train()
        return trainer, [log["loss"] for log in trainer.state.log_history if "loss" in log]

    config = nvme_config(tmp_path / "swap", swapstore={"host_memory": "1MiB", "interleave": True})
    config = {key: config[key] for key in ("zero_optimization", "swapstore")}
    _, expected = losses(transformers)
    trainer, ours = losses(swapstore.hf, deepspeed=config, bf16=bf16)
    assert ours == pytest.approx(expected, rel=tolerance) and len(ours) == 4
    assert tier_of(trainer.model).device == card and tier_of(trainer.model).uploads.moved_bytes
    assert_went_to_disk(trainer.args.store)


def test_a_script_under_run(card, tmp_path):
    language_model().save_pretrained(tmp_path / "base")
    script = [SCRIPTS / "trainer.py", "--model", tmp_path / "base", "--save_steps", 2]
    script += [word for name, value in SETTINGS.items() for word in (f"--{name}", value)]
    python = [sys.executable, *[device_twin.__file__] * (card.type == "cpu")]
    own = "--output_dir", tmp_path / "ours", "--deepspeed", cpu_offload(tmp_path, 3)
    run(tmp_path, "--interleave", *python, *script, *own, pool="1MiB")
    programs.run(*map(str, (sys.executable, *script, "--output_dir", tmp_path / "plain")))
    ours, plain = result_in(tmp_path / "ours"), result_in(tmp_path / "plain")
    for key in ("losses", "norms", "evaluations"):
        assert ours[key] == pytest.approx(plain[key], rel=1e-4), key
    assert ours["resumed"] == pytest.approx(ours["losses"], rel=1e-5)
    assert ours["written"] and ours["read"] and ours["uploaded"][str(card)]
