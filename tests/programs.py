"""Other programs that tests call."""

import os
import shutil
import subprocess

import pytest


def tool(name):
    """Without it, a test is skipped, but fails in CI."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def run(*command, **options):
    """Returns all that it printed."""
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
