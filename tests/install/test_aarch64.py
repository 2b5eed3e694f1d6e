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

from swapstore.kernels._native import ffi
from swapstore.kernels.rules import AdamRule
from swapstore.paging.norms import FORMATS

ROOT = Path(__file__).parents[2]
COUNT = 5003


def operands_for(dtype):
    """Each in four bytes an element, whether or not it needs them."""
    torch.manual_seed(0)
    master, maximum = torch.randn(COUNT), torch.rand(COUNT)
    extra = {torch.bfloat16: [master.view(torch.int16)[::2]], torch.float16: [master]}.get(
        dtype, []
    )
    values = [master.to(dtype), torch.randn(COUNT).to(dtype), torch.randn(COUNT), torch.rand(COUNT)]
    operands = torch.zeros(6, 4 * COUNT, dtype=torch.uint8)
    for row, value in zip(operands, [*values, *extra, maximum], strict=False):
        row[: value.nbytes] = value.contiguous().view(torch.uint8)
    return operands, values[1]


def test_the_kernel_under_qemu(tmp_path, monkeypatch):
    compiler, qemu = tool("aarch64-linux-gnu-gcc"), tool("qemu-aarch64")
    run(sys.executable, ROOT / "scripts/check_c.py", env=os.environ | {"CC": compiler})
    monkeypatch.chdir(ROOT)
    flags = runpy.run_path("native/build.py")["FLAGS"]
    sources = "native/adam/adam.c", Path(__file__).with_name("kernel_main.c")
    run(compiler, *flags, "-static", "-Inative/adam", *sources, "-o", tmp_path / "kernel", "-lm")

    for dtype, decoupled, amsgrad in itertools.product(FORMATS, (False, True), (False, True)):
        settings = 3, 0.01, 0.9, 0.99, 1e-8, 0.1, decoupled, amsgrad, 0.5
        rule = AdamRule(str(dtype).removeprefix("torch."), *settings)
        operands, gradient = operands_for(dtype)
        before = operands.numpy().tobytes()
        given = ffi.buffer(rule.pack())[:] + struct.pack("Q", COUNT) + before
        answer = subprocess.check_output([qemu, tmp_path / "kernel"], input=given)
        rule.run([row.data_ptr() for row in operands], COUNT)
        assert answer[:-8] == operands.numpy().tobytes() != before
        squares = gradient.double().square().sum().item()
        assert struct.unpack("d", answer[-8:])[0] == pytest.approx(squares, rel=1e-6)
