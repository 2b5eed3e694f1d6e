import json
import os
import pty
import subprocess
import sys

from runs import Run


def verify(*arguments, **options):
    command = [sys.executable, "-m", "swapstore", "verify", *arguments]
    return subprocess.run(command, text=True, **options or {"capture_output": True})


def test_a_whole_checkpoint_with_progress_on_a_terminal(tmp_path):
    Run().train(1).save(tmp_path / "[red]", compress=True)
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    run = verify(tmp_path / "[red]", stdout=subprocess.PIPE, stderr=terminal, env=environment)
    os.close(terminal)
    assert b"Verifying [red]" in os.read(screen, 1 << 16)
    os.close(screen)
    assert run.returncode == 0
    assert "is whole: format version 1" in run.stdout
    assert "AdamW" in run.stdout


def test_json_for_a_whole_and_a_damaged_checkpoint(tmp_path):
    Run().train(1).save(tmp_path)
    report = json.loads(verify(tmp_path, "--json").stdout)
    assert report["ok"]
    assert report["bytes_on_disk"] == sum(f.stat().st_size for f in tmp_path.glob("*.safetensors"))
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.seek(100_000)
        file.write(b"oops")
    run = verify(tmp_path, "--json")
    assert (run.returncode, json.loads(run.stdout)["ok"]) == (1, False)
    assert "model.safetensors' is damaged" in run.stderr
    assert "Traceback" not in run.stderr
