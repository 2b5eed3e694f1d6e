"""Both back ends on a misbehaving disk: the right bytes or the right failure, never a hang."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from aio.fault_scenarios import FATAL, SURVIVABLE


@pytest.mark.parametrize("back_end", ["libaio", "threads"])
def test_faults(tmp_path, fake_library, back_end):
    # A sanitizer's runtime has to come first, and passes the calls on.
    preload = f"{os.environ.get('LD_PRELOAD', '')} {fake_library}"
    path = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), "."])
    result = subprocess.run(
        [sys.executable, "-m", "aio.fault_scenarios", tmp_path, fake_library, back_end],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "LD_PRELOAD": preload, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [*SURVIVABLE, *FATAL]
