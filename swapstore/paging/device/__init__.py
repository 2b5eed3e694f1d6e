"""The device tier: a budgeted cache on the accelerator, above a store's pool."""

import threading
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch

from swapstore.errors import ConfigError
from swapstore.paging.device.backend import Backend
from swapstore.paging.device.cuda import Cuda
from swapstore.paging.device.pinning import Pinning
from swapstore.paging.device.tier import Tier
from swapstore.sizes import parse_size
from swapstore.store import Store, blocks_of

Device = torch.device | str | int | None

BACKENDS: dict[str, Callable[[torch.device], Backend]] = {"cuda": Cuda}

_tiers: WeakKeyDictionary[Store, dict[torch.device, Tier]] = WeakKeyDictionary()
_opening = threading.Lock()


def is_supported(device: torch.device) -> bool:
    return device.type == "cpu" or device.type in BACKENDS


def resolve(device: torch.device | str | int) -> torch.device:
    """The device with its index, as a tensor on it would report it."""
    try:
        named = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f'device={device!r} is not a device, such as "cuda".') from error
    if not is_supported(named):
        raise ConfigError(f'device={device!r} is not supported; use "cpu" or "cuda".')
    if named.type == "cuda":
        return Cuda.locate(named)
    return torch.empty(0, device=named).device


def tier_for(store: Store, device: torch.device, budget: int | str | None = None) -> Tier | None:
    """The store's one tier on a resolved device. The CPU needs none: it computes in the pool."""
    if device.type not in BACKENDS:
        if budget is not None:
            raise ConfigError(
                f'device_memory={budget!r} needs a GPU to apply to. Add device="cuda".'
            )
        return None
    size = None if budget is None else parse_size(budget, "device_memory")
    with _opening:
        tiers = _tiers.setdefault(store, {})
        if device not in tiers:
            backend = BACKENDS[device.type](device)
            pinning = next((tier.pinning for tier in tiers.values()), None)
            pinning = pinning or Pinning(blocks_of(store), backend)
            tiers[device] = Tier(blocks_of(store), backend, size, pinning=pinning)
        elif size is not None:
            tiers[device].resize(size)
        return tiers[device]


def has_tier(store: Store) -> bool:
    return bool(_tiers.get(store))


def end_step() -> None:
    """After any optimizer's step."""
    with _opening:
        tiers = [tier for own in _tiers.values() for tier in own.values()]
    for tier in tiers:
        tier.end_step()
