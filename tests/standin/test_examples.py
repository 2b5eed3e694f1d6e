"""The examples for other people's tools, run as their first lines say, against plain PyTorch."""

import re
import resource
import runpy
import sys
from pathlib import Path

import programs
import pytest
import transformers
from standin.commands import ENVIRONMENT, free_port, run

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def model(base):
    transformers.ByT5Tokenizer().save_pretrained(base)
    return base


@pytest.fixture
def compare(model):
    """Takes a function that runs the example, and the plain run's output."""

    def read_by_children():
        return 512 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock

    def check(paged, plain):
        before = read_by_children()
        ours, theirs = (re.findall(r"^loss (\S+)$", text, re.M) for text in (paged(), plain))
        assert read_by_children() - before > (model / "model.safetensors").stat().st_size
        assert len(set(ours)) >= 3
        assert list(map(float, ours)) == pytest.approx(list(map(float, theirs)), abs=2e-4)

    return check


def python(folder, name, *arguments):
    return programs.run(sys.executable, EXAMPLES / name, *arguments, env=ENVIRONMENT, cwd=folder)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("accelerate_loop.py", [], marks=pytest.mark.repeat),
        ("trl_sft.py", ["--interleave"]),
    ],
)
def test_under_run(tmp_path, model, compare, name, options):
    launch = "accelerate", "launch", "--config_file", EXAMPLES / "zero3.yaml"
    command = *options, *launch, "--main_process_port", free_port(), EXAMPLES / name, model
    compare(lambda: run(tmp_path, *command), python(tmp_path, name, model))


@pytest.mark.repeat
@pytest.mark.filterwarnings("ignore:.*(num_workers|LeafSpec)")
def test_lightning(tmp_path, model, compare, capsys, own_signals):
    example = runpy.run_path(str(EXAMPLES / "lightning_module.py"))
    module = example["Module"](model)
    module.net = transformers.AutoModelForCausalLM.from_pretrained(model).train()
    example["fit"](module, "auto")
    arguments = "lightning_module.py", tmp_path, model, "256KiB"
    compare(lambda: python(tmp_path, *arguments), capsys.readouterr().out)


@pytest.mark.repeat
def test_qlora(tmp_path, model, compare, capsys):
    example = runpy.run_path(str(EXAMPLES / "qlora.py"))
    nf4 = transformers.BitsAndBytesConfig(**example["NF4"])
    auto = transformers.AutoModelForCausalLM
    base = auto.from_pretrained(model, quantization_config=nf4, device_map="cpu")
    example["train"](example["with_adapters"](base), model)
    compare(
        lambda: python(tmp_path, "qlora.py", tmp_path, model, "128KiB"), capsys.readouterr().out
    )
