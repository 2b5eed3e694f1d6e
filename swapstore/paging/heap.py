"""Keeps glibc's heap from holding on to the memory of tensors that have been freed."""

import ctypes

_libc = ctypes.CDLL(None)


def tune() -> None:
    pass


def trim() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
