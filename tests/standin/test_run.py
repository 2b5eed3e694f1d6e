"""`swapstore run` as a command, the `deepspeed` launcher, and DeepSpeed's names."""

import importlib
import json
import os
import signal
import subprocess
import sys

import programs
import pytest
import torch
from configs import nvme_config
from standin.commands import ENVIRONMENT, RUN, SCRIPTS, deepspeed, run

import swapstore
from swapstore import running
from swapstore.deepspeed import launcher
from swapstore.deepspeed.names import MODULES

AWKWARD = ["a b", "$HOME", "${local_rank}", "$$", "*", "", "--help", "--no-clip", "--", "'\";é"]
ECHO = "import json, sys; print(json.dumps(sys.argv[1:]))"


def start(*arguments, **options):
    options = {"capture_output": True, "text": True, "env": ENVIRONMENT} | options
    return subprocess.run([*RUN, *arguments], **options)


def test_arguments_input_and_the_exit_status_pass_through():
    done = start(sys.executable, "-c", f"{ECHO}; sys.exit(int(input()))", *AWKWARD, input="7")
    assert (json.loads(done.stdout), done.stderr, done.returncode) == (AWKWARD, "", 7)


def test_it_becomes_the_command_and_ignores_no_more_signals():
    ignored = "grep SigIgn /proc/self/status"
    command = ["sh", "-c", f"echo $$; {ignored}; exec sleep 60"]
    with subprocess.Popen([*RUN, *command], stdout=subprocess.PIPE, text=True) as process:
        assert int(process.stdout.readline()) == process.pid
        assert process.stdout.readline() == programs.run("sh", "-c", ignored)
        process.terminate()
    assert process.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["no-such-command"], 127, "Cannot run 'no-such-command'"),
        (["/"], 126, "Cannot run '/'"),
        (["--host-memory", "lots", "true"], 1, "--host-memory"),
        (["--state-bits", "4", "true"], 1, "32, 16 or 8"),
    ],
)
def test_refusals(arguments, status, message):
    done = start(*arguments)
    assert (done.returncode, message in done.stderr) == (status, True), done.stderr


def test_it_wins_over_an_installed_deepspeed_and_keeps_sitecustomize(tmp_path):
    (tmp_path / "deepspeed.py").write_text("raise SystemExit('the real one')")
    (tmp_path / "sitecustomize.py").write_text("MINE = 1")
    script = """if True:
        import importlib.metadata, sys, deepspeed, sitecustomize
        assert sitecustomize.MINE and "torch" not in sys.modules
        print(importlib.metadata.version("deepspeed"))
    """
    environment = ENVIRONMENT | {"PYTHONPATH": str(tmp_path)}
    done = start("sh", "-c", '"$0" -c "$1"', sys.executable, script, env=environment)
    assert done.stdout == "0.20.3\n", done.stderr


def test_the_options_override_the_config(tmp_path, monkeypatch):
    options = "--nvme-path a --nvme-path b --host-memory 2MiB --state-bits 8 --no-clip --interleave"
    done = start(*options.split(), "printenv", running.VARIABLE, cwd=tmp_path)
    monkeypatch.setenv(running.VARIABLE, done.stdout)
    config = swapstore.load_config(
        {
            "gradient_clipping": "auto",
            "bf16": {"enabled": True, "bf16_optimizer_states": True},
            "zero_optimization": {"offload_optimizer": {"device": "cpu"}},
            "swapstore": {"host_memory": "1GiB", "server": "socket"},
        }
    )
    ours = config.swapstore
    assert config.nvme_paths == [str(tmp_path / "a"), str(tmp_path / "b")]
    assert (ours.host_memory, ours.state_bits, ours.interleave) == (2 << 20, 8, True)
    assert (config.gradient_clipping, config.auto, ours.server) == (0, (), None)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("ranks", [pytest.param(0, marks=pytest.mark.repeat), 2])
def test_a_script_of_deepspeeds_own_kind(tmp_path, ranks):
    command = ["env", *deepspeed(ranks)] if ranks else [sys.executable]
    text = " ".join(AWKWARD)
    output = run(tmp_path, *command, SCRIPTS / "names.py", "out", text, pool="128KiB")
    assert f"{ranks or 1} ranks got {text!r}" in output


def test_the_launchers_module_environment_and_exit_status(tmp_path):
    (tmp_path / ".deepspeed_env").write_bytes(b"\xef\xbb\xbfGREETING=a=b\r\n# none\r\n")
    (tmp_path / "job.py").write_text(
        f"{ECHO}; import os; print(os.environ['GREETING'], os.environ['CUDA_VISIBLE_DEVICES'])\n"
        "sys.exit(9)"
    )
    port = str(deepspeed(1)[-1])
    flags = ["--include", "localhost:3", "--master_port", port, "--module"]
    done = start("deepspeed", *flags, "job", *AWKWARD, cwd=tmp_path)
    printed = done.stdout.splitlines()
    assert json.loads(printed[0]) == ["--local_rank=0", *AWKWARD], done.stderr
    assert (printed[1], done.returncode) == ("a=b 3", 9)


@pytest.mark.repeat
def test_the_launcher_passes_a_signal_on():
    rank = "trap 'echo caught; exit' USR1; echo up; while :; do sleep 0.1; done"
    command = [*RUN, *map(str, deepspeed(1)), "--no_python", "--no_local_rank", "sh", "-c", rank]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "up\n"
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.read() == "caught\n"
    assert process.returncode == 128 + signal.SIGUSR1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num_nodes 2", "does not log in to other nodes"),
        ("--include elsewhere:0", "does not name this node"),
        ("--include localhost:a", "not a list of hosts"),
        ("--include localhost:0 --num_gpus 1", "only one of"),
    ],
)
def test_the_launchers_refusals(flags, message):
    with pytest.raises(SystemExit, match=message):
        launcher.main([*flags.split(), "train.py"])


def test_every_name_is_an_attribute_and_a_module_of_swapstore():
    real = sys.modules.get("deepspeed")  # Accelerate imports it, where it is installed
    for path, names in MODULES.items():
        module = importlib.import_module(f"swapstore.{path}".rstrip("."))
        reached = swapstore
        for part in filter(None, path.split(".")):
            reached = getattr(reached, part)
        assert reached is module
        assert all(getattr(module, name) is not None for name in names)
    assert sys.modules.get("deepspeed") is real


def test_a_name_that_is_lacking_says_what_to_use():
    with pytest.raises(ImportError, match=r"This is swapstore.*FusedLamb.*swapstore\.AdamW"):
        from swapstore.ops.adam import FusedLamb  # noqa: F401
    with pytest.raises(ImportError, match=r"This is swapstore.*mixture of experts"):
        importlib.import_module("swapstore.moe.layer")
    with pytest.raises(AttributeError, match=r"This is swapstore.*PipelineModule.*`initialize`"):
        swapstore.PipelineModule()


def test_outside_it_nothing_changes(tmp_path):
    model = torch.nn.Linear(2, 2)
    with swapstore.initialize(model=model, config=nvme_config(tmp_path))[0]:
        assert not hasattr(model.weight, "ds_id")
        assert not torch.distributed.is_initialized()
    assert "LOCAL_RANK" not in os.environ


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mp_size": 2}, "tensor parallelism"), ({"dtype": torch.int8}, "not int8")],
)
def test_init_inferences_refusals(options, message):
    with pytest.raises(swapstore.ConfigError, match=message):
        swapstore.init_inference(torch.nn.Linear(2, 2), **options)


@pytest.mark.repeat
def test_install_in_a_notebook_that_has_imported_the_trainer(tmp_path, base):
    script = f"""if True:
        import torch, transformers
        from transformers import Trainer, TrainingArguments
        import swapstore.deepspeed
        swapstore.deepspeed.install()
        config = {{"train_batch_size": "auto", "zero_optimization": {{"stage": 3}}}}
        config["train_micro_batch_size_per_gpu"] = "auto"
        args = TrainingArguments("out", max_steps=1, deepspeed=config)
        model = transformers.AutoModelForCausalLM.from_pretrained({str(base)!r})
        data = [dict.fromkeys(["input_ids", "labels"], torch.arange(8))] * 8
        (trainer := Trainer(model, args, train_dataset=data)).train()
        print(type(trainer.deepspeed).__module__)
    """
    assert "swapstore.engine" in programs.run(sys.executable, "-c", script, cwd=tmp_path)
