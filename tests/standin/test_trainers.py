"""Other people's trainers under `swapstore run`, against the same scripts on plain PyTorch."""

import importlib
import json
import shlex
import sys

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from standin.commands import SCRIPTS, accelerate, cpu_offload, deepspeed, result_in, run
from twins import language_model

pytestmark = pytest.mark.timeout(600)
TRAINING = shlex.split(
    "--max_steps 4 --learning_rate 1e-2 --adam_epsilon 1e-5 --weight_decay 0.1 --logging_steps 1 "
    "--gradient_accumulation_steps 2 --eval_strategy steps --eval_steps 2 --save_steps 2 "
    "--load_best_model_at_end --greater_is_better true --disable_tqdm true"
)
CLOSE = {"rel": 1e-4, "abs": 1e-6}


def later(*values):
    return pytest.param(*values, marks=pytest.mark.repeat)


@pytest.fixture
def plain(monkeypatch):
    """A script's `main`, in this process."""
    monkeypatch.syspath_prepend(SCRIPTS)
    AcceleratorState._reset_state(True)
    yield lambda name: importlib.import_module(name).main
    AcceleratorState._reset_state(True)


def compare(folder, keys):
    ours, theirs = result_in(folder / "ours"), result_in(folder / "plain")
    for key in keys:
        assert ours[key] == pytest.approx(theirs[key], **CLOSE), key
    assert ours["written"] and ours["read"]
    return ours


def compare_saved(folder):
    files = (next((folder / side / "final").glob("*.safetensors")) for side in ("ours", "plain"))
    torch.testing.assert_close(*map(load_file, files), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("launcher", "ranks", "stage", "flags"),
    [
        ("python", 1, 3, "--interleave"),
        later("deepspeed", 2, 2, ""),
        later("deepspeed", 2, 3, "--lora"),
        later("deepspeed", 1, 2, "--lora"),
        later("accelerate", 1, 2, ""),
        later("accelerate", 2, 3, ""),
    ],
)
def test_transformers_own_trainer(tmp_path, base, plain, launcher, ranks, stage, flags):
    def arguments(side, batch):
        own = ["--output_dir", tmp_path / side, "--per_device_train_batch_size", batch]
        return list(map(str, ["--model", base, *TRAINING, *own, *["--lora"] * ("lora" in flags)]))

    starts = {
        "python": [sys.executable],
        "deepspeed": deepspeed(ranks),
        "accelerate": accelerate(tmp_path, ranks, stage),
    }
    command = [*starts[launcher], SCRIPTS / "trainer.py", *arguments("ours", 4 // ranks)]
    if launcher != "accelerate":
        command += ["--deepspeed", cpu_offload(tmp_path, stage)]
    output = run(tmp_path, *["--interleave"] * ("interleave" in flags), *command)
    assert "swapstore: standing in for DeepSpeed" in output
    if ranks == 1 and "lora" not in flags:
        assert ("fetches the weights again" in output) != ("interleave" in flags)
        assert "in sequence" not in output
    plain("trainer")(arguments("plain", 4))
    ours = compare(tmp_path, ["losses", "norms", "evaluations", "best"])
    assert ours["resumed"] == ours["losses"]
    assert ours["best"] == max(ours["evaluations"][1:]) != ours["evaluations"][-1]
    compare_saved(tmp_path)


@pytest.mark.repeat
def test_the_options_cut_the_traffic_of_a_config_with_its_own_optimizer(tmp_path, base):
    rates = dict.fromkeys(["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    sections = {
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "bf16": {"enabled": "auto"},
    }
    config = cpu_offload(
        tmp_path, 3, scheduler={"type": "WarmupDecayLR", "params": rates}, **sections
    )
    results = []
    for options in ("", "--interleave", "--interleave --update-in-backward --state-bits 8"):
        out = tmp_path / str(len(results))
        script = SCRIPTS / "trainer.py", "--model", base, "--output_dir", out, "--deepspeed", config
        training = *TRAINING, "--gradient_accumulation_steps", 8, "--per_device_train_batch_size", 1
        run(tmp_path, "--no-clip", *options.split(), sys.executable, *script, *training, "--bf16")
        results.append(result := result_in(out))
        assert result["resumed"] == result["losses"]
    assert results[0]["losses"] == results[1]["losses"]
    assert results[0]["written"] > results[1]["written"] > results[2]["written"]


@pytest.mark.parametrize(("ranks", "stage"), [(2, 3), later(1, 2), later(2, 2)])
def test_a_loop_on_accelerate(tmp_path, base, plain, ranks, stage):
    run(tmp_path, *accelerate(tmp_path, ranks, stage), SCRIPTS / "loop.py", base, tmp_path / "ours")
    plain("loop")(base, tmp_path / "plain")
    ours = compare(tmp_path, ["losses"])
    assert ours["resumed"] == ours["losses"]
    compare_saved(tmp_path)


@pytest.mark.parametrize(("ranks", "stage"), [(1, 3), later(1, 2), later(2, 3)])
def test_dpo_and_grpo_with_their_references_in_the_same_store(tmp_path, base, plain, ranks, stage):
    script = SCRIPTS / "preferences.py", base, tmp_path / "ours", 4 // ranks
    start = [sys.executable] if ranks == 1 else [*deepspeed(ranks), "--no_local_rank"]
    run(tmp_path, *start, *script, cpu_offload(tmp_path, stage))
    plain("preferences")(str(base), str(tmp_path / "plain"), 4)
    # Each rank samples its completions from a seed of its own.
    ours = compare(tmp_path, ["dpo", *["grad_norm", "reward", "kl"] * (ranks == 1)])
    assert ours["stores"] == 1
    assert ours["kl"][0] == 0 < ours["kl"][-1]


@pytest.mark.repeat
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("command", ["sft", "dpo"])
def test_trls_commands(tmp_path, base, command, ranks):
    transformers.ByT5Tokenizer().save_pretrained(base)
    pairs = [{"prompt": f"{n}?", "chosen": f" {n}.", "rejected": " No."} for n in range(10, 26)]
    rows = pairs if command == "dpo" else [{"text": f"{n} is {n}."} for n in range(10, 26)]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def losses(side, batch, *more):
        run(
            tmp_path,
            *("trl", command, "--model_name_or_path", base, "--dataset_name", tmp_path / "data"),
            *("--output_dir", tmp_path / side, "--per_device_train_batch_size", batch),
            *("--max_steps", 3, "--logging_steps", 1, "--learning_rate", 1e-3, "--bf16", "false"),
            *more,
        )
        state = json.loads((tmp_path / side / "checkpoint-3/trainer_state.json").read_text())
        return [log["loss"] for log in state["log_history"] if "loss" in log]

    yaml = accelerate(tmp_path, ranks, 3, accumulation=1)[-1]
    ours = losses("ours", 4 // ranks, "--accelerate_config", yaml)
    assert ours == pytest.approx(losses("plain", 4, "--use_cpu"), **CLOSE)
    assert (tmp_path / "ours/checkpoint-3/global_step3/manifest.json").exists()


MEASURED = """
import re, sys, transformers, torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM, Trainer
def status(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
args = transformers.TrainingArguments("out", max_steps=2, save_steps=2, deepspeed=sys.argv[2])
before = status("VmRSS")
data = [dict.fromkeys(["input_ids", "labels"], torch.arange(8))] * 16
trainer = Trainer(AutoModelForCausalLM.from_pretrained(sys.argv[1]), args, train_dataset=data)
trainer.train()
trainer.save_model("final")
print("grew by", status("VmHWM") - before)
"""


@pytest.mark.repeat
@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_is_never_whole_in_ram(tmp_path, stage):
    model = language_model(hidden_size=1024, intermediate_size=2048, num_hidden_layers=32)
    model.save_pretrained(tmp_path / "large")
    size = sum(p.nbytes for p in model.parameters()) >> 20
    command = sys.executable, "-c", MEASURED, "large", cpu_offload(tmp_path, stage)
    growth = int(run(tmp_path, *command, pool="64MiB").partition("grew by")[2].split()[0])
    print(f"{growth} MiB for {size} MiB of weights")
    assert growth < size / 2
    assert (tmp_path / "final/model.safetensors").stat().st_size >> 20 >= size
