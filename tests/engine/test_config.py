import json
import logging
import re
from pathlib import Path

import pytest
from configs import REAL, nvme_config

import swapstore
from swapstore.engine.config import keys

CLEAN = {
    "train_batch_size": 8,
    "steps_per_print": 100000,
    "gradient_clipping": 0.5,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.0001, "betas": [0.9, 0.95]}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 100, "warmup_max_lr": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu"},
        "offload_param": {"device": "nvme", "nvme_path": "~/swap"},
    },
    "aio": {"block_size": 1048576},
}
UNTIDY = """
# One kind of comment
{
  "train_batch_size": "8.0", // another
  /* and a third */ "steps_per_print": 1e5,
  "gradient_clipping": "0.5",
  "gradient_accumulation_steps": null,
  "bfloat16": {"enabled": "True"},
  "optimizer": {"type": "adamw", "params": {"lr": "1e-4", "betas": ["0.9", 0.95,], "eps": null}},
  "scheduler": {"type": "WARMUPLR", "params": {"warmup_num_steps": 1e2, "warmup_max_lr": "AUTO"}},
  "zero_optimization": {
    "stage": "3",
    "cpu_offload": true,
    "reduce_bucket_size": 15099494.4,
    "offload_param": {"device": "NVMe", "nvme_path": "./elsewhere/../swap",},
  },
  "aio": {"block_size": "1048576.0"},
}
"""


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_an_untidy_file_gives_the_same_config(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    Path("é.json").write_text(UNTIDY, encoding, newline="\r\n")
    config = swapstore.load_config("~/é.json")
    assert config == swapstore.load_config(CLEAN) == swapstore.load_config(json.dumps(CLEAN))
    assert config.nvme_paths == [str(tmp_path / "swap")]
    assert config.optimizer.params == {"lr": 1e-4, "betas": [0.9, 0.95]}


def test_the_callers_dictionary_is_left_alone():
    config = {"bfloat16": {"enabled": "true"}, "zero_optimization": {"cpu_offload": True}}
    before = json.dumps(config)
    swapstore.load_config(config)
    assert json.dumps(config) == before


def test_auto_anywhere_means_the_default():
    def everywhere(value):
        return {k: everywhere(v) for k, v in value.items()} if isinstance(value, dict) else "auto"

    config = swapstore.load_config(everywhere(CLEAN | {"fp16": "auto"}) | {"aio": "auto"})
    assert config.batches(1) == (1, 1, 1)
    assert (config.optimizer.type, config.optimizer.params, config.scheduler) == ("AdamW", {}, None)
    assert (config.precision, config.gradient_clipping, config.nvme_paths) == ("fp32", 1, [])


@pytest.mark.parametrize(
    ("total", "micro", "steps", "ranks", "expected"),
    [
        (24, None, None, 2, (24, 12, 1)),
        (24, 4, None, 2, (24, 4, 3)),
        (24, None, 3, 1, (24, 8, 3)),
        (None, 4, 3, 2, (24, 4, 3)),
        (None, None, 3, 1, (3, 1, 3)),
    ],
)
def test_batch_sizes_that_are_left_out(monkeypatch, total, micro, steps, ranks, expected):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    names = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    config = swapstore.load_config(dict(zip(names, (total, micro, steps), strict=True)))
    assert config.batches(ranks) == expected


def with_params(section, kind, **params):
    return {section: {"type": kind, "params": params}}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"swapstore": {"host_memory": "8 bananas"}}, "host_memory.*8 bananas"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "offload_param.*nvme_path"),
        (
            {"zero_optimization": {"offload_param": {"device": "nvme", "nvme_pth": "a"}}},
            "did you mean 'zero_optimization.offload_param.nvme_path'",
        ),
        ({"zero_optimization": {"stage": 4}}, "zero_optimization.stage"),
        ({"zero_optimization": {"offload_param": "nvme"}}, "offload_param: expected a section"),
        ({"train_batch_size": 5, "gradient_accumulation_steps": 2}, "train_batch_size.*steps"),
        ({"train_batch_size": 2, "train_micro_batch_size_per_gpu": 4}, "train_batch_size.*per_gpu"),
        ({"train_batch_size": 2.5}, "train_batch_size.*2.5"),
        ({"gradient_clipping": "nan"}, "gradient_clipping"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "fp16.enabled and bf16.enabled"),
        ({"bfloat16": {"enabled": False}, "bf16": {"enabled": True}}, "bf16.*bfloat16"),
        ({"data_types": {"param_dtype": "bf16"}}, "data_types.param_dtype"),
        (with_params("optimizer", "Lamb"), "optimizer.type.*Lamb.*not supported"),
        (with_params("optimizer", "OneBitAdam"), "OneBitAdam"),
        (with_params("optimizer", "Adam", lr=-1), "optimizer.params.lr"),
        (with_params("optimizer", "Adam", bias_correction=False), "bias_correction"),
        (with_params("optimizer", "Adam", max_grad_norm=1), "gradient_clipping"),
        (with_params("optimizer", "SGD", momentun=0.9), "momentun.*did you mean 'momentum'"),
        (with_params("optimizer", "lion", eps=1e-8), "Lion takes no optimizer.params.eps"),
        (with_params("optimizer", "Lion", betas=[0.9, 1]), "optimizer.params.betas"),
        ({"swapstore": {"state_bits": 4}}, "swapstore.state_bits.*32, 16 or 8"),
        ({"swapstore": {"update_in_backward": "soon"}}, "swapstore.update_in_backward"),
        (
            {"bf16": {"bf16_optimizer_states": True}, "swapstore": {"state_bits": 8}},
            "bf16_optimizer_states.*state_bits is 8",
        ),
        (
            with_params("optimizer", "Adam", fp32_optimizer_states=False)
            | {"swapstore": {"state_bits": 32}},
            "fp32_optimizer_states.*state_bits is 32",
        ),
        (with_params("scheduler", "Cosine"), "scheduler.type.*Cosine"),
        (with_params("scheduler", "WarmupDecayLR"), "needs scheduler.params.total_num_steps"),
        (with_params("scheduler", "WarmupLR", warmup_type="cubic"), "warmup_type.*cubic"),
        ({"amp": {"enabled": True}}, "amp.enabled"),
        ({"torch_autocast": {"enabled": "TRUE"}}, "torch_autocast.enabled"),
        ({"compression_training": {"a": {"b": {"enabled": True}}}}, "compression_training"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights"),
        ('{"zero_optimization": {\n"zero_quantized_weights": True,\n}}', "zero_quantized_weights"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel"),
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
        ('{\n"a": 1 /* open', "line 2"),
        ("", "no settings"),
        ('```json\n{"a": 1}\n```', "outside the outer braces"),
        ('{"a":' * 40 + "1" + "}" * 40, "32 levels"),
        ("[" * 100_000, "32 levels"),
        (" " * 1_000_001, "limit"),
    ],
    ids=range(8),
)
def test_bad_files_name_the_cause(tmp_path, text, words):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(swapstore.ConfigError, match=words):
        swapstore.load_config(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("config", "right"),
    [
        ({"gradient_cliping": 1}, "gradient_clipping"),
        ({"offload_param": {"device": "cpu"}}, "zero_optimization.offload_param"),
        ({"zero_optimization": {"gradient_clipping": 1}}, "gradient_clipping"),
        ({"zero_optimization": {"sub_grup_size": 1}}, "zero_optimization.sub_group_size"),
        ({"host_memory": "1GiB"}, "swapstore.host_memory"),
        ({"optimizer": {"type": "Adam", "lr": 1}}, "optimizer.params.lr"),
    ],
)
def test_an_unknown_or_misplaced_key_gets_the_nearest_right_one(caplog, config, right):
    swapstore.load_config(config | {"amp": {"enabled": False}})
    (warning,) = caplog.messages
    assert warning.endswith(f"(did you mean {right!r}?)")


def test_keys_without_effect_are_listed_once(caplog, tmp_path):
    caplog.set_level(logging.INFO)
    config = nvme_config(tmp_path, tensorboard={"enabled": True}, aio={"thread_count": 2})
    config["zero_optimization"] |= {
        "sub_group_size": 0,
        "offload_param": {"device": "cpu", "nvme_path": "/unused", "buffer_count": 5},
    }
    held = [swapstore.load_config(config) for _ in range(2)]
    ignored, unused, not_needed = caplog.messages
    assert "tensorboard" in ignored
    assert re.search("offload_param.nvme_path.*/unused.*not used", unused)
    assert re.search("not needed: .*buffer_count, .*sub_group_size, aio.thread_count$", not_needed)
    assert held[0].nvme_paths == [str(tmp_path)]


@pytest.mark.parametrize("path", REAL)
def test_real_configs_have_no_unknown_keys_but_misspelt_ones(caplog, path):
    swapstore.load_config(path)
    for message in caplog.messages:
        assert re.fullmatch(r"[^,]*persit.nce[^,]*mean .*persistence_threshold'\?\)", message)


def test_the_docs_name_every_key():
    page = (Path(__file__).parents[2] / "docs/deepspeed.md").read_text()
    known = [*keys._honoured(keys.Config, ""), *keys.REFUSED, *keys.IGNORED]
    known += [key for section in keys.NOT_NEEDED.values() for key in section.split()]
    names = {key.rpartition(".")[2].removeprefix("stage3_") for key in known}
    assert [name for name in sorted(names) if not re.search(rf"[`._]{name}[`.]", page)] == []
