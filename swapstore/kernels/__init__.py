"""The SIMD arithmetic in `native/adam`, on raw addresses."""

import math
from array import array
from typing import NamedTuple

from swapstore.kernels._native import ffi, lib

FP32: int = lib.SW_FP32
BF16: int = lib.SW_BF16
FP16: int = lib.SW_FP16
# The bytes an element takes in each of Adam's operands, but for amsgrad's.
WIDTHS = {FP32: (4, 4, 4, 4), BF16: (2, 2, 4, 4, 2), FP16: (2, 2, 4, 4, 4)}
GRADIENT = 1  # the place of the one operand that Adam only reads

# The levels that this processor runs, least first.
LEVELS = ("portable", "AVX2", "AVX-512")[: lib.sw_best_level() + 1]
level = len(LEVELS) - 1

ADAM_FUNCTION = int(ffi.cast("uintptr_t", ffi.addressof(lib, "sw_adam_kernel")))
SQUARES_FUNCTION = int(ffi.cast("uintptr_t", ffi.addressof(lib, "sw_squares_kernel")))

_SQUARES = ffi.typeof("struct sw_squares *")


class AdamSettings(NamedTuple):
    format: int
    step: float
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    amsgrad: bool
    gradient_scale: float


class AdamArguments:
    """One step's settings, as the kernel takes them."""

    def __init__(self, settings: AdamSettings) -> None:
        self.settings, decay = settings, settings.weight_decay
        fields = {
            "format": settings.format,
            "level": level,
            "amsgrad": settings.amsgrad,
            "gradient_scale": settings.gradient_scale,
            "coupled_decay": 0 if settings.decoupled else decay,
            "decay_factor": 1 - settings.lr * decay if settings.decoupled else 1,
            "one_minus_beta1": 1 - settings.beta1,
            "beta2": settings.beta2,
            "one_minus_beta2": 1 - settings.beta2,
            "step_size": settings.lr / (1 - settings.beta1**settings.step),
            "root_correction": 1 / math.sqrt(1 - settings.beta2**settings.step),
            "eps": settings.eps,
        }
        self._native = ffi.new("struct sw_adam *", fields)
        self.address = int(ffi.cast("uintptr_t", self._native))

    def run(self, addresses: list[int], count: int) -> None:
        """Updates `count` elements on this thread. `adam.h` gives the operands' order."""
        operands = [ffi.cast("void *", address) for address in addresses]
        lib.sw_adam_kernel(self._native, operands, 0, count)


class SquaresArguments:
    """Collects in `sums` the sum of squares of each piece of `nbytes` bytes."""

    def __init__(self, nbytes: int, piece_size: int, format: int) -> None:
        self.sums = array("d", bytes(8 * -(-nbytes // piece_size)))
        self._native = ffi.new(_SQUARES, (self.sums.buffer_info()[0], piece_size, format, level))
        self.address = int(ffi.cast("uintptr_t", self._native))
