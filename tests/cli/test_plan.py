import json
import math
import re
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from configs import nvme_config
from oracle import final_stats
from typer.testing import CliRunner

import swapstore
from swapstore.cli import app

SHAPE = transformers.LlamaConfig(
    vocab_size=512,
    hidden_size=256,
    intermediate_size=704,
    num_hidden_layers=12,
    num_attention_heads=4,
    architectures=["LlamaForCausalLM"],
)


def plan(*arguments):
    result = CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)
    return json.loads(result.output) if "--json" in arguments else result.output


@pytest.mark.parametrize(
    ("precision", "budget", "accumulation", "lora", "keys"),
    [
        ("fp32", "16MiB", 1, 0, {}),
        ("fp32", "64MiB", 1, 0, {}),
        ("bf16", "16MiB", 2, 0, {}),
        ("fp16", "16MiB", 1, 0, {}),
        ("fp32", "16MiB", 1, 8, {}),
        ("fp32", "256MiB", 1, 0, {}),
        ("bf16", "16MiB", 1, 0, {"state_bits": 8}),
        ("fp32", "16MiB", 1, 0, {"state_bits": 16}),
        ("bf16", "16MiB", 1, 0, {"state_bits": 8, "update_in_backward": True}),
        ("fp32", "32MiB", 1, 0, {"update_in_backward": True}),
        ("fp32", "16MiB", 2, 0, {"update_in_backward": True}),
    ],
)
def test_disk_and_traffic_are_within_a_tenth_of_a_real_run(
    tmp_path, precision, budget, accumulation, lora, keys
):
    config = nvme_config(tmp_path, gradient_accumulation_steps=accumulation)
    config |= {"swapstore": {"host_memory": budget} | keys}
    config |= {precision: {"enabled": True, "loss_scale": 64}} if precision != "fp32" else {}
    (tmp_path / "job.json").write_text(json.dumps(config))
    SHAPE.save_pretrained(tmp_path)
    planned = plan(
        tmp_path, "--config", tmp_path / "job.json", "--json", *["--lora", lora] * bool(lora)
    )

    model = transformers.LlamaForCausalLM(SHAPE)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear"))
    ids, stats = torch.arange(4)[None], []
    with swapstore.initialize(model=model, config=config)[0] as engine:
        for step in range(5 * accumulation):
            engine.backward(engine(input_ids=ids, labels=ids).loss)
            stats += [final_stats(engine.store)] * (step % accumulation == 0)
            engine.step()
    assert planned["trained_parameters"] == sum(
        p.numel() for p in model.parameters() if p.requires_grad
    )
    assert planned["state_bytes"] == pytest.approx(stats[-1].stored_bytes, rel=0.01)
    assert planned["disk_bytes"] == pytest.approx(stats[-1].disk_bytes, rel=0.1)
    read, written = (
        (getattr(stats[4], name) - getattr(stats[2], name)) / 2
        for name in ("read_bytes", "written_bytes")
    )
    assert planned["read_bytes_per_step"] == pytest.approx(read, rel=0.1)
    assert planned["written_bytes_per_step"] == pytest.approx(written, rel=0.1, abs=0.03 * read)


EXPERTS = transformers.Qwen3MoeConfig(
    vocab_size=512,
    hidden_size=256,
    num_hidden_layers=6,
    num_experts=16,
    num_experts_per_tok=4,
    moe_intermediate_size=256,
)


@pytest.mark.parametrize(
    ("shape", "pool", "tokens", "options"),
    [
        (SHAPE, 16, 4, "--accumulation 4 --interleave"),
        (SHAPE, 16, 64, "--accumulation 4 --interleave"),
        (SHAPE, 16, 64, "--accumulation 4 --interleave --checkpointing"),
        # Here it would not pay.
        pytest.param(SHAPE, 48, 256, "--accumulation 3 --interleave", marks=pytest.mark.repeat),
        (SHAPE, 16, 16, "--accumulation 4 --interleave --state-bits 8 --update-in-backward"),
        (SHAPE, 16, 64, "--accumulation 4 --interleave --state-bits 8 --update-in-backward"),
        (SHAPE, 8, 16, "--accumulation 4 --interleave --checkpointing --lora 8"),
        (SHAPE, 2, 16, "--lora 2 --quantization nf4"),
        (SHAPE, 2, 16, "--lora 2 --quantization int8"),
        (EXPERTS, 16, 32, "--accumulation 1"),
        (EXPERTS, 16, 32, "--lora 8"),
    ],
    ids=lambda value: getattr(value, "model_type", value),
)
def test_the_other_modes_traffic_is_near_a_real_runs(
    tmp_path, open_store, shape, pool, tokens, options
):
    def given(option, default=None):
        return dict(re.findall(r"--(\S+) (\w+)", options)).get(option, default)

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(shape)
    # The plan is for experts that are equally popular. With the usual tiny embeddings, all tokens
    # look alike to an untrained router.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(tmp_path / "model")
    sizes = "--host-memory", f"{pool}MiB", "--sequence-length", tokens
    planned = plan(tmp_path / "model", *sizes, *options.split(), "--json")

    packing = {"nf4": {"load_in_4bit": True}, "int8": {"load_in_8bit": True}}
    loading = {}
    if kind := given("quantization"):
        loading["quantization_config"] = transformers.BitsAndBytesConfig(**packing[kind])
    store = open_store(f"{pool}MiB")
    model = swapstore.hf.from_pretrained(tmp_path / "model", store, **loading).train()
    if "checkpointing" in options:
        model.gradient_checkpointing_enable()
    if rank := given("lora"):
        layers = "all-linear" if shape is SHAPE else ["q_proj", "k_proj", "v_proj", "o_proj"]
        model = peft.get_peft_model(model, peft.LoraConfig(r=int(rank), target_modules=layers))
        swapstore.offload(model, store)
    optimizer = swapstore.AdamW(
        [p for p in model.parameters() if p.requires_grad],
        lr=1e-6,
        state_bits=int(given("state-bits", 32)),
        update_in_backward="backward" in options,
    )

    def micro_step(ids):
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()

    moved = []
    for _ in range(5):
        batches = list(torch.randint(512, (int(given("accumulation", 1)), 1, tokens)))
        swapstore.interleave(model, micro_step, batches)
        moved.append((stats := final_stats(store)).read_bytes + stats.written_bytes)
        optimizer.step()
        optimizer.zero_grad()
    expected = planned["read_bytes_per_step"] + planned["written_bytes_per_step"]
    assert expected == pytest.approx((moved[4] - moved[2]) / 2, rel=0.15)


@pytest.fixture
def memory(monkeypatch):
    monkeypatch.setattr("swapstore.store.machine.available_memory", lambda: 24 << 30)
    return 24 << 30


@pytest.mark.parametrize("model", ["1B", "7B", "70B"])
def test_the_recommended_pool_fits_the_machine(memory, model):
    planned = plan(model, "--precision", "bf16", "--checkpointing", "--json", "--check")
    assert planned["fits"] and planned["host_memory"] == planned["recommended_host_memory"]
    assert planned["host_memory"] + planned["activation_bytes"] < planned["memory_bytes"] < memory


def test_activations_count_where_they_are_and_check_fails_on_a_no(memory):
    def answer(*options):
        job = "plan", "7B", "--precision", "bf16", "--sequence-length", "8192", "--json"
        result = CliRunner().invoke(app, [*job, *options])
        return result.exit_code, " ".join(json.loads(result.output)["problems"])

    status, why = answer("--check")
    assert status == 1 and "of RAM" in why and "--checkpointing" in why
    assert answer() == (0, why)
    assert (
        answer("--check", "--checkpointing") == answer("--check", "--gpu-memory=80GiB") == (0, "")
    )
    status, why = answer("--check", "--gpu-memory=24GiB")
    assert status == 1 and "on the GPU" in why


@pytest.mark.parametrize(
    ("job", "best"),
    [
        ("--accumulation 8 --checkpointing", "--interleave"),
        ("--precision bf16", "--state-bits 8"),
        ("--precision bf16 --lora 8", "--"),
    ],
)
def test_each_suggestion_is_what_taking_it_would_give(memory, job, best):
    job = ["13B", "--host-memory", "2GiB", "--sequence-length", 256, *job.split()]
    now = plan(*job, "--json")
    gains = [each["gain"] or math.inf for each in now["suggestions"]]
    assert now["suggestions"][0]["setting"].startswith(best) and gains == sorted(gains)[::-1]
    for each in now["suggestions"]:
        then = plan(*job, *each["setting"].split(), "--json")
        assert then["fits"] or not now["fits"]
        moved = [p["read_bytes_per_step"] + p["written_bytes_per_step"] for p in (now, then)]
        assert each["gain"] == (pytest.approx(moved[0] / moved[1]) if moved[1] else None)
        if then["endurance_steps"]:
            lives = then["endurance_steps"] / now["endurance_steps"]
            assert each["life"] == pytest.approx(lives, rel=0.01)
    assert "Would help most" in plan(*job)


RAM_ONLY = {"bf16": {"enabled": True}}


@pytest.mark.parametrize(
    ("config", "job", "words"),
    [
        (RAM_ONLY, "1B", None),
        (RAM_ONLY, "70B --inference --quantization nf4", '"nvme"'),
        ({}, "70B --inference", None),
        ({}, "200B --inference --quantization nf4", "drives have"),
        ({}, "70B --lora 8 --checkpointing", None),
        ({}, "3B --host-memory 1GiB --accumulation 32", None),
        ({}, "3B --host-memory 1GiB --accumulation 32 --interleave", "drives have"),
        ({"swapstore": {"update_in_backward": True}}, "1B", "gradient_clipping"),
        ({"fp16": {"enabled": True}}, "1B --update-in-backward", "loss scale"),
    ],
)
def test_the_answer_knows_the_drives_and_what_the_engine_refuses(
    tmp_path, memory, monkeypatch, config, job, words
):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=64 << 30))
    if config is not RAM_ONLY:
        drive = nvme_config(tmp_path, gradient_clipping=1.0) | {"swapstore": {}}
        config = drive | ({} if "fp16" in config else RAM_ONLY) | config
    (tmp_path / "job.json").write_text(json.dumps(config))
    planned = plan(*job.split(), "--config", tmp_path / "job.json", "--gpu-memory=80GiB", "--json")
    assert [words in problem for problem in planned["problems"]] == [True] * bool(words)


def test_what_would_not_run_that_way_is_not_planned_or_suggested(memory):
    job = "1B", "--precision", "bf16", "--gpu-memory", "24GiB", "--accumulation", 64, "--json"
    assert plan(*job, "--interleave") == plan(*job)
    job = "7B", "--precision", "bf16", "--lora", 8, "--quantization", "nf4", "--json"
    assert plan(*job, "--ranks", 2)["frozen_bytes"] > 1.8 * plan(*job)["frozen_bytes"]
    job = "7B", "--precision=bf16", "--inference", "--gpu-memory=5GiB", "--sequence-length=4096"
    assert "--quantization nf4" in plan(*job) and "--batch 2" not in plan(*job)


def test_fp32_gradients_are_counted(tmp_path):
    config = nvme_config(tmp_path, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})
    (tmp_path / "job.json").write_text(json.dumps(config))
    assert plan("1B", "--config", tmp_path / "job.json", "--json")["state_bytes"] == 16e9


def bytes_a_parameter(*options):
    planned = plan("1T", "--host-memory", "64MiB", "--sequence-length", 8, "--json", *options)
    moved = planned["read_bytes_per_step"] + planned["written_bytes_per_step"]
    return planned["state_bytes"] / 1e12, round(moved / 1e12, 2)


def test_the_manuals_table_is_what_plan_counts():
    page = (Path(__file__).parents[2] / "docs/sizing.md").read_text()
    rows = re.findall(r"^\| (\d+)-bit state(, in backward)? \|(.*)\|$", page, re.M)
    assert len(rows) == 6
    for bits, early, cells in rows:
        for precision, cell in zip(("fp32", "bf16", "fp16"), cells.split("|"), strict=True):
            options = ["--precision", precision, "--state-bits", bits]
            options += ["--update-in-backward"] * bool(early)
            if cell.strip():
                assert bytes_a_parameter(*options) == tuple(map(float, cell.split(",")))


EARLY = {"state_bits": 8, "update_in_backward": True}


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        ({"swapstore": EARLY}, [], (5.125, 12.25)),
        ({"swapstore": EARLY}, ["--no-update-in-backward", "--state-bits", 32], (14, 30)),
        ({"swapstore": EARLY}, ["--accumulation", 3], (7.125, 12.25 + 2 * 8)),
        ({"swapstore": EARLY | {"interleave": True}}, ["--accumulation", 3], (5.125, 12.25)),
        ({"bf16": {"enabled": True, "bf16_optimizer_states": True}}, [], (10, 22)),
        ({"optimizer": {"type": "Lion"}}, [], (10, 22)),
        ({"optimizer": {"type": "SGD"}, "swapstore": {"state_bits": 8}}, [], (5, 12)),
        ({"optimizer": {"type": "SGD"}}, ["--state-bits", 8], (5, 12)),
        ({"optimizer": {"type": "SGD"}}, [], (14, 30)),
    ],
)
def test_the_optimizers_settings_come_from_the_config(tmp_path, config, options, expected):
    (tmp_path / "job.json").write_text(json.dumps({"bf16": {"enabled": True}} | config))
    planned = bytes_a_parameter("--config", tmp_path / "job.json", *options)
    assert planned == pytest.approx(expected, abs=0.02)


def test_a_parameter_count():
    options = "--precision", "bf16", "--ranks", 8, "--drives", 4, "--bandwidth", "5GB", "--json"
    planned = plan("70B", "--host-memory", "64GiB", *options)
    assert (planned["parameters"], planned["state_bytes"]) == (70e9, 14 * 70e9)
    moved = planned["read_bytes_per_step"] + planned["written_bytes_per_step"]
    assert planned["step_seconds"] == pytest.approx(moved / 20e9)
    assert planned["tb_written_per_day"] == pytest.approx(5e9 * 86400 / 2e12)
    assert planned["endurance_days"] == pytest.approx(1200 / planned["tb_written_per_day"])
    assert [plan(text, "--json")["parameters"] for text in ("1.5e9", "1,500 m")] == [1.5e9] * 2


def test_what_does_not_fit_says_why(tmp_path):
    for config, words in [
        (nvme_config(tmp_path / "not yet"), "free"),
        ({"train_batch_size": 1}, "nvme"),
    ]:
        (tmp_path / "job.json").write_text(json.dumps(config))
        planned = plan("50T", "--config", tmp_path / "job.json", "--json")
        assert not planned["fits"] and words in planned["problems"][-1]
    assert not (tmp_path / "not yet").exists()
    assert "all stays in RAM" in plan("1M") and "TB a day" in plan("7B", "--host-memory", "1GiB")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["/no/such/folder"], "neither"), (["0"], "between"), (["7B", "--bandwidth", "fast"], "fast")],
)
def test_bad_input_names_the_cause(arguments, words):
    with pytest.raises(swapstore.ConfigError, match=words):
        plan(*arguments)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_tokens_reads_are_near_a_real_runs(tmp_path, open_store, is_sparse):
    torch.manual_seed(0)
    shape = EXPERTS if is_sparse else SHAPE
    transformers.AutoModelForCausalLM.from_config(shape).save_pretrained(tmp_path / "model")
    planned = plan(tmp_path / "model", "--inference", "--host-memory", "8MiB", "--json")
    model = swapstore.hf.from_pretrained(tmp_path / "model", store := open_store("8MiB"))
    assert planned["weight_bytes"] == sum(p.nbytes for p in model.parameters())
    marks = []
    with torch.no_grad():
        for token in range(24):
            model(torch.tensor([[token]]))
            marks.append(store.stats().read_bytes)
    assert planned["read_bytes_per_token"] == pytest.approx((marks[-1] - marks[3]) / 20, rel=0.15)
    table = " ".join(plan(tmp_path / "model", "--inference").replace("│", "").split())
    assert ("used by a token" in table) == is_sparse


def test_quantized_weights_are_smaller_and_frozen():
    def weights(*options):
        return plan("7B", "--precision", "bf16", "--inference", "--json", *options)["weight_bytes"]

    assert 0.28 < weights("--quantization", "nf4") / weights() < 0.32
    with pytest.raises(swapstore.ConfigError, match="Add --lora or --inference"):
        plan("7B", "--quantization", "int8")
    with pytest.raises(swapstore.ConfigError, match="Leave out --lora"):
        plan("7B", "--inference", "--lora", 8)
