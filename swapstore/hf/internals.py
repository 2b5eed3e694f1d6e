"""Every hook into transformers' private loader, so that an upgrade has one file to check.

The loader still does the renaming, converting, casting, quantizing, tying and initialising. It is
handed `SavedTensor`s in place of mapped files, so its threads, which run ahead without bound, read
nothing. Each weight is read when its turn comes to be set on the model.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import modeling_utils  # noqa: F401 (it imports all that `LOADER` names)

from swapstore.distributed.launching import world_size
from swapstore.hf.quantizing import InTiles
from swapstore.paging import can_be_paged
from swapstore.paging.files.saved import SavedTensor, tensors_in
from swapstore.paging.models import page_parameters
from swapstore.patching import Function, Patch, install
from swapstore.store import Store

# Conversions that a `SavedTensor` can go through unread, and those that only wrap their tensors.
_JOINS = {"MergeModulelist", "Concatenate"}
_WRAPPERS = {"Bnb4bitDeserialize", "Bnb8bitDeserialize"}

LIVE_CONFIG = "_hf_deepspeed_config_weak_ref"  # in `transformers.integrations.deepspeed`


@dataclass
class _Load:
    store: Store
    in_place: Callable[[str], bool]  # for a file's path
    parameter_names: set[str] = field(default_factory=set)
    # What is about to be wrapped, by address. Holding the tensor keeps the address its own.
    wrapped: dict[int, tuple[Tensor, SavedTensor]] = field(default_factory=dict)

    def stream(self, saved: SavedTensor) -> Tensor:
        # Among several ranks it waits, so that sharding reads only this rank's rows.
        return saved.stream(self.store, lazily=world_size() > 1)


_one_at_a_time = threading.RLock()  # transformers changes global state as it loads
_load: ContextVar[_Load | None] = ContextVar("load", default=None)  # this thread's


def is_loading() -> bool:
    return _load.get() is not None


@contextlib.contextmanager
def loading_into(store: Store, in_place: Callable[[str], bool]) -> Iterator[None]:
    """Models that this thread loads go to the store. Other threads' loads are left alone."""
    install(LOADER)
    LOADER.require()
    thread, ours = threading.get_ident(), _Load(store, in_place)

    def page_at_once(module: nn.Module, name: str, parameter: Tensor) -> None:
        # `building` would wait for the other parts of a split tensor, which are never freed.
        if threading.get_ident() != thread:
            return
        whole = can_be_paged(parameter) and parameter.is_contiguous()
        read, saved = ours.wrapped.get(parameter.data_ptr() if whole else 0, (None, None))
        same = saved and read is not None and read.nbytes == parameter.nbytes
        location = saved.location() if saved and same else None
        named = [(f"{type(module).__name__}.{name}", parameter)]
        page_parameters(named, store, location if location and location.spans else None)

    with _one_at_a_time, register_module_parameter_registration_hook(page_at_once):
        token = _load.set(ours)
        try:
            yield
        finally:
            _load.reset(token)


def _reading_lazily(their_load: Function) -> Function:
    def load(model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kw: Any) -> Any:
        ours = _load.get() if state_dict is None else None
        if ours and all(str(file).endswith(".safetensors") for file in checkpoint_files):
            ours.parameter_names.update(dict(model.named_parameters(remove_duplicate=False)))
            state_dict = {}
            for file in map(str, checkpoint_files):
                state_dict |= tensors_in(file, ours.in_place(file))
        return their_load(model, state_dict, checkpoint_files, *args, **kw)

    return load


def _streaming(their_materialize: Function) -> Function:
    def materialize(transform: Any, *args: Any, **kwargs: Any) -> Any:
        collected = their_materialize(transform, *args, **kwargs)
        if not (ours := _load.get()):
            return collected
        ours.wrapped.clear()
        operations = {type(op).__name__ for op in getattr(transform, "operations", ())}
        is_kept = transform.quantization_operation is None
        if operations and operations <= _JOINS and is_kept:
            return collected
        # Other conversions split and transpose, which needs ordinary tensors. So do buffers.
        is_parameter = transform.target_patterns[0] in ours.parameter_names

        def fetch(value: Any) -> Any:
            if not isinstance(value, SavedTensor):
                return value
            if is_parameter and is_kept and not operations:
                return ours.stream(value)
            read = value.read()
            if operations and operations <= _WRAPPERS and is_kept and read.numel():
                ours.wrapped[read.data_ptr()] = read, value
            return read

        return {key: list(map(fetch, values)) for key, values in collected.items()}

    return materialize


def _converting(their_convert: Function) -> Function:
    def convert(transform: Any, *args: Any, **kwargs: Any) -> Any:
        if not (ours := _load.get()):
            return their_convert(transform, *args, **kwargs)
        with InTiles() if transform.quantization_operation else contextlib.nullcontext():
            converted = their_convert(transform, *args, **kwargs)
        for name, value in converted.items():
            if isinstance(value, SavedTensor):
                is_parameter = name in ours.parameter_names
                converted[name] = ours.stream(value) if is_parameter else value.read()
        return converted

    return convert


LOADER = Patch(
    "`hf.from_pretrained`",
    "Wrappers on transformers' loader, which act only inside that call",
    "Each weight is read into the store when its turn comes.",
    "From its first call",
    module="transformers",
    wraps={
        "modeling_utils.PreTrainedModel._load_pretrained_model": _reading_lazily,
        "core_model_loading.WeightTransform.materialize_tensors": _streaming,
        "core_model_loading.WeightRenaming.convert": _converting,
        "core_model_loading.WeightConverter.convert": _converting,
    },
    way_round=", or load with transformers and call swapstore.offload",
)
