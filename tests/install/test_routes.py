"""Each way of installing, into an environment that has only the declared dependencies."""

import os
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from programs import run, tool
from standin.commands import free_port

ROOT = Path(__file__).parents[2]
TRAIN = """
import sys, torch, swapstore
assert swapstore.__file__.startswith(sys.prefix)
config = {
    "optimizer": {"type": "AdamW"},
    "zero_optimization": {"offload_param": {"device": "nvme", "nvme_path": "swap"}},
    "swapstore": {"host_memory": "1MiB"},
}
model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(12)))
engine, losses = swapstore.initialize(model=model, config=config)[0], []
for _ in range(4):
    losses.append(engine.backward(engine(torch.ones(128)).square().sum()).item())
    engine.step()
engine.save_checkpoint("run")
assert losses[-1] < losses[0] and engine.store.stats().read_bytes
try:
    swapstore.hf.Trainer
except swapstore.ConfigError as error:
    print(error)
"""


def wheel_of(source):
    run(tool("make"), "wheel", f"PYTHON={sys.executable}", cwd=source)
    (wheel,) = source.glob("dist/*-cp311-abi3-manylinux_2_28_*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "swapstore/py.typed" in names and sum(".so" in name for name in names) == 2
    return wheel


def archive_of(source):
    run(sys.executable, "-m", "build", "--sdist", source)
    return next(source.glob("dist/*.tar.gz"))


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    # The wheel is built from the source archive, so its route covers most of the others.
    "route",
    ["wheel", *(pytest.param(name, marks=pytest.mark.repeat) for name in ("archive", "git"))],
)
def test_each_route_installs_and_trains(tmp_path, route):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    # What is committed, with nothing that a build has left in the checkout.
    run(tool("git"), "clone", "--quiet", ROOT, source := tmp_path / "source")
    package = {"wheel": wheel_of, "archive": archive_of, "git": "git+file://{}".format}[route](
        source
    )

    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    # Without cached bytecode, each process would compile torch again.
    unwanted = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    clean = {k: v for k, v in os.environ.items() if k not in unwanted}
    pip = [sys.executable, "-m", "pip", "--python", python]
    install = [*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt"]
    run(*install, package, env=clean | {"CC": "false" if route == "wheel" else "cc"})
    assert "needs transformers" in run(python, "-c", TRAIN, cwd=tmp_path, env=clean)
    verify = [tmp_path / "env/bin/swapstore", "verify", tmp_path / "run/global_step4"]
    assert "whole" in run(*verify, env=clean)
    (tmp_path / "train.py").write_text(
        "import deepspeed" + TRAIN.replace("swapstore.init", "deepspeed.init")
    )
    launch = [verify[0], "run", "deepspeed", "--num_gpus=1", f"--master_port={free_port()}"]
    clean["PATH"] = f"{python.parent}{os.pathsep}{clean['PATH']}"
    assert "standing in for DeepSpeed" in run(*launch, "train.py", cwd=tmp_path, env=clean)


def test_the_build_needs_no_headers_of_libaio_or_cuda_and_no_particular_processor():
    text = "".join(
        path.read_text() for path in (ROOT / "native").rglob("*.[chp]*") if path.suffix != ".pyc"
    )
    assert "sw_adam_kernel" in text
    assert not any(word in text for word in ("<libaio.h>", "<cuda", "-march", "-mavx"))


def test_help_imports_nothing_slow():
    imported = run(sys.executable, "-X", "importtime", "-m", "swapstore", "--help")
    assert "doctor" in imported
    assert not any(f" {name}\n" in imported for name in ("torch", "numpy", "pydantic", "msgspec"))
