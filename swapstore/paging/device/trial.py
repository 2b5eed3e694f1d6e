"""Times the tier's own copies, for `swapstore doctor`."""

import time

import torch

from swapstore.errors import ConfigError
from swapstore.paging.device import resolve, tier_for
from swapstore.paging.leasing import lease
from swapstore.paging.storage import PagedStorage
from swapstore.store import Access, Store

_TRIES = 5


def time_copies(store: Store, device: str, nbytes: int) -> tuple[bool, float, float]:
    """Whether the pool could be pinned, and the least seconds to the device and back from it."""
    if not (tier := tier_for(store, resolve(device))):
        raise ConfigError(f"device={device!r} has no copies to time. Name a GPU, such as cuda.")
    storage = PagedStorage(store, nbytes, "test data", "weights", tier)
    storage.write(0, nbytes, torch.ones(nbytes, dtype=torch.uint8, device="cpu"))
    ups, downs = [], []
    for _ in range(_TRIES):
        started = time.perf_counter()
        with lease({storage: Access.WRITE}):
            tier.mark().synchronize()
        ups.append((uploaded := time.perf_counter()) - started)
        tier.evict(storage)
        downs.append(time.perf_counter() - uploaded)
    return tier.pinning.has_worked, min(ups), min(downs)
