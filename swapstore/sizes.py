"""Byte counts as people write and read them."""

import contextlib
import math
import numbers
import re
from decimal import Decimal

from swapstore.errors import ConfigError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# Of the memory that torch allocates. Some kernels round differently at other alignments.
TENSOR_ALIGNMENT = 64

_SIZE = re.compile(
    r"((?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?))?b?"
)


def parse_size(size: object, setting: str) -> int:
    """Reads 1048576, 1e9, "512MiB" (powers of 1024) or "8 GB" (powers of 1000)."""
    count = 0
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip().lower()):
            number, prefix, binary = match.groups()
            power = "kmgt".index(prefix) + 1 if prefix else 0
            count = int(Decimal(number) * (1024 if binary else 1000) ** power)
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        with contextlib.suppress(OverflowError, ValueError):  # infinite, or not a number
            count = int(math.floor(size))  # noqa: RUF046 (numpy has integers of its own)
    if not 0 < count < 1 << 63:
        raise ConfigError(
            f"{setting}={size!r} is not a size. Give a positive number of bytes, "
            'or a string such as "512MiB" or "8GB".'
        )
    return count


def format_size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
