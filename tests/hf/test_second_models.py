"""Reference and teacher models beside the trained one, and a config from `accelerate launch`."""

import math

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from configs import nvme_config
from twins import language_model, tokens

import swapstore
from swapstore import hf
from swapstore.paging import is_paged, store_of

trl, datasets = map(pytest.importorskip, ("trl", "datasets"))  # not in `make test-lowest`

PAIRS = [{"prompt": "2+2?", "chosen": " Four, of course.", "rejected": " No idea."}] * 2
OPTIONS = {"max_steps": 2, "logging_steps": 1, "use_cpu": True, "save_strategy": "no"}


class Trainer(hf.TrainerMixin, trl.DPOTrainer):
    def _move_model_to_device(self, model, device):
        self.was_streamed = all(map(is_paged, model.parameters()))
        super()._move_model_to_device(model, device)


class Config(hf.ArgumentsMixin, trl.DPOConfig):
    pass


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    AcceleratorState._reset_state(True)


def config_for(folder):
    own = {"swapstore": {"host_memory": "256KiB"}, "bf16": {"enabled": "auto"}}
    return nvme_config(folder, optimizer=None, gradient_clipping="auto", **own)


def dpo(trainer, args, model, reference=None):
    data, tokenizer = datasets.Dataset.from_list(PAIRS), transformers.ByT5Tokenizer()
    trainer = trainer(model, reference, args, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    return trainer, [log["loss"] for log in trainer.state.log_history if "loss" in log]


def test_models_given_by_name_stream_into_one_store(tmp_path):
    language_model(vocab_size=384).save_pretrained(name := str(tmp_path / "base"))
    options = OPTIONS | {"bf16": False, "learning_rate": 1e-3}
    _, expected = dpo(trl.DPOTrainer, trl.DPOConfig(tmp_path, **options), name)
    paged, losses = dpo(Trainer, Config(tmp_path, deepspeed=config_for(tmp_path), **options), name)
    assert losses == pytest.approx(expected, rel=1e-4)
    assert paged.was_streamed and paged.store.stats().read_bytes
    assert store_of(paged.ref_model.parameters()) is paged.store
    later = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert not any(map(is_paged, later.parameters()))


def test_a_given_reference_is_cast_like_the_policy(tmp_path, open_store):
    policy, reference = language_model(vocab_size=384), language_model(vocab_size=384)
    swapstore.offload(policy, store := open_store())
    args = Config(tmp_path, deepspeed=config_for(tmp_path), bf16=True, **OPTIONS)
    _, losses = dpo(Trainer, args, policy, reference)
    assert losses[0] == pytest.approx(math.log(2), abs=1e-6)
    assert (reference.dtype, store_of(reference.parameters())) == (torch.bfloat16, store)


def test_the_config_of_accelerate_launch_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    data = [{"input_ids": ids, "labels": ids} for ids in tokens()]
    args = hf.TrainingArguments(tmp_path, **OPTIONS)
    trainer = hf.Trainer(model := language_model(), args, train_dataset=data)
    assert trainer.train().global_step == 2
    assert not trainer.is_deepspeed_enabled
    assert (model.dtype, store_of(model.parameters())) == (torch.bfloat16, trainer.store)
