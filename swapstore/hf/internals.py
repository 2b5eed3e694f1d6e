"""Every hook into transformers' private loader, so that an upgrade has one file to check.

The loader still does the renaming, converting, casting, tying and initialising. It is handed
`SavedTensor`s in place of mapped files, so its threads, which run ahead without bound, read
nothing. Each weight is read when its turn comes to be set on the model.
"""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import modeling_utils  # noqa: F401 (it imports all that `LOADER` names)

from swapstore.distributed.launching import world_size
from swapstore.paging.files.saved import SavedTensor, tensors_in
from swapstore.paging.models import page_parameters
from swapstore.patching import Function, Patch, install
from swapstore.store import Store

_one_at_a_time = threading.RLock()  # transformers changes global state as it loads
# The store that this thread is loading into, and the names of the model's parameters.
_load: ContextVar[tuple[Store, set[str]] | None] = ContextVar("load", default=None)


@contextlib.contextmanager
def loading_into(store: Store) -> Iterator[None]:
    """Models that this thread loads go to the store. Other threads' loads are left alone."""
    install(LOADER)
    LOADER.require()
    thread = threading.get_ident()

    def page_at_once(module: nn.Module, name: str, parameter: Tensor) -> None:
        # `building` would wait for the other parts of a split tensor, which are never freed.
        if threading.get_ident() == thread:
            page_parameters([(f"{type(module).__name__}.{name}", parameter)], store)

    with _one_at_a_time, register_module_parameter_registration_hook(page_at_once):
        token = _load.set((store, set()))
        try:
            yield
        finally:
            _load.reset(token)


def _reading_lazily(their_load: Function) -> Function:
    def load(model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kw: Any) -> Any:
        ours = _load.get() if state_dict is None else None
        if ours and all(str(file).endswith(".safetensors") for file in checkpoint_files):
            ours[1].update(dict(model.named_parameters(remove_duplicate=False)))
            state_dict = {}
            for file in checkpoint_files:
                state_dict |= tensors_in(str(file))
        return their_load(model, state_dict, checkpoint_files, *args, **kw)

    return load


def _streaming(their_materialize: Function) -> Function:
    def materialize(transform: Any, *args: Any, **kwargs: Any) -> Any:
        from transformers.core_model_loading import WeightRenaming

        collected = their_materialize(transform, *args, **kwargs)
        if not (ours := _load.get()):
            return collected
        store, parameter_names = ours
        # Conversions stack, split and transpose, which needs ordinary tensors. So do buffers.
        renaming = isinstance(transform, WeightRenaming)
        streams = renaming and transform.target_patterns[0] in parameter_names

        def fetch(value: Any) -> Any:
            if not isinstance(value, SavedTensor):
                return value
            # Among several ranks it waits, so that sharding reads only this rank's rows.
            return value.stream(store, lazily=world_size() > 1) if streams else value.read()

        return {key: list(map(fetch, values)) for key, values in collected.items()}

    return materialize


LOADER = Patch(
    "`hf.from_pretrained`",
    "Wrappers on transformers' loader, which act only inside that call",
    "Each weight is read into the store when its turn comes.",
    "From its first call",
    module="transformers",
    wraps={
        "modeling_utils.PreTrainedModel._load_pretrained_model": _reading_lazily,
        "core_model_loading.WeightTransform.materialize_tensors": _streaming,
    },
    needs=["core_model_loading.WeightRenaming"],
    way_round=", or load with transformers and call swapstore.offload",
)
