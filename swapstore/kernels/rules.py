"""Update rules: an optimizer's state and kernel, as the store, the service and checkpoints see it.

CONTRIBUTING.md has the steps for adding one. This module knows torch's dtypes by name only, as the
daemon must.
"""

import abc
import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from swapstore import kernels
from swapstore.kernels._native import ffi, lib

_KERNEL = ffi.typeof("void (*)(const void *, void *const *, uint64_t, uint64_t)")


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


# What makes a 16-bit weight's fp32 master. A bf16 weight is the upper half of its own, so only the
# lower half, the *remainder*, is stored. `native/adam/formats.h` has the arithmetic.
MASTERS = {
    "bfloat16": Array("master_remainder", "int16", optional=True),
    "float16": Array("master", "float32", optional=True),
}


@dataclass(frozen=True)
class UpdateRule(abc.ABC):
    """A subclass is one optimizer's rule. Its fields are the settings for one weight and step,
    and are numbers, flags or strings, so that a client can send them to the service."""

    name: ClassVar[str]
    function: ClassVar[int]  # the address of an `sw_kernel`

    dtype: str  # the weight's; `function` takes only `kernels.FORMATS`

    @property
    @abc.abstractmethod
    def state(self) -> tuple[Array, ...]:
        """All that a weight may have, in the kernel's order."""

    @abc.abstractmethod
    def pack(self) -> Any:
        """The settings as the kernel takes them, behind a cffi pointer."""

    def uses(self, array: Array) -> bool:
        """Whether the kernel takes this part of the state, with these settings."""
        return True

    @property
    def gradient_dtype(self) -> str:
        return self.dtype

    def for_gradient(self, dtype: str) -> Self | None:
        """This rule for a gradient whose dtype is not the weight's, if the kernel takes that."""
        return None

    @cached_property
    def arrays(self) -> tuple[Array, ...]:
        """The kernel's operands: the weight, its gradient, and the state in use."""
        gradient = Array("gradient", self.gradient_dtype, written=False)
        return Array("weight", self.dtype), gradient, *filter(self.uses, self.state)

    @cached_property
    def arguments(self) -> int:
        """The address of the packed settings, which last as long as this object."""
        vars(self)["_packed"] = packed = self.pack()
        return int(ffi.cast("uintptr_t", packed))

    def run(self, addresses: list[int], count: int) -> None:
        """Updates `count` elements on this thread, given the address of each of `arrays`."""
        arguments, *operands = (ffi.cast("void *", at) for at in (self.arguments, *addresses))
        ffi.cast(_KERNEL, self.function)(arguments, operands, 0, count)


@dataclass(frozen=True)
class AdamRule(UpdateRule):
    """Adam and AdamW, with fp32 moments. The kernel is `native/adam/adam.c`."""

    name = "Adam"
    function = int(ffi.cast("uintptr_t", ffi.addressof(lib, "sw_adam_kernel")))

    step: float = 1
    lr: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0
    decoupled: bool = False
    amsgrad: bool = False
    gradient_scale: float = 1
    wide_gradient: bool = False  # fp32, beside a 16-bit weight

    @property
    def gradient_dtype(self) -> str:
        return "float32" if self.wide_gradient else self.dtype

    def for_gradient(self, dtype: str) -> Self | None:
        is_wide = self.dtype in MASTERS and dtype == "float32"
        return replace(self, wide_gradient=True) if is_wide else None

    @property
    def state(self) -> tuple[Array, ...]:
        master = [MASTERS[self.dtype]] if self.dtype in MASTERS else []
        wide = "float32" if master else self.dtype.replace("complex32", "complex64")
        moments = Array("exp_avg", wide), Array("exp_avg_sq", wide)
        return *moments, *master, Array("max_exp_avg_sq", wide, optional=True)

    def uses(self, array: Array) -> bool:
        return self.amsgrad or array.name != "max_exp_avg_sq"

    def pack(self) -> Any:
        fields = {
            "format": kernels.FORMATS[self.dtype],
            "level": kernels.level,
            "amsgrad": self.amsgrad,
            "wide_gradient": self.wide_gradient,
            "gradient_scale": self.gradient_scale,
            "coupled_decay": 0 if self.decoupled else self.weight_decay,
            "decay_factor": 1 - self.lr * self.weight_decay if self.decoupled else 1,
            "one_minus_beta1": 1 - self.beta1,
            "beta2": self.beta2,
            "one_minus_beta2": 1 - self.beta2,
            "step_size": self.lr / (1 - self.beta1**self.step),
            "root_correction": 1 / math.sqrt(1 - self.beta2**self.step),
            "eps": self.eps,
        }
        return ffi.new("struct sw_adam *", fields)


RULES: dict[str, type[UpdateRule]] = {AdamRule.name: AdamRule}  # those that the daemon runs
