"""Wrappers on the parts of torch that trace a model, or wrap its weights in a class of their own.

Without one of them, torch raises an error of its own, which says less.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from swapstore import internals
from swapstore.errors import SwapError
from swapstore.paging.tensor import is_paged, is_resident
from swapstore.patching import Function, Patch

# The names of the paged tensors that the compiler has met in the frame that it is tracing.
_met: ContextVar[list[str]] = ContextVar("met")


def _noting_paged(make_opaque: Function) -> Function:
    def note(builder: object, value: object) -> Any:
        if is_paged(value):
            _met.get([]).append(value._storage.name)
        return make_opaque(builder, value)

    return note


def _explaining_graph_breaks(trace: Function) -> Function:
    """Names the paged tensor behind a graph break, where eager mode is no way out."""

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
    """Wraps NaNs in place of a paged weight. torch computes with the original anyway."""

    def make(cls: type, orig_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_paged(weight := orig_weight):
            nan = torch.full((), torch.nan, dtype=weight.dtype, device=weight.device)
            orig_weight = nan.expand(weight.shape).requires_grad_(weight.requires_grad)
        return new(cls, orig_weight, *args, **kwargs)

    return make


PATCHES = (
    Patch(
        "whole-graph compilation",
        "Wrappers on the compiler's entry points and on its builder of variables",
        "A graph break that is an error then names the paged tensor.",
        module="torch._dynamo",
        wraps={
            "convert_frame.CatchErrorsWrapper.__call__": _explaining_graph_breaks,
            "convert_frame._fullgraph_capture_frame": _explaining_graph_breaks,
            "variables.builder.VariableBuilder.wrap_user_defined": _noting_paged,
        },
        optional=True,
    ),
    Patch(
        "ONNX export",
        "A wrapper that refuses paged weights",
        "It reads weights by their addresses.",
        module="torch.onnx",
        wraps={"export": _refusing_paged_weights},
    ),
    Patch(
        "per-sample gradients",
        "A wrapper on the constructor of `ExpandedWeight`",
        "torch cannot give a paged tensor another class.",
        module="torch.nn.utils._expanded_weights",
        wraps={"expanded_weights_impl.ExpandedWeight.__new__": _on_a_placeholder},
    ),
)
