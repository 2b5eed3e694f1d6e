"""The stores that configs open. Equal settings share one, so that `host_memory` holds for all."""

import functools
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from swapstore.distributed.launching import local_rank
from swapstore.engine.config import Config
from swapstore.metrics import start_metrics_server
from swapstore.service import connect
from swapstore.store import Store, blocks_of
from swapstore.store.budget import DEFAULT_QUEUE_DEPTH

_by_settings: WeakValueDictionary[object, Store] = WeakValueDictionary()
_users: WeakKeyDictionary[Store, WeakSet[object]] = WeakKeyDictionary()


def store_for(config: Config) -> Store:
    ours = config.swapstore
    pool = ours.host_memory, ours.device_memory, ours.server, ours.metrics_port
    settings = tuple(config.nvme_paths), pool, config.aio
    store = _by_settings.get(settings)
    if store is None or blocks_of(store).is_closed:
        store = _by_settings[settings] = _open(config)
        _users[store] = WeakSet()
    return store


def serve_metrics(config: Config) -> None:
    if config.swapstore.metrics_port:
        _serve_metrics_at(config.swapstore.metrics_port + local_rank())


_serve_metrics_at = functools.cache(start_metrics_server)


def _open(config: Config) -> Store:
    if config.swapstore.server:
        return connect(config.swapstore.server)
    return Store(
        config.folders_for(local_rank()) or None,
        config.swapstore.host_memory,
        request_size=config.aio.block_size,
        queue_depth=config.aio.queue_depth or DEFAULT_QUEUE_DEPTH,
    )


def join(store: Store, user: object) -> None:
    if store in _users:
        _users[store].add(user)


def leave(store: Store, user: object) -> None:
    """Closes the store after its last user, if a config opened it."""
    if (users := _users.get(store)) is not None:
        users.discard(user)
        if not users:
            store.close()
