"""Which optimizer a Trainer gets, and with which settings."""

import logging

import pytest
import torch
import transformers
from engine.test_adopting import like_bitsandbytes
from hf.test_trainer import auto_config, losses_of, model_of, trainer_for
from oracle import assert_same_weights, assert_went_to_disk

import swapstore
from swapstore import hf

BETAS = {"adam_beta1": 0.8, "adam_beta2": 0.95}


def config_with(folder, **keys):
    return auto_config(folder, swapstore={"host_memory": "768KiB"} | keys)


@pytest.mark.parametrize(
    ("name", "cls", "options"),
    [
        ("adamw_bnb_8bit", swapstore.AdamW, {"state_bits": 8, "eps": 1e-6}),
        ("paged_adamw_32bit", swapstore.AdamW, {"state_bits": 32, "eps": 1e-6}),
        ("paged_lion_8bit", swapstore.Lion, {"state_bits": 8}),
    ],
)
def test_bitsandbytes_names_choose_ours(tmp_path, caplog, name, cls, options):
    caplog.set_level(logging.INFO, "swapstore")
    (paged := trainer_for(tmp_path, optim=name, **BETAS)).train()
    plain = trainer_for(tmp_path, library=transformers)
    plain.optimizer_cls_and_kwargs = cls, {"lr": 1e-3, "betas": (0.8, 0.95)} | options
    plain.train()
    assert type(paged.optimizer.optimizer) is cls
    assert paged.optimizer.optimizer.state_bits == options["state_bits"]
    assert losses_of(paged) == pytest.approx(losses_of(plain), rel=1e-4)
    assert (
        paged.optimizer.state_dict()["param_groups"]
        == (plain.optimizer.state_dict()["param_groups"])
    )
    assert f"{name!r} chooses swapstore.{cls.__name__} with state_bits=" in caplog.text
    assert_went_to_disk(paged.store)


def test_a_trainer_without_a_config_leaves_the_names_alone(tmp_path):
    args = hf.TrainingArguments(tmp_path, optim="adamw_8bit", use_cpu=True)
    if not transformers.utils.is_bitsandbytes_available():
        with pytest.raises(ImportError, match="bitsandbytes"):
            hf.Trainer(model_of(), args).create_optimizer()
    else:
        assert "bitsandbytes" in str(type(hf.Trainer(model_of(), args).create_optimizer()))


@pytest.mark.parametrize("source", ["arguments", "config", "subclass"])
def test_the_keys_reach_any_optimizer(tmp_path, source):
    config = config_with(tmp_path, state_bits=16)
    config["optimizer"] = {"type": "Lion"} if source == "config" else None
    trainer = trainer_for(tmp_path, config=config, max_steps=1)
    if source == "subclass":
        optimizer = torch.optim.SGD(trainer.model.parameters(), momentum=0.9)
        trainer.create_optimizer = lambda: setattr(trainer, "optimizer", optimizer)
    trainer.train()
    expected = {"arguments": swapstore.AdamW, "config": swapstore.Lion, "subclass": swapstore.SGD}
    assert type(trainer.optimizer.optimizer) is expected[source]
    moments = [v for state in trainer.optimizer.state.values() for v in state.values() if v.dim()]
    assert {moment.dtype for moment in moments} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("keys", "options", "words"),
    [
        ({"update_in_backward": True}, {}, r"max_grad_norm \(1.0\).*max_grad_norm=0"),
        ({"update_in_backward": True}, {"max_grad_norm": 0, "fp16": True}, "fp16's loss scale"),
        ({"state_bits": 8}, {"optim": "adafactor"}, "Adafactor.*state_bits"),
        ({"state_bits": 8}, {"optim": "paged_adamw_32bit"}, "state_bits.*paged_adamw_32bit"),
        ({}, {"optim": "ademamix_8bit"}, "ademamix_8bit"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, keys, options, words):
    with pytest.raises(swapstore.ConfigError, match=words):
        trainer_for(tmp_path, config=config_with(tmp_path, **keys), **options).train()


def test_an_8_bit_class_of_bitsandbytes_is_refused_by_name(tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.optimizer_cls_and_kwargs = like_bitsandbytes("adamw", 8), {"optim_bits": 8}
    with pytest.raises(swapstore.ConfigError, match="Theirs8 with optim_bits=8"):
        trainer.train()


def test_bitsandbytes_state_resumes_at_32_bits_and_is_refused_at_8(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2}
    (plain := trainer_for(tmp_path, library=transformers, **saving)).train()
    path = tmp_path / "out/checkpoint-2/optimizer.pt"
    saved = torch.load(path)
    for group in saved["param_groups"]:
        del group["amsgrad"], group["decoupled_weight_decay"]
    for state in saved["state"].values():
        moments = {"state1": state.pop("exp_avg"), "state2": state.pop("exp_avg_sq")}
        state.update(step=2, __bnb_optimizer_quant_state__=moments)
    torch.save(saved, path)
    (resumed := trainer_for(tmp_path, optim="paged_adamw_32bit")).train(str(path.parent))
    assert_same_weights(resumed.model, plain.model, rtol=1e-4, atol=1e-5)

    moments["qmap1"] = torch.zeros(256)
    torch.save(saved, path)
    with pytest.raises(swapstore.ConfigError, match="bitsandbytes' 8-bit state"):
        trainer_for(tmp_path, optim="adamw_8bit").train(str(path.parent))
