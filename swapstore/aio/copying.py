"""Copying into the pool, fused with checksums and with whatever else must see the bytes."""

from swapstore.aio._native import ffi, lib
from swapstore.aio.openmp import parallel_entry
from swapstore.aio.pipeline import Kernel

PIECE: int = lib.SW_PIECE

_COPY_PASS = ffi.typeof("struct sw_copy_pass *")


def copy_and_checksum(
    source: int,
    size: int,
    target: int = 0,
    sums: int = 0,
    page_size: int = PIECE,
    inspect: Kernel | None = None,
) -> None:
    """See `sw_copy_and_checksum` in `native/aio/pipeline.h`."""
    function, arguments, _ = inspect or (0, 0, None)
    fields = source, target, size, sums, page_size, function, arguments, parallel_entry()
    lib.sw_copy_and_checksum(ffi.new(_COPY_PASS, fields))
