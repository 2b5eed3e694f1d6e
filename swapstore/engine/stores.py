"""The stores that configs open. Equal settings share one, so that `host_memory` holds for all."""

import functools
import sys
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from swapstore.distributed.launching import local_rank
from swapstore.engine.config import Config, load_config
from swapstore.metrics import start_metrics_server
from swapstore.service import connect
from swapstore.store import Store, blocks_of
from swapstore.store.budget import DEFAULT_QUEUE_DEPTH

_by_settings: WeakValueDictionary[object, Store] = WeakValueDictionary()
_users: WeakKeyDictionary[Store, WeakSet[object]] = WeakKeyDictionary()
_configs: WeakKeyDictionary[Store, Config] = WeakKeyDictionary()


def store_for(config: Config) -> Store:
    ours = config.swapstore
    pool = ours.host_memory, ours.device_memory, ours.server, ours.metrics_port
    settings = tuple(config.nvme_paths), pool, config.aio
    store = _by_settings.get(settings)
    if store is None or blocks_of(store).is_closed:
        store = _by_settings[settings] = _open(config)
        _users[store], _configs[store] = WeakSet(), config
    return store


def beside_the_policy(config: Config) -> Config:
    """With the store of the model that is trained. Trainers make a second model's config from
    that one's, but drop `offload_optimizer`, which may be what names the drive."""
    library = sys.modules.get("transformers.integrations.deepspeed")
    others = [other for store, other in _configs.items() if not blocks_of(store).is_closed]
    if theirs := library and library.deepspeed_config():
        others.append(load_config(theirs))
    if not others or not {*config.nvme_paths} <= {*others[-1].nvme_paths}:
        return config
    zero = config.zero_optimization.model_copy(update=others[-1].zero_optimization.offloads())
    pool = {"aio": others[-1].aio, "swapstore": others[-1].swapstore}
    return config.model_copy(update=pool | {"zero_optimization": zero})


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
