"""scripts/gpu_check.py itself."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).parents[2] / "scripts/gpu_check.py"


def check(*arguments):
    command = [sys.executable, SCRIPT, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd="/")
    return done.returncode, done.stdout + done.stderr


def test_other_tests_see_no_gpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "" and not torch.cuda.is_available()


def test_a_wrong_stage_is_refused():
    status, output = check("sped")
    assert status == 2 and "'sped' is not one of tier," in output


@pytest.mark.repeat
def test_it_needs_a_gpu():
    status, output = check()
    assert status == 1 and "sees no GPU" in output


@pytest.mark.repeat
@pytest.mark.parametrize(("patience", "verdict"), [("5", "passed"), ("0.01", "out of time")])
def test_a_stage_is_reported(tmp_path, patience, verdict):
    status, output = check("memory", "--rehearse", "--out", tmp_path, "--patience", patience)
    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert (status, result["stage"], result["verdict"]) == (verdict != "passed", "memory", verdict)
    assert (tmp_path / "report.md").read_text() in output
