"""The SIMD arithmetic in `native/kernels`, on raw addresses. `rules` describes the optimizers."""

from array import array

from swapstore.kernels._native import ffi, lib

# The types of weight that the kernels take, by torch's names.
FORMATS: dict[str, int] = {"float32": lib.SW_FP32, "bfloat16": lib.SW_BF16, "float16": lib.SW_FP16}

# The levels that this processor runs, least first.
LEVELS = ("portable", "AVX2", "AVX-512")[: lib.sw_best_level() + 1]
level = len(LEVELS) - 1

SQUARES_FUNCTION = int(ffi.cast("uintptr_t", ffi.addressof(lib, "sw_squares_kernel")))

_SQUARES = ffi.typeof("struct sw_squares *")


def recode(values: int, codes: int, scales: int, count: int, square: bool, encoding: bool) -> None:
    """Converts an 8-bit moment from fp32 values or to them. Either way it may change the codes."""
    addresses = (ffi.cast("void *", address) for address in (values, codes, scales))
    lib.sw_recode(*addresses, count, square, encoding)


class SquaresArguments:
    """Collects in `sums` the sum of squares of each piece of `nbytes` bytes."""

    def __init__(self, nbytes: int, piece_size: int, format: int) -> None:
        self.sums = array("d", bytes(8 * -(-nbytes // piece_size)))
        self._native = ffi.new(_SQUARES, (self.sums.buffer_info()[0], piece_size, format, level))
        self.address = int(ffi.cast("uintptr_t", self._native))
