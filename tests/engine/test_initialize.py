import json

import pytest
import torch
from oracle import assert_same_weights, assert_went_to_disk, loss_of, mlp

import swapstore


def nvme_config(folder, **more):
    offload = {"device": "nvme", "nvme_path": str(folder)}
    return {
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0.1, "eps": 1e-6}},
        "zero_optimization": {"stage": 3, "offload_param": offload, "offload_optimizer": offload},
        "swapstore": {"host_memory": "1MiB"},
        **more,
    }


def test_accumulation_and_clipping_match_plain_pytorch(tmp_path):
    batches = {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 8}
    config = nvme_config(tmp_path / "new" / "folder", gradient_clipping=0.1, **batches)
    model, plain = mlp(), mlp()
    engine, optimizer, loader, scheduler = swapstore.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    assert (engine.module, engine.optimizer, loader, scheduler) == (model, optimizer, None, None)
    reference = torch.optim.AdamW(plain.parameters(), lr=1e-3, weight_decay=0.1, eps=1e-6)
    for step in range(9):
        engine.backward(loss_of(engine, step))
        engine.step()
        (loss_of(plain, step) / 3).backward()
        if step % 3 == 2:
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
            reference.step()
            reference.zero_grad()
    assert engine.global_steps == 3
    assert_same_weights(model, plain, rtol=1e-5, atol=1e-5)
    assert_went_to_disk(engine.store)


def test_the_models_own_store_and_the_clients_optimizer_win(open_store, tmp_path):
    store = open_store()
    model = swapstore.offload(mlp(), store)
    sgd = torch.optim.SGD(model.parameters(), lr=1.0)
    engine, optimizer, _, _ = swapstore.initialize(
        model=model,
        optimizer=sgd,
        lr_scheduler=lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.5),
        config=nvme_config(tmp_path / "unused"),
    )
    engine.backward(loss_of(engine, 0))
    engine.step()
    assert engine.store is store and optimizer is sgd
    assert sgd.param_groups[0]["lr"] == 0.5
    assert not (tmp_path / "unused").exists()


def test_bf16_casts_the_model(tmp_path):
    config = nvme_config(tmp_path, bf16={"enabled": True})
    engine, *_ = swapstore.initialize(model=mlp(), config=config)
    for step in range(2):
        engine.backward(loss_of(engine, step, dtype=torch.bfloat16))
        engine.step()
    assert {p.dtype for p in engine.parameters()} == {torch.bfloat16}
    assert_went_to_disk(engine.store)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_gives_the_same_config_as_a_dictionary(tmp_path, encoding):
    config = nvme_config(tmp_path / "é")
    text = json.dumps(config, indent=1, ensure_ascii=False).replace('nvme"', 'NVMe"')
    text = text[:-2] + ", // a comment\n}"
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert swapstore.load_config(tmp_path / "config.json") == swapstore.load_config(config)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"swapstore": {"host_memory": "8 bananas"}}, "host_memory.*8 bananas"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "offload_param.*nvme_path"),
        ({"zero_optimization": {"stage": 4}}, "zero_optimization.stage"),
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type.*lamb"),
        ({"optimizer": {"type": "Adam", "params": {"lr": -1}}}, "optimizer.params.lr"),
        ({"train_batch_size": 5, "gradient_accumulation_steps": 2}, "train_batch_size"),
        ({"amp": {"enabled": True}}, "amp.enabled"),
        ("missing.json", "missing.json"),
        (3, "dictionary or a path"),
    ],
)
def test_bad_configs_name_the_key(config, words):
    with pytest.raises(swapstore.ConfigError, match=words):
        swapstore.load_config(config)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n"a": 1,\n"b" 2}', "line 3"),
        ('{"a": 1, "a": 2}', "twice"),
        ("", "no settings"),
        ('{"a":' * 40 + "1" + "}" * 40, "32 levels"),
        ("[" * 100_000, "32 levels"),
        (" " * 1_000_001, "limit"),
    ],
    ids=range(6),
)
def test_bad_files_name_the_cause(tmp_path, text, words):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(swapstore.ConfigError, match=words):
        swapstore.load_config(tmp_path / "config.json")


def test_an_unknown_key_gets_a_suggestion(caplog):
    swapstore.load_config({"gradient_cliping": 1.0, "steps_per_print": 5})
    (warning,) = caplog.messages
    assert "'gradient_cliping' (did you mean 'gradient_clipping'?)" in warning
    assert "steps_per_print" not in warning
