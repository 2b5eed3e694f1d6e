"""A second update rule, with ten arrays that take from 4 bytes to 1/64 of a byte an element."""

import ctypes
import dataclasses
from pathlib import Path

import pytest
from aio.disks import compile_library

from swapstore.kernels._native import ffi
from swapstore.kernels.arrays import Array
from swapstore.kernels.rules import RULES, UpdateRule


@dataclasses.dataclass(frozen=True)
class NarrowRule(UpdateRule):
    name = "Narrow"

    rate: float = 0.01

    @property
    def state(self):
        arrays = [Array("remainder", "int16")]
        for name in ("mean", "square", "maximum"):
            arrays += [Array(name, "uint8"), Array(f"{name}_scale", "int16", block=32)]
        return *arrays, Array("total", "int64", block=512)

    def pack(self):
        return ffi.new("float *", self.rate)


@pytest.fixture(scope="session")
def narrow_rule(tmp_path_factory):
    """Compiles the kernel, and lets this process's daemons run it."""
    source = Path(__file__).with_suffix(".c")
    kernel = ctypes.CDLL(compile_library(source, tmp_path_factory.mktemp("c"))).narrow_kernel
    NarrowRule.function = ctypes.cast(kernel, ctypes.c_void_p).value
    RULES[NarrowRule.name] = NarrowRule
    yield NarrowRule
    RULES.pop(NarrowRule.name, None)  # each folder that imports the fixture has its own
