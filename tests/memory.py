"""Measures peak RSS in a process of its own."""

import subprocess
import sys
import textwrap

PROGRAM = """
import copy, re, sys, torch, swapstore
from torch import nn
folder = sys.argv[1]
def status(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
{setup}
open("/proc/self/clear_refs", "w").write("5")  # restarts the peak
before = status("VmRSS")
{measured}
print(status("VmHWM") - before)
"""


def growth_mib(folder, setup, measured):
    """How far the `measured` code takes RSS above where the `setup` code left it."""
    code = PROGRAM.format(setup=textwrap.dedent(setup), measured=textwrap.dedent(measured))
    run = subprocess.run([sys.executable, "-c", code, folder], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return int(run.stdout.split()[-1])
