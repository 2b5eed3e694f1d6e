"""Linear and embedding layers whose weight is larger than the pool, a tile of rows at a time.

These are caught above autograd. Dispatch would never see the operation that makes the weight's
gradient, which would then be made whole, in RAM.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swapstore import internals
from swapstore.errors import BudgetError
from swapstore.paging.gradients import gradient_dtype
from swapstore.paging.ops.experts import slice_of
from swapstore.paging.ops.operands import Args, Kwargs
from swapstore.paging.ops.tiled.rows import has_rows, look_up, read_rows, row_tiles, write_rows
from swapstore.paging.tensor import PagedTensor, alias, is_paged
from swapstore.sizes import MIB
from swapstore.store.budget import with_staging


def zero_gradient(weight: PagedTensor) -> PagedTensor:
    layout = torch.empty(weight.shape, dtype=gradient_dtype(weight), device="meta")
    if torch.is_grad_enabled():
        both = weight._storage.nbytes * (1 + layout.itemsize / weight.itemsize)
        enough = with_staging(int(both)) // MIB + 2  # the weight and its gradient
        raise BudgetError(
            f"{weight._storage.name} is larger than the pool, and its tiled gradient cannot "
            "be differentiated again (create_graph=True). "
            f"Raise host_memory to at least {enough}MiB."
        )
    storage = weight._storage.derive(layout.nbytes, "the gradient of", "gradients", recurs=True)
    return alias(storage, layout.dtype, weight.shape, weight.stride())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: PagedTensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        inputs = inputs.detach()  # or autocast could cache a cast that has no history
        output = None
        for first, end in row_tiles(weight):
            part_bias = None if bias is None else bias[first:end]
            part = F.linear(inputs, read_rows(weight, first, end), part_bias)
            if output is None:
                output = part.new_empty((*part.shape[:-1], len(weight)))
            output[..., first:end] = part
        assert output is not None
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        dtype = upstream.dtype  # under autocast, lower than the weight's
        upstream = upstream.reshape(-1, len(weight))
        flat_inputs = inputs.reshape(-1, weight.shape[1]).to(dtype)
        total = torch.promote_types(dtype, torch.float32)
        gradient = zero_gradient(weight) if for_weight or torch.is_grad_enabled() else None
        input_gradient = torch.zeros_like(flat_inputs, dtype=total) if for_inputs else None
        for first, end in row_tiles(weight):
            part = upstream[:, first:end]
            if input_gradient is not None:
                input_gradient += part @ read_rows(weight, first, end).to(dtype).conj()
            if gradient is not None:
                write_rows(gradient, first, part.t() @ flat_inputs.conj())
        if input_gradient is not None:
            input_gradient = input_gradient.to(dtype).view(inputs.shape)
        return input_gradient, gradient, upstream.sum(0) if for_bias else None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, weight: PagedTensor, padding: int, by_frequency: bool, sparse: bool
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight, ctx.options = weight, (padding, by_frequency, sparse)
        return look_up(weight, ids)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        (ids,), weight = ctx.saved_tensors, ctx.weight
        padding, by_frequency, sparse = ctx.options
        backward = torch.ops.aten.embedding_backward
        if sparse:
            gradient = backward(upstream, ids, len(weight), padding, by_frequency, True)
            return None, gradient, None, None, None
        gradient = zero_gradient(weight)
        for first, end in row_tiles(weight):
            here = (ids >= first) & (ids < end) & (ids != padding)
            if here.any():
                rows = backward(
                    upstream[here], ids[here] - first, end - first, -1, by_frequency, False
                )
                write_rows(gradient, first, rows)
        return None, gradient, None, None, None


def _needs_tiles(weight: Tensor) -> bool:
    if not (is_paged(weight) and weight._storage.oversize and has_rows(weight)):
        return False
    if slice_of(weight) is not None:
        return False
    # `torch.func` cannot go through tiles, so the layer is left to raise its BudgetError.
    return not internals.in_function_transform()


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not _needs_tiles(weight) or (bias is not None and bias.shape != weight.shape[:1]):
        return F.linear(input, weight, bias)
    return _Linear.apply(input, weight, bias)  # type: ignore[no-untyped-call]


def _product(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    """`matmul`, which tiles `hidden @ weight.T`, as a tied output head is often written."""
    if len(args) == 2 and not kwargs and all(isinstance(value, Tensor) for value in args):
        inputs, transposed = args
        if inputs.dim() and transposed.dim() == 2 and _needs_tiles(transposed.t()):
            return _linear(inputs, transposed.t())
    return function(*args, **kwargs)


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    usual = max_norm is None and input.dtype in (torch.int32, torch.int64)
    if not (_needs_tiles(weight) and usual and -len(weight) <= (padding_idx or 0) < len(weight)):
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        return F.embedding(input, weight, *options)
    padding = -1 if padding_idx is None else padding_idx % len(weight)
    return _Embedding.apply(input, weight, padding, scale_grad_by_freq, sparse)  # type: ignore[no-untyped-call]


_TILED: dict[object, Callable[..., Any]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    **{f: functools.partial(_product, f) for f in (torch.matmul, Tensor.matmul, Tensor.__matmul__)},
}
# These call layers themselves (backward does, to recompute a checkpoint), which must still tile.
_CALLERS = {torch.autograd.grad, torch.autograd.backward, F.multi_head_attention_forward}
_redispatch = getattr(torch.overrides, "redispatch_function", None)  # new in recent torch


def torch_function(function: Any, types: object, args: Args, kwargs: Kwargs) -> Any:
    if function in _CALLERS and _redispatch:
        return _redispatch(function, types, args, kwargs)
    with internals.below_torch_function():
        return _TILED.get(function, function)(*args, **kwargs)
