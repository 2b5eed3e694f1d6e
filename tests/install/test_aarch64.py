"""All of the C compiles for Arm, and there the kernel gives the bits that it gives here."""

import itertools
import os
import runpy
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from programs import run, tool

from swapstore.kernels import FORMATS
from swapstore.kernels._native import ffi
from swapstore.kernels.rules import AdamRule

ROOT = Path(__file__).parents[2]
COUNT = 5003


def operands_for(rule):
    """Each in four bytes an element, whether or not it needs them. The state has had a step."""
    torch.manual_seed(0)
    weight, gradient = torch.randn(2, COUNT).to(getattr(torch, rule.dtype))
    operands = torch.zeros(9, 4 * COUNT, dtype=torch.uint8)
    operands[:2, : weight.nbytes] = torch.stack([weight, gradient.flip(0)]).view(torch.uint8)
    rule.run([row.data_ptr() for row in operands], COUNT)
    operands[1, : weight.nbytes] = gradient.view(torch.uint8)
    return operands, gradient


def test_the_kernel_under_qemu(tmp_path, monkeypatch):
    compiler, qemu = tool("aarch64-linux-gnu-gcc"), tool("qemu-aarch64")
    run(sys.executable, ROOT / "scripts/check_c.py", env=os.environ | {"CC": compiler})
    monkeypatch.chdir(ROOT)
    flags = runpy.run_path("native/build.py")["FLAGS"]
    sources = *Path("native/kernels").glob("*.c"), Path(__file__).with_name("kernel_main.c")
    run(compiler, *flags, "-static", "-Inative/kernels", *sources, "-o", tmp_path / "kernel", "-lm")

    flags = itertools.product(FORMATS, (32, 16, 8), (False, True), (False, True))
    for dtype, bits, decoupled, amsgrad in flags:
        settings = 3, 0.01, 0.9, 0.99, 1e-8, 0.1, decoupled, amsgrad
        rule = AdamRule(dtype, *settings, gradient_scale=0.5, state_bits=bits)
        operands, gradient = operands_for(rule)
        before = operands.numpy().tobytes()
        given = ffi.buffer(rule.pack())[:] + struct.pack("Q", COUNT) + before
        answer = subprocess.check_output([qemu, tmp_path / "kernel"], input=given)
        rule.run([row.data_ptr() for row in operands], COUNT)
        assert answer[:-8] == operands.numpy().tobytes() != before
        squares = gradient.double().square().sum().item()
        assert struct.unpack("d", answer[-8:])[0] == pytest.approx(squares, rel=1e-6)
