"""Asynchronous direct I/O: swap files, and the native pipeline that reads and writes them."""

from swapstore.aio.files import SwapFile
from swapstore.aio.intake import take_in
from swapstore.aio.pipeline import (
    DRIVE_SHIFT,
    MAX_DRIVES,
    MAX_OPERANDS,
    READ,
    SUM,
    WRITE,
    Failure,
    Geometry,
    Job,
    Kernel,
    Operand,
    Pipeline,
    copy_kernel,
)

__all__ = [
    "DRIVE_SHIFT",
    "MAX_DRIVES",
    "MAX_OPERANDS",
    "READ",
    "SUM",
    "WRITE",
    "Failure",
    "Geometry",
    "Job",
    "Kernel",
    "Operand",
    "Pipeline",
    "SwapFile",
    "copy_kernel",
    "take_in",
]
