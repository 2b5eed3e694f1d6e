"""Every hook into transformers' private loader, so that an upgrade has one file to check.

The loader still does the renaming, converting, casting, tying and initialising. It is handed
`SavedTensor`s in place of mapped files, so its threads, which run ahead without bound, read
nothing. Each weight is read when its turn comes to be set on the model.
"""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import core_model_loading

from swapstore.distributed.launching import world_size
from swapstore.errors import ConfigError
from swapstore.paging.files.saved import SavedTensor, tensors_in
from swapstore.paging.models import page_parameters
from swapstore.store import Store

_patching = threading.RLock()


@contextlib.contextmanager
def loading_into(store: Store) -> Iterator[None]:
    """Models that this thread loads go to the store. Other threads' loads are left alone."""
    thread = threading.get_ident()
    parameter_names: set[str] = set()

    def load(
        model: nn.Module, state_dict: Any, checkpoint_files: Any, *args: Any, **kw: Any
    ) -> Any:
        ours = threading.get_ident() == thread and state_dict is None
        if ours and all(str(file).endswith(".safetensors") for file in checkpoint_files):
            parameter_names.update(dict(model.named_parameters(remove_duplicate=False)))
            state_dict = {}
            for file in checkpoint_files:
                state_dict |= tensors_in(str(file))
        return their_load(model, state_dict, checkpoint_files, *args, **kw)

    def materialize(transform: Any) -> Any:
        # Conversions stack, split and transpose, which needs ordinary tensors. So do buffers.
        renaming = isinstance(transform, core_model_loading.WeightRenaming)
        streams = renaming and transform.target_patterns[0] in parameter_names

        def fetch(value: Any) -> Any:
            if not isinstance(value, SavedTensor):
                return value
            # Among several ranks it waits, so that sharding reads only this rank's rows.
            return value.stream(store, lazily=world_size() > 1) if streams else value.read()

        collected = their_materialize(transform)
        return {key: list(map(fetch, values)) for key, values in collected.items()}

    def page_at_once(module: nn.Module, name: str, parameter: Tensor) -> None:
        # `building` would wait for the other parts of a split tensor, which are never freed.
        if threading.get_ident() == thread:
            page_parameters([(f"{type(module).__name__}.{name}", parameter)], store)

    models, transforms = transformers.PreTrainedModel, core_model_loading.WeightTransform
    with _patching:
        their_load = _private(models, "_load_pretrained_model")
        their_materialize = _private(transforms, "materialize_tensors")
        with (
            _replacing(models, "_load_pretrained_model", staticmethod(load)),
            _replacing(transforms, "materialize_tensors", materialize),
            register_module_parameter_registration_hook(page_at_once),
        ):
            yield


def _private(owner: type, name: str) -> Any:
    if not hasattr(owner, name):
        raise ConfigError(
            f"swapstore cannot stream weights with transformers {transformers.__version__}, which "
            f"has no {owner.__name__}.{name}. Load with transformers and call swapstore.offload."
        )
    return getattr(owner, name)


@contextlib.contextmanager
def _replacing(owner: type, name: str, replacement: object) -> Iterator[None]:
    original = inspect.getattr_static(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
