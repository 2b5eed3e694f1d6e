"""The errors that swapstore raises."""

from collections.abc import Sequence


class SwapError(RuntimeError):
    """Base of every swapstore error."""


class ConfigError(SwapError, ValueError):
    """A setting or argument is malformed, contradictory or unusable."""


class BudgetError(SwapError):
    """Something needs more of the pool at once than `host_memory` allows."""


class StorageError(SwapError):
    """A drive failed or is full, or the store can no longer be used."""


class CorruptionError(StorageError):
    """Bytes read back are not the bytes that were written."""


# The most specific first.
_KINDS = (CorruptionError, StorageError, BudgetError, ConfigError, SwapError)


def kind_of(error: BaseException) -> str:
    """The name of the error's type, for sending to another process."""
    return next((kind for kind in _KINDS if isinstance(error, kind)), SwapError).__name__


def of_kind(name: str, message: str) -> SwapError:
    return next((kind for kind in _KINDS if kind.__name__ == name), SwapError)(message)


def first_few(names: Sequence[str], conjunction: str = "and") -> str:
    """Lists names for a message, as in "a, b, c and 4 more"."""
    more = f" {conjunction} {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
