"""The errors that swapstore raises."""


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
