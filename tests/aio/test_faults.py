"""Both back ends on a misbehaving disk: the right bytes or the right failure, never a hang."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from aio.fault_scenarios import FATAL, SURVIVABLE


@pytest.mark.parametrize("name", [*SURVIVABLE, *FATAL])
@pytest.mark.parametrize("back_end", ["libaio", "threads"])
def test_fault(tmp_path, fake_library, back_end, name):
    result = subprocess.run(
        [sys.executable, "-m", "aio.fault_scenarios", tmp_path, back_end, name],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "LD_PRELOAD": str(fake_library)},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode == 0, result.stderr
