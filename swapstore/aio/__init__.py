"""Asynchronous direct I/O: swap files, and the native pipeline that reads and writes them."""

from swapstore.aio.copying import copy_and_checksum
from swapstore.aio.files import SwapFile
from swapstore.aio.openmp import await_input
from swapstore.aio.pipeline import (
    DRIVE_SHIFT,
    FILE,
    LEAST_LATENCY_SECONDS,
    MAX_DRIVES,
    MAX_OPERANDS,
    MIN_STAGING_SLOTS,
    NO_DRIVE,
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
    "FILE",
    "LEAST_LATENCY_SECONDS",
    "MAX_DRIVES",
    "MAX_OPERANDS",
    "MIN_STAGING_SLOTS",
    "NO_DRIVE",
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
    "await_input",
    "copy_and_checksum",
    "copy_kernel",
]
