"""The arrays that an optimizer's state is made of, at each `state_bits`.

Dtypes go by torch's names, since the daemon does not import torch.
"""

import re
from dataclasses import dataclass
from functools import cached_property

from swapstore.kernels._native import lib

STATE_BITS = (32, 16, 8)
BLOCK: int = lib.SW_BLOCK  # the codes that share a scale


@dataclass(frozen=True)
class Array:
    """One operand of a kernel. It has a value for each `block` of the weight's elements, in their
    order in memory, and for a last block that is not full. State starts as zeros."""

    name: str  # its key in the optimizer's state
    dtype: str
    block: int = 1
    written: bool = True
    optional: bool = False  # saved state may lack it

    def __post_init__(self) -> None:
        if self.block not in (1, 2, 4, 8, 16, 32, 64, 128, 256, 512):
            raise ValueError(f"{self.name}'s block of {self.block} is no power of two up to 512")

    @cached_property
    def width(self) -> int:
        """The bytes of one value, from the bits in its dtype's name."""
        return int(re.findall(r"\d+", self.dtype)[0]) // 8

    def length(self, count: int) -> int:
        """The values that go with `count` elements."""
        return -(-count // self.block)


@dataclass(frozen=True)
class Moment:
    """A running value for each element. `native/kernels/moments.h` has its compact forms."""

    name: str  # torch's
    is_square: bool = False  # never negative, and divided by
    optional: bool = False

    def plain(self, dtype: str) -> Array:
        return Array(self.name, dtype, optional=self.optional)

    @cached_property
    def coded(self) -> tuple[Array, Array]:
        """Its 8-bit form. The names differ, so that no other optimizer takes codes for values."""
        codes = Array(f"{self.name}_codes", "uint8", optional=self.optional)
        return codes, Array(f"{self.name}_scales", "int16", BLOCK, optional=self.optional)


MOMENTS = MEAN, SQUARE, MAX_SQUARE, MOMENTUM = (
    Moment("exp_avg"),
    Moment("exp_avg_sq", is_square=True),
    Moment("max_exp_avg_sq", is_square=True, optional=True),
    Moment("momentum_buffer", optional=True),
)

# What makes a 16-bit weight's fp32 master. A bf16 weight is the upper half of its own, so only the
# lower half, the *remainder*, is stored.
MASTERS = {
    "bfloat16": Array("master_remainder", "int16", optional=True),
    "float16": Array("master", "float32", optional=True),
}
# At 8 bits either has a 24-bit master.
SHORT_REMAINDER = Array("master_remainder", "int8", optional=True)
