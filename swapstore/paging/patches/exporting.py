"""Lets safetensors and transformers save paged tensors, without holding them all in RAM.

The hooks go on the libraries, not on the model: PEFT and others wrap a model after it is paged, and
a hook on the model would travel into its pickles. Calls with no paged tensors pass straight on.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from swapstore.paging.files import tensorfile
from swapstore.paging.layouts import span_bytes
from swapstore.paging.ops.addresses import only_comparing
from swapstore.paging.ops.operands import map_tensors, tensors_in
from swapstore.paging.tensor import can_be_paged, is_paged, page_copy

Function = Callable[..., Any]


def hook_libraries() -> None:
    """Cheap to repeat. There is no transformers model to save until transformers is imported."""
    _hook_safetensors()
    if models := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        _hook_transformers(models)


@functools.cache
def _hook_transformers(models: Any) -> None:
    models.save_pretrained = _exporting_if_paged(models.save_pretrained)


@functools.cache
def _hook_safetensors() -> None:
    """Hooks what `save_file` calls, since other modules have imported `save_file` itself already.

    Should these names change, saving ends at `data_ptr()`, whose error says what to do.
    """
    try:
        library: Any = importlib.import_module("safetensors.torch")
    except ImportError:
        return
    hooks: dict[str, Callable[[Function], Function]] = {
        "_flatten": functools.partial(_deferring, library),
        "_flatten_as_ptr": functools.partial(_deferring, library),
        "_remove_duplicate_names": _exporting_if_paged,
        "serialize": functools.partial(_streaming, tensorfile.to_bytes),
        "serialize_file": functools.partial(_streaming, tensorfile.write_file),
    }
    if hasattr(library, "serialize_file") and hasattr(library, "_find_shared_tensors"):
        for name in hooks.keys() & vars(library).keys():
            setattr(library, name, hooks[name](getattr(library, name)))


class _Unread(dict[str, Tensor]):
    """Tensors on their way to the writer, in place of the pointers that safetensors collects."""


def _deferring(library: Any, flatten: Function) -> Function:
    @functools.wraps(flatten)
    def defer(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if not _holds_paged(tensors):
            return flatten(tensors, *args, **kwargs)
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor) or tensor.is_sparse:
                raise ValueError(f"safetensors saves only dense tensors, and `{name}` is not one.")
        with _exporting():
            shared = [names for names in library._find_shared_tensors(tensors) if len(names) > 1]
        if shared:
            raise RuntimeError(
                f"Some tensors share memory, which safetensors cannot record: {shared}. "
                "Use safetensors.torch.save_model."
            )
        return _Unread(tensors)

    return defer


def _streaming(ours: Function, theirs: Function) -> Function:
    @functools.wraps(theirs)
    def serialize(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if isinstance(tensors, _Unread) else theirs)(tensors, *args, **kwargs)

    return serialize


def _exporting_if_paged(function: Function) -> Function:
    @functools.wraps(function)
    def export(*args: Any, **kwargs: Any) -> Any:
        paged = any(map(_holds_paged, (*args, *kwargs.values())))
        with _exporting() if paged else contextlib.nullcontext():
            return function(*args, **kwargs)

    return export


def _holds_paged(value: object) -> bool:
    if isinstance(value, nn.Module):
        return any(map(is_paged, value.parameters()))
    return isinstance(value, Mapping) and any(map(is_paged, value.values()))


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    token = only_comparing.set(True)
    try:
        with _PagedResults():
            yield
    finally:
        only_comparing.reset(token)


class _PagedResults(TorchFunctionMode):
    """transformers splits, transposes and packs all the weights before it writes the first."""

    def __torch_function__(
        self,
        function: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        operands = tensors_in((*args, *(kwargs or {}).values()))
        source = next(filter(is_paged, operands), None)
        if source is None:
            return result

        def page(tensor: Tensor) -> Tensor:
            given = any(tensor is operand for operand in operands)
            if given or tensor.requires_grad or not tensor.dim() or not can_be_paged(tensor):
                return tensor
            storage = source._storage.derive(span_bytes(tensor), device=tensor.device)
            return page_copy(tensor, storage)

        return map_tensors(page, result)
