"""Wrappers on the parts of torch that trace a model, or wrap its weights in a class of their own.

These modules are slow to import, so each is wrapped only once something else has imported it. A
name that another version of torch lacks is skipped, which leaves torch's own error.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from swapstore import internals
from swapstore.errors import SwapError
from swapstore.paging.tensor import is_paged, is_resident

Function = Callable[..., Any]

# The names of the paged tensors that the compiler has met in the frame that it is tracing.
_met: ContextVar[list[str]] = ContextVar("met")


@functools.cache
def hook_tracers() -> None:
    sys.meta_path.insert(0, _WrappingFinder())
    for name in _WRAPPERS.keys() & sys.modules.keys():
        _wrap(sys.modules[name])


class _WrappingFinder:
    """An import hook that calls `_wrap` on the modules of `_WRAPPERS`, once they have run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _WRAPPERS or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            _wrap(module)

        loader.exec_module = execute_and_wrap
        return spec


def _wrap(module: ModuleType) -> None:
    for path, wrapper in _WRAPPERS.get(module.__name__, {}).items():
        cls, _, name = path.rpartition(".")
        owner = getattr(module, cls, None) if cls else module
        if function := getattr(owner, name, None):
            setattr(owner, name, functools.wraps(function)(wrapper(function)))


def _noting_paged(make_opaque: Function) -> Function:
    def note(builder: object, value: object) -> Any:
        if is_paged(value):
            _met.get([]).append(value._storage.name)
        return make_opaque(builder, value)

    return note


def _explaining_graph_breaks(trace: Function) -> Function:
    """The compiler raises a graph break only where it may not fall back to eager mode."""

    def explain(*args: Any, **kwargs: Any) -> Any:
        names: list[str] = []
        token = _met.set(names)
        try:
            return trace(*args, **kwargs)
        except internals.graph_break_errors() as error:
            if not names:
                raise
            raise SwapError(
                f"{names[-1]} is paged, so it cannot be part of a whole graph, which "
                "fullgraph=True, strict export, torch.cond, while_loop, scan and flex_attention "
                "need. Use a `.clone()` of it made beforehand, which passes gradients on; or leave "
                "out fullgraph=True or strict=True; or call swapstore.materialize on the model."
            ) from error
        finally:
            _met.reset(token)

    return explain


def _refusing_paged_weights(export: Function) -> Function:
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        has_weights = isinstance(model, torch.nn.Module | torch.export.ExportedProgram)
        # Only the older exporter can do without reading them.
        if has_weights and (kwargs.get("export_params", True) or kwargs.get("dynamo", True)):
            for name, weight in model.named_parameters():
                if is_paged(weight) and not is_resident(weight):
                    raise SwapError(
                        f"{name} is paged, and ONNX export reads weights by their addresses. "
                        "Call swapstore.materialize on the model first."
                    )
        return export(model, *args, **kwargs)

    return checked


def _on_a_placeholder(new: Function) -> Function:
    """torch cannot give a paged tensor another class. It computes with the original anyway."""

    def make(cls: type, orig_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_paged(weight := orig_weight):
            nan = torch.full((), torch.nan, dtype=weight.dtype, device=weight.device)
            orig_weight = nan.expand(weight.shape).requires_grad_(weight.requires_grad)
        return new(cls, orig_weight, *args, **kwargs)

    return make


_WRAPPERS: dict[str, dict[str, Callable[[Function], Function]]] = {
    "torch._dynamo.convert_frame": {
        "CatchErrorsWrapper.__call__": _explaining_graph_breaks,
        "_fullgraph_capture_frame": _explaining_graph_breaks,
    },
    "torch._dynamo.variables.builder": {"VariableBuilder.wrap_user_defined": _noting_paged},
    "torch.nn.utils._expanded_weights.expanded_weights_impl": {
        "ExpandedWeight.__new__": _on_a_placeholder
    },
    "torch.onnx": {"export": _refusing_paged_weights},
}
