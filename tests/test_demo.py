"""The demo, as a user runs it."""

import json
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

DEMO = Path(__file__).parents[1] / "examples/finetune.py"
SHORT = ["--tokens", "32", "--accumulate", "2", "--sample-tokens", "1"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """2.3 MiB of weights."""
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=384,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=8,
        num_attention_heads=4,
        max_position_embeddings=256,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def demo(monkeypatch, capsys, tmp_path):
    """Runs it in this process, which saves importing torch again. Returns what it printed."""
    monkeypatch.chdir(tmp_path)
    verbosity = transformers.logging.get_verbosity()

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(DEMO), *SHORT, *map(str, arguments)])
        runpy.run_path(str(DEMO), run_name="__main__")
        return capsys.readouterr().out

    yield run
    transformers.logging.set_verbosity(verbosity)


def test_demo_matches_plain_pytorch(demo, model, tmp_path):
    prompt = "[/bold] :smile: [red]"
    common = ["--model", model, "--steps", 6, "--lr", 2e-3, "--prompt", prompt]
    output = demo(*common, "--budget", "1MiB", "--json", "paged.json")
    demo(*common, "--plain", "--json", "plain.json")
    paged, plain = (json.loads(Path(f"{name}.json").read_text()) for name in ("paged", "plain"))

    assert paged["losses"] == pytest.approx(plain["losses"], abs=1e-4)
    assert paged["held_out"] == pytest.approx(plain["held_out"], abs=1e-4)
    assert paged["held_out"][1] < paged["held_out"][0] - 0.5
    assert min(paged["read_bytes"], paged["written_bytes"]) > 3 * paged["state"]
    assert output.count(prompt) == 2
    for expected in ("step   6/6", "Training state", "/s while busy"):
        assert expected in output
    closing = r"of RAM at the peak.*; (\S+) disk bytes per parameter and step; stalled (\d+)% "
    moved, stalled = map(float, re.search(closing, output.splitlines()[-1]).groups())
    assert 24 < moved < 36 + 16 and stalled <= 100  # a plain loop's second micro-batch adds 16
    assert sorted(os.listdir(tmp_path)) == ["paged.json", "plain.json"]


def test_demo_takes_a_text_and_a_folder(demo, model, tmp_path):
    Path("text").write_text("ab" * 100)
    quickly = ["--steps", 2, "--lr", 3e-3, "--json", "out"]
    output = demo("--model", model, "--text", "text", "--folder", "a/b", *quickly)
    before, after = json.loads(Path("out").read_text())["held_out"]
    assert after < before - 1  # only so simple a text is learned in two steps
    assert "everything fits in the pool" in output
    assert (tmp_path / "a/b").is_dir()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", "lots"], "'lots' is not a size"),
        (["--folder", "short"], "cannot hold swap files"),
        (["--text", "absent"], "Cannot read 'absent'"),
        (["--text", "binary"], "as UTF-8"),
        (["--text", "short"], "The text has 5 tokens"),
        (["--model", "."], "Cannot load '.'"),
        (["--model", "no/such/folder"], "neither a folder nor a model"),
        (["--tokens", 300], "takes 256 tokens"),
        (["--prompt", ""], "--prompt needs"),
        (["--steps", 0], "--steps must be"),
        (["--accumulate", 0], "--accumulate must be"),
        (["--lr", "nan"], "--lr must be"),
    ],
)
def test_demo_explains_bad_input(demo, model, capsys, arguments, message):
    Path("short").write_text("short")
    Path("binary").write_bytes(b"\xff\xfe")
    with pytest.raises(SystemExit) as stop:
        demo("--model", model, *arguments)
    assert stop.value.code
    assert message in f"{stop.value.code} {capsys.readouterr().err}"


@pytest.fixture
def demo_without_network(tmp_path):
    with socket.socket() as refusing:  # bound, so that nothing else has the port, but not listening
        refusing.bind(("127.0.0.1", 0))
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("HF_") and not name.lower().endswith("_proxy")
        }
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        environment["HF_HOME"] = str(tmp_path / "empty")
        command = [sys.executable, DEMO, *SHORT, "--steps", "1"]
        yield lambda stdin: subprocess.run(
            command, stdin=stdin, env=environment, cwd=tmp_path, capture_output=True, text=True
        )


def test_without_a_network_the_demo_says_so(demo_without_network):
    result = demo_without_network(subprocess.DEVNULL)
    assert result.returncode == 1
    assert "Cannot reach" in result.stdout
    assert "--random" in result.stderr
    assert "Traceback" not in result.stderr
    assert "Retrying" not in result.stderr


def test_at_a_terminal_the_demo_offers_a_random_model(demo_without_network):
    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal, "rb") as stdin:
        keys.write(b"y\n")
        result = demo_without_network(stdin)
    assert result.returncode == 0, result.stderr
    assert "randomly initialised model instead?" in result.stdout
    assert "/s while busy" in result.stdout
