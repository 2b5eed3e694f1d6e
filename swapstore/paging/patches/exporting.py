"""Lets safetensors and transformers save paged tensors, without holding them all in RAM.

The hooks go on the libraries, not on the model: PEFT and others wrap a model after it is paged, and
a hook on the model would travel into its pickles. Calls with no paged tensors pass straight on.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from swapstore.paging.access import paged_zeros
from swapstore.paging.files import tensorfile
from swapstore.paging.layouts import span_bytes
from swapstore.paging.ops.addresses import only_comparing
from swapstore.paging.ops.operands import map_tensors, tensors_in
from swapstore.paging.patches.guards import holds_paged
from swapstore.paging.tensor import can_be_paged, is_paged, page_copy
from swapstore.patching import Function, Patch


class _Unread(dict[str, Tensor]):
    """Tensors on their way to the writer, in place of the pointers that safetensors collects."""


def _deferring(flatten: Function) -> Function:
    def defer(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(tensors, Mapping) and holds_paged(tensors)):
            return flatten(tensors, *args, **kwargs)
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor) or tensor.is_sparse:
                raise ValueError(f"safetensors saves only dense tensors, and `{name}` is not one.")
        library = sys.modules["safetensors.torch"]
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
    def serialize(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if isinstance(tensors, _Unread) else theirs)(tensors, *args, **kwargs)

    return serialize


def _exporting_if_paged(function: Function) -> Function:
    def export(*args: Any, **kwargs: Any) -> Any:
        with _exporting() if holds_paged(args, kwargs) else contextlib.nullcontext():
            return function(*args, **kwargs)

    return export


@contextlib.contextmanager
def _exporting() -> Iterator[None]:
    token = only_comparing.set(True)
    try:
        with _PagedResults():
            yield
    finally:
        only_comparing.reset(token)


class _PagedResults(TorchFunctionMode):
    """Pages what is computed from paged tensors: transformers converts all before it writes."""

    def __torch_function__(
        self,
        function: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is Tensor.contiguous and len(args) == 1 and not kwargs and _is_strided(args[0]):
            layout = torch.empty(args[0].shape, dtype=args[0].dtype, device="meta")
            return paged_zeros(args[0], layout).copy_(args[0])  # half of a layer's experts, say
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


def _is_strided(tensor: Tensor) -> bool:
    return is_paged(tensor) and not (tensor.is_contiguous() or tensor.requires_grad)


_FLATTEN = "_flatten|_flatten_as_ptr"
PATCHES = (
    Patch(
        "saving with safetensors",
        "Wrappers on what `save`, `save_file` and `save_model` call",  # others have imported those
        "They stream paged tensors, which have no address.",
        module="safetensors.torch",
        wraps={
            _FLATTEN: _deferring,
            "_remove_duplicate_names": _exporting_if_paged,
            "serialize": functools.partial(_streaming, tensorfile.to_bytes),
            "serialize_file": functools.partial(_streaming, tensorfile.write_file),
        },
        needs=["_find_shared_tensors"],
        refuses={f"save|save_file|save_model|_find_shared_tensors|{_FLATTEN}": holds_paged},
    ),
    Patch(
        "transformers' `save_pretrained`",
        "A wrapper",
        "Weights that it converts are paged, and tied ones are found without addresses.",
        module="transformers.modeling_utils",
        wraps={"PreTrainedModel.save_pretrained": _exporting_if_paged},
    ),
)
