"""Streams the models that other people's code loads with transformers' own `from_pretrained`."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from transformers.integrations import deepspeed as theirs

from swapstore import running
from swapstore.distributed.launching import global_rank
from swapstore.engine.config import load_config
from swapstore.engine.placing import DTYPES
from swapstore.engine.stores import store_for
from swapstore.hf import checkpoint, internals
from swapstore.paging.models import building_with
from swapstore.patching import Function, Patch, install
from swapstore.store import Store

_chosen: ContextVar[Store | None] = ContextVar("chosen", default=None)


@contextlib.contextmanager
def streaming_into(store: Store) -> Iterator[None]:
    if not running.is_standing_in:  # which has wrapped it already
        install(BY_NAME)
    token = _chosen.set(store)
    try:
        yield
    finally:
        _chosen.reset(token)


def load_into_configs_store(load: Function, cls: type, *args: Any, **options: Any) -> Any:
    """Calls transformers' `load`. Weights that cannot be streamed are paged as they arrive."""
    store = None if internals.is_loading() else _chosen.get() or _configs_store()
    dtype = _configs_dtype()
    with _without_their_zero():
        if store is None:
            return load(cls, *args, **options)
        name = args[0] if args else options.get("pretrained_model_name_or_path")
        methods = checkpoint.quantizers_of(name, options)
        if not methods <= {*checkpoint.QUANTIZERS}:
            return load(cls, *args, **options)
        options["device_map"] = {"": "cpu"} if methods else None  # the store decides
        options.pop("disable_mmap", None)
        if dtype and not methods:
            options.pop("torch_dtype", None)
            options["dtype"] = dtype
        is_in_place = checkpoint.choose_in_place(None, store)
        with internals.loading_into(store, is_in_place), building_with(store):
            return load(cls, *args, **options)


@contextlib.contextmanager
def building_in_configs_store() -> Iterator[None]:
    """For a model with new weights, which ZeRO-3 would build in parts."""
    is_zero_3 = theirs.is_deepspeed_zero3_enabled()
    store = _configs_store() if is_zero_3 and not internals.is_loading() else None
    with _without_their_zero(), contextlib.ExitStack() as stack:
        if store:
            stack.enter_context(building_with(store, keeps_values=not global_rank()))
        yield


def _configs_store() -> Store | None:
    config = theirs.deepspeed_config() if running.is_standing_in else None
    return store_for(load_config(config)) if config else None


def _configs_dtype() -> torch.dtype | None:
    """ZeRO-3 builds a model in it whatever is asked for, and trainers count on that."""
    if not (running.is_standing_in and theirs.is_deepspeed_zero3_enabled()):
        return None
    config = load_config(theirs.deepspeed_config())
    return None if config.precision_is_auto else DTYPES[config.precision]


@contextlib.contextmanager
def _without_their_zero() -> Iterator[None]:
    """With ZeRO-3 in sight, transformers would read the whole checkpoint into RAM."""
    config = getattr(theirs, internals.LIVE_CONFIG) if running.is_standing_in else None
    if config:
        theirs.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        if config:
            setattr(theirs, internals.LIVE_CONFIG, config)


def _streaming(their_load: Function) -> Function:
    return lambda *args, **kwargs: load_into_configs_store(their_load, *args, **kwargs)


BY_NAME = Patch(
    "models that a trainer loads by name",
    "A wrapper on `from_pretrained`, which acts only while the trainer is being made",
    "They go to the store, where they would pass through RAM whole.",
    "From the first trainer with `hf.TrainerMixin`",
    module="transformers.modeling_utils",
    wraps={"PreTrainedModel.from_pretrained": _streaming},
)
