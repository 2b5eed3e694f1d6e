import json
import subprocess
import sys

import pytest
import torch

import swapstore
from swapstore.store import blocks_of

QUICK = ["--size", "64MiB", "--seconds", "0.1"]


def bench(*arguments):
    command = [sys.executable, "-m", "swapstore", "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_json_for_two_drives_and_nothing_left_behind(tmp_path):
    (tmp_path / "old").mkdir()
    run = bench(tmp_path / "old", tmp_path / "new" / "er", "--json", *QUICK)
    result = json.loads(run.stdout)
    assert min(result["read_gb_s"], result["write_gb_s"], result["mixed_gb_s"]) > 0
    assert 0 < result["read_latency_ms"]["median"] <= result["read_latency_ms"]["p99"]
    assert len(result["paths"]) == 2 and result["direct"]
    assert list(tmp_path.rglob("*")) == [tmp_path / "old"]


def test_the_table_prints_a_path_as_text(tmp_path):
    run = bench(tmp_path / "[red]:smile:", *QUICK)
    assert run.returncode == 0
    assert "[red]:smile:" in run.stdout.replace("\n", "")
    assert all(word in run.stdout for word in ("GB/s", "write", "read", "mixed", "latency"))


def test_the_sweep_prints_a_section_that_a_config_honours(tmp_path):

    run = bench(tmp_path, "--sweep", *QUICK)
    config = json.loads("{" + run.stdout.splitlines()[-1] + "}")
    offload = {"device": "nvme", "nvme_path": str(tmp_path)}
    config |= {
        "zero_optimization": {"offload_param": offload},
        "swapstore": {"host_memory": "1GiB"},
    }
    engine, *_ = swapstore.initialize(model=torch.nn.Linear(2, 2), config=config)
    geometry = blocks_of(engine.store).geometry
    assert config["aio"] == {
        "block_size": geometry.request_size,
        "queue_depth": geometry.queue_depth,
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--size", "900TiB"], "free"),
        (["--size", "lots"], "'lots' is not a size"),
        (["--size", "1MiB"], "least"),
        (["--seconds", "0"], "--seconds"),
        ([__file__], "not a folder"),
    ],
)
def test_bad_input_is_one_clear_line(tmp_path, arguments, words):
    run = bench(tmp_path / "new", *arguments)
    assert run.returncode == 1
    (line,) = run.stderr.splitlines()
    assert words in line
    assert not list(tmp_path.iterdir())
