"""Update rules: an optimizer's state and kernel, as the store, the service and checkpoints see it.

CONTRIBUTING.md has the steps for adding one. This module knows torch's dtypes by name only, as the
daemon must.
"""

import abc
import math
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from swapstore import kernels
from swapstore.kernels._native import ffi, lib
from swapstore.kernels.arrays import (
    MASTERS,
    MAX_SQUARE,
    MEAN,
    MOMENTUM,
    SHORT_REMAINDER,
    SQUARE,
    STATE_BITS,
    Array,
    Moment,
)

_KERNEL = ffi.typeof("void (*)(const void *, void *const *, uint64_t, uint64_t)")


def _address_of(kernel: str) -> int:
    return int(ffi.cast("uintptr_t", ffi.addressof(lib, kernel)))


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

    def in_bits(self, state_bits: int) -> Self:
        """This rule with narrower state, if it has that."""
        return self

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

    def run(self, addresses: list[int], count: int, first: int = 0) -> None:
        """Updates `count` elements on this thread, given each array's address for the `first`."""
        arguments, *operands = (ffi.cast("void *", at) for at in (self.arguments, *addresses))
        ffi.cast(_KERNEL, self.function)(arguments, operands, first, count)


@dataclass(frozen=True)
class MomentRule(UpdateRule):
    """A rule whose state is moments, and a master for a 16-bit weight. Its kernel is one loop over
    fp32 values, and `native/kernels/tiles.h` takes care of their formats."""

    struct: ClassVar[str]  # the kernel's settings
    all_moments: ClassVar[tuple[Moment, ...]]

    step: float = 1
    _: KW_ONLY
    gradient_scale: float = 1
    wide_gradient: bool = False  # fp32, beside a 16-bit weight
    state_bits: int = 32

    @abc.abstractmethod
    def settings(self) -> dict[str, float]:
        """The fields of `struct`, but for those that all rules have."""

    @property
    def moments(self) -> tuple[Moment, ...]:
        """Those in use."""
        return self.all_moments

    @property
    def gradient_dtype(self) -> str:
        return "float32" if self.wide_gradient else self.dtype

    def for_gradient(self, dtype: str) -> Self | None:
        is_wide = self.dtype in MASTERS and dtype == "float32"
        return replace(self, wide_gradient=True) if is_wide else None

    def in_bits(self, state_bits: int) -> Self:
        return replace(self, state_bits=state_bits) if self.dtype in kernels.FORMATS else self

    @property
    def state(self) -> tuple[Array, ...]:
        arrays = [array for moment in self.all_moments for array in self._arrays_of(moment)]
        if self.dtype in MASTERS:
            arrays.append(SHORT_REMAINDER if self.state_bits == 8 else MASTERS[self.dtype])
        return tuple(arrays)

    def uses(self, array: Array) -> bool:
        return all(array not in self._arrays_of(m) for m in self.all_moments[len(self.moments) :])

    def pack(self) -> Any:
        if self.state_bits not in STATE_BITS:
            raise ValueError(f"state of {self.state_bits} bits")
        update = {
            "format": kernels.FORMATS[self.dtype],
            "level": kernels.level,
            "state_bits": self.state_bits,
            "wide_gradient": self.wide_gradient,
            "moments": len(self.moments),
            "squares": sum(moment.is_square << bit for bit, moment in enumerate(self.moments)),
            "step": int(self.step) % 2**32,
            "gradient_scale": self.gradient_scale,
        }
        return ffi.new(f"struct {self.struct} *", {"update": update, **self.settings()})

    def _arrays_of(self, moment: Moment) -> tuple[Array, ...]:
        if self.state_bits == 8:
            return moment.coded
        wide = "float32" if self.dtype in MASTERS else self.dtype.replace("complex32", "complex64")
        return (moment.plain("bfloat16" if self.state_bits == 16 else wide),)


@dataclass(frozen=True)
class AdamRule(MomentRule):
    """Adam and AdamW."""

    name = "Adam"
    function = _address_of("sw_adam_kernel")
    struct = "sw_adam"
    all_moments = (MEAN, SQUARE, MAX_SQUARE)

    lr: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0
    decoupled: bool = False
    amsgrad: bool = False

    @property
    def moments(self) -> tuple[Moment, ...]:
        return self.all_moments[: 3 if self.amsgrad else 2]

    def settings(self) -> dict[str, float]:
        return {
            "coupled_decay": 0 if self.decoupled else self.weight_decay,
            "decay_factor": 1 - self.lr * self.weight_decay if self.decoupled else 1,
            "one_minus_beta1": 1 - self.beta1,
            "beta2": self.beta2,
            "one_minus_beta2": 1 - self.beta2,
            "step_size": self.lr / (1 - self.beta1**self.step),
            "root_correction": 1 / math.sqrt(1 - self.beta2**self.step),
            "eps": self.eps,
        }


@dataclass(frozen=True)
class SGDRule(MomentRule):
    name = "SGD"
    function = _address_of("sw_sgd_kernel")
    struct = "sw_sgd"
    all_moments = (MOMENTUM,)

    lr: float = 1e-3
    momentum: float = 0
    dampening: float = 0
    weight_decay: float = 0
    nesterov: bool = False

    @property
    def moments(self) -> tuple[Moment, ...]:
        return self.all_moments if self.momentum else ()

    def settings(self) -> dict[str, float]:
        return {
            "lr": self.lr,
            "weight_decay": self.weight_decay,
            "momentum": self.momentum,
            "one_minus_dampening": 1 - self.dampening,
            "nesterov": self.nesterov,
        }


@dataclass(frozen=True)
class LionRule(MomentRule):
    name = "Lion"
    function = _address_of("sw_lion_kernel")
    struct = "sw_lion"
    all_moments = (MEAN,)

    lr: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0

    def settings(self) -> dict[str, float]:
        return {
            "lr": self.lr,
            "decay_factor": 1 - self.lr * self.weight_decay,
            "beta1": self.beta1,
            "one_minus_beta1": 1 - self.beta1,
            "beta2": self.beta2,
            "one_minus_beta2": 1 - self.beta2,
        }


# Those that the daemon runs.
RULES: dict[str, type[UpdateRule]] = {rule.name: rule for rule in (AdamRule, SGDRule, LionRule)}
