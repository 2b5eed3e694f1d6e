"""Elementwise operations and reductions on operands that do not fit in the pool."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from swapstore.paging import internals
from swapstore.paging.backing import TILE_BYTES, copy_limit
from swapstore.paging.operands import Call, map_tensors, run_on_copies, tensors_in
from swapstore.paging.tensor import PagedTensor, alias_like, is_paged, ordinary_copy, span_bytes

aten = torch.ops.aten

# In order, tile by tile, these draw the same numbers as they would for the whole tensor.
RANDOM_FILLS = {"aten::normal_", "aten::uniform_", "aten::random_"}
_NORMAL_BATCH = 16  # torch makes normal values 16 at a time, and otherwise for shorter tensors

_OTHER_ELEMENTWISE = {
    "aten::copy_",
    "aten::fill_",
    "aten::zero_",
    "aten::masked_fill_",
    "aten::_amp_foreach_non_finite_check_and_unscale_",
    "aten::_fused_adam_",
    "aten::_fused_adamw_",
    "aten::_fused_adagrad_",
    "aten::_fused_sgd_",
}
_FOREACH_REDUCTIONS = {"aten::_foreach_norm", "aten::_foreach_max", "aten::_foreach_powsum"}
_REDUCTIONS = {
    aten.linalg_vector_norm.default: torch.linalg.vector_norm,
    aten.sum.default: torch.sum,
    aten.sum.dim_IntList: torch.sum,
    aten.mean.default: torch.sum,
    aten.mean.dim: torch.sum,
    aten.amax.default: torch.amax,
    aten.amin.default: torch.amin,
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
    aten.any.default: torch.any,
    aten.all.default: torch.all,
}


def run_oversize(call: Call, paged: Sequence[PagedTensor]) -> Any:
    operator, name = call.operator, internals.name_of(call.operator)
    blocks = paged[0]._backing.blocks
    limit = copy_limit(blocks) + blocks.geometry.shard_size
    small = sum(map(span_bytes, paged)) <= TILE_BYTES
    if operator in _REDUCTIONS:
        return run_on_copies(call, paged, TILE_BYTES) if small else _reduce(call)
    if operator is aten._foreach_norm.Scalar:
        return [torch.linalg.vector_norm(call.args[0][0], *call.args[1:], **call.kwargs)]
    if operator is aten.equal.default:
        first, second = call.args
        if first.shape != second.shape:
            return False
        return all(_run_tile(tile, limit) for _, tile in _cut(call, first.shape, paged))
    if _is_elementwise(operator, name) or (name in RANDOM_FILLS and paged[0].is_contiguous()):
        return run_on_copies(call, paged, TILE_BYTES) if small else _map(call, paged, limit)
    return run_on_copies(call, paged, limit)


def _is_elementwise(operator: internals.Operator, name: str) -> bool:
    if name.startswith("aten::_foreach_"):
        return name not in _FOREACH_REDUCTIONS and "_mm" not in name
    if name in _OTHER_ELEMENTWISE or torch.Tag.pointwise in operator.tags:
        return True
    # In-place forms often lack the tag that their functional form has.
    functional = getattr(aten, name.removeprefix("aten::").removesuffix("_"), None)
    overloads = [getattr(functional, o) for o in functional.overloads()] if functional else []
    return name.endswith("_") and any(torch.Tag.pointwise in o.tags for o in overloads)


def _run_tile(call: Call, limit: int) -> Any:
    paged = [tensor for tensor in call.tensors() if is_paged(tensor)]
    return run_on_copies(call, paged, max(limit, 2 * TILE_BYTES * len(paged)))


def _map(call: Call, paged: Sequence[PagedTensor], limit: int) -> Any:
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in call.tensors()))
    written = call.written()
    if any(tensor.shape != shape and tensor.numel() != 1 for tensor in written) or _overlap(
        written, paged
    ):
        return run_on_copies(call, paged, limit)  # torch's own checks decide
    lead = max(paged, key=span_bytes)
    outputs: list[Tensor] = []
    for cut, tile in _cut(call, shape, paged):
        result = _run_tile(tile, limit)
        if written:
            continue
        for index, part in enumerate(tensors_in([result])):
            if index == len(outputs):
                outputs.append(_new_result(lead, shape, part.dtype))
            cut(outputs[index]).copy_(part)
    whole = iter(written or outputs)
    return map_tensors(lambda _: next(whole), result)


def _overlap(written: Sequence[Tensor], paged: Sequence[PagedTensor]) -> bool:
    """Whether a tile could read what an earlier tile has written."""
    return any(
        is_paged(target)
        and other._backing is target._backing
        and (other.stride(), other.storage_offset()) != (target.stride(), target.storage_offset())
        for target in written
        for other in paged
    )


def _new_result(lead: PagedTensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    same_layout = lead.shape == shape and internals.is_dense(lead)
    layout = torch.empty(shape, dtype=dtype, device="meta")
    if same_layout:
        layout = layout.as_strided(shape, lead.stride())
    if internals.in_backward() or internals.making_training_state():
        return alias_like(lead._backing.derive(layout.nbytes, "a result of", "results"), layout)
    return torch.empty_strided(shape, layout.stride(), dtype=dtype, device="cpu")


def _cut(call: Call, shape: torch.Size, paged: Sequence[PagedTensor]) -> Iterator[tuple[Any, Call]]:
    """Yields, for each tile, a function that cuts it from a tensor, and the call on it."""
    lead = max(paged, key=span_bytes)
    sized = [tensor for tensor in call.tensors() if tensor.numel() != 1]
    flat = internals.is_dense(lead) and all(
        tensor.shape == shape and tensor.stride() == lead.stride() for tensor in sized
    )
    strides = lead.expand(shape).stride()
    elements = TILE_BYTES // max(tensor.itemsize for tensor in paged)
    for index in _indices([shape.numel()] if flat else shape, [1] if flat else strides, elements):

        def cut(tensor: Tensor, index: tuple[slice, ...] = index) -> Tensor:
            if tensor.numel() == 1 and shape.numel() != 1:
                return tensor.reshape(1) if flat and tensor.dim() > 1 else tensor
            whole = tensor.as_strided([shape.numel()], [1]) if flat else tensor.expand(shape)
            return whole[index]

        yield cut, call.replacing(cut)


def _indices(
    shape: Sequence[int], strides: Sequence[int], most: int
) -> Iterator[tuple[slice, ...]]:
    """Boxes of about `most` elements, each as compact in memory as it can be."""
    cuts: list[list[slice]] = [[slice(None)] for _ in shape]
    inner = math.prod(shape)
    for dim in sorted(range(len(shape)), key=lambda dim: -strides[dim]):
        if inner <= most:
            break
        inner //= shape[dim]
        step = max(1, most // inner)
        starts = list(range(0, shape[dim], step))
        if inner == 1 and shape[dim] - starts[-1] < _NORMAL_BATCH:
            starts.pop()
        cuts[dim] = [slice(*ends) for ends in itertools.pairwise([*starts, shape[dim]])]
    return itertools.product(*cuts)


def _reduce(call: Call) -> Tensor:
    """Reduces each slice along the outermost dimension, and then the slices' results."""
    given = dict(zip(internals.argument_names(call.operator), call.args, strict=False))
    given |= call.kwargs
    tensor: PagedTensor = given["self"]
    dims = sorted(dim % tensor.dim() for dim in given.get("dim") or range(tensor.dim()))
    dtype = given.get("dtype") or tensor.dtype
    reduce: Any = _REDUCTIONS[call.operator]
    options = {name: given[name] for name in ("ord", "dtype") if given.get(name) is not None}
    sums = reduce in (torch.sum, torch.linalg.vector_norm)
    if sums and dtype in (torch.float16, torch.bfloat16):
        options["dtype"] = torch.float32  # round once, at the end

    outer = max(range(tensor.dim()), key=lambda dim: tensor.stride(dim) * (tensor.shape[dim] > 1))
    rows = max(1, TILE_BYTES // max(1, tensor.stride(outer) * tensor.itemsize))
    parts = [
        reduce(ordinary_copy(tile), dim=dims, keepdim=True, **options)
        for tile in tensor.split(rows, outer)  # type: ignore[no-untyped-call]
    ]
    result: Tensor = torch.cat(parts, outer)
    if outer in dims:
        options.pop("dtype", None)
        combine, options = (torch.sum, {}) if options.get("ord") == 0 else (reduce, options)
        result = combine(result, dim=outer, keepdim=True, **options)
    if internals.name_of(call.operator) == "aten::mean":
        result = result / math.prod(tensor.shape[dim] for dim in dims)
    if sums and dtype in (torch.float16, torch.bfloat16):
        result = result.to(dtype)
    return result if given.get("keepdim") else result.squeeze(dims)
