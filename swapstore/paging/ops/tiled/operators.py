"""Runs operations whose operands do not fit in the pool: in tiles, or on copies of a few bytes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from swapstore import internals
from swapstore.paging.layouts import TILE_BYTES, Tile, byte_range, is_dense, span_bytes, tiles_of
from swapstore.paging.ops.operands import Call, map_tensors, run_on_copies, tensors_in
from swapstore.paging.ops.tiled.joins import JOINS, join
from swapstore.paging.ops.tiled.reductions import REDUCTIONS, reduce_in_tiles
from swapstore.paging.ops.tiled.rows import run_by_rows
from swapstore.paging.storage import PagedStorage, copy_limit
from swapstore.paging.tensor import PagedTensor, alias_like, is_paged

aten = torch.ops.aten

# In order, tile by tile, these draw the same numbers as they would for the whole tensor.
RANDOM_FILLS = {"aten::normal_", "aten::uniform_", "aten::random_"}

_OTHER_ELEMENTWISE = {
    "aten::copy_",
    "aten::fill_",
    "aten::zero_",
    "aten::masked_fill",
    "aten::masked_fill_",
    "aten::_amp_foreach_non_finite_check_and_unscale_",
    "aten::_fused_adam_",
    "aten::_fused_adamw_",
    "aten::_fused_adagrad_",
    "aten::_fused_sgd_",
}
_FOREACH_REDUCTIONS = {"aten::_foreach_norm", "aten::_foreach_max", "aten::_foreach_powsum"}
_COMPARISONS = (aten.equal.default, aten.allclose.default)


def run_oversize(call: Call, paged: Sequence[PagedTensor]) -> Any:
    operator, name = call.operator, internals.name_of(call.operator)
    blocks = paged[0]._storage.blocks
    limit = copy_limit(blocks) + blocks.geometry.request_size
    if _stretch(paged) <= TILE_BYTES and _can_tile(call, name, paged):
        return run_on_copies(call, paged, TILE_BYTES)
    if operator in REDUCTIONS:
        return reduce_in_tiles(call)
    if name in _FOREACH_REDUCTIONS and not call.writes:
        (tensor,), *options = call.args
        return [_reduce_item(name, tensor, *options, **call.kwargs)]
    if operator is aten.equal.default and call.args[0].shape != call.args[1].shape:
        return False
    if operator in _COMPARISONS:
        return all(_run_tile(part) for _, part in _cut(call, _shape_of(call), paged))
    if _can_tile(call, name, paged):
        return _map(call, paged, limit)
    if _stretch(paged) > limit and operator in JOINS:
        return join(call)
    if _stretch(paged) > limit and (result := run_by_rows(call)) is not NotImplemented:
        return result
    return _run_compact(call, paged, limit)


def _can_tile(call: Call, name: str, paged: Sequence[PagedTensor]) -> bool:
    operator = call.operator
    if any(tensor.layout != torch.strided for tensor in call.tensors()):
        return False
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return name in RANDOM_FILLS and paged[0].is_contiguous()
    if operator in REDUCTIONS or operator in _COMPARISONS or name in _OTHER_ELEMENTWISE:
        return True
    if name.startswith("aten::_foreach_"):
        return not call.writes if name in _FOREACH_REDUCTIONS else "_mm" not in name
    if torch.Tag.pointwise in operator.tags:
        return True
    # In-place forms often lack the tag that their functional form has.
    functional = getattr(aten, name.removeprefix("aten::").removesuffix("_"), None)
    overloads = [getattr(functional, o) for o in functional.overloads()] if functional else []
    return name.endswith("_") and any(torch.Tag.pointwise in o.tags for o in overloads)


def _reduce_item(name: str, tensor: Tensor, ord: float = 2, dtype: Any = None) -> Any:
    if name == "aten::_foreach_max":
        return tensor.max()
    norm = torch.linalg.vector_norm(tensor, ord, dtype=dtype)
    return norm**ord if name == "aten::_foreach_powsum" and ord else norm


def _stretch(paged: Sequence[PagedTensor]) -> int:
    """The bytes that `run_on_copies` would copy."""
    ends: dict[PagedStorage, list[int]] = {}
    for tensor in paged:
        ends.setdefault(tensor._storage, []).extend(byte_range(tensor))
    return sum(max(places) - min(places) for places in ends.values())


def _run_tile(call: Call) -> Any:
    paged = [tensor for tensor in call.tensors() if is_paged(tensor)]
    limit = 2 * TILE_BYTES * len(paged)
    return _run_compact(call, paged, limit)


def _run_compact(call: Call, paged: Sequence[PagedTensor], limit: int) -> Any:
    """Runs it whole. Operands with few elements, but far apart, are gathered first."""
    # What a random fill draws depends on the strides.
    seeded = torch.Tag.nondeterministic_seeded in call.operator.tags
    if _stretch(paged) <= limit or seeded or sum(tensor.nbytes for tensor in paged) > limit:
        return run_on_copies(call, paged, limit)
    copies = {id(t): torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in paged}
    for tensor in paged:
        gather = Call(aten.copy_.default, (copies[id(tensor)], tensor), {}, [(0, "self")])
        _map(gather, [tensor], limit)
    operator, args, kwargs, *_ = call.replacing(lambda tensor: copies.get(id(tensor), tensor))
    result = operator(*args, **kwargs)
    written = {id(copies[id(t)]): t.copy_(copies[id(t)]) for t in call.written() if is_paged(t)}
    return map_tensors(lambda output: written.get(id(output), output), result)


def _shape_of(call: Call) -> torch.Size:
    out = call.kwargs.get("out")
    shapes = [tensor.shape for tensor in call.tensors() if tensor is not out or tensor.numel()]
    shape: torch.Size = torch.broadcast_shapes(*shapes)
    return shape


def _map(call: Call, paged: Sequence[PagedTensor], limit: int) -> Any:
    shape, written = _shape_of(call), call.written()
    out = call.kwargs.get("out")
    if isinstance(out, Tensor) and not (is_paged(out) or out.numel()):
        out.resize_(shape)
    # The flag that AMP's operators set is not one of their elementwise operands.
    targets = [tensor for i, tensor in enumerate(written) if not i or tensor.numel() != 1]
    if any(t.shape != shape or _repeats(t) for t in targets) or _overlap(written, paged):
        return _run_compact(call, paged, limit)  # torch's own checks decide
    outputs: list[Tensor] = []
    for cut, tile in _cut(call, shape, paged):
        result = _run_tile(tile)
        if written:
            continue
        for index, part in enumerate(tensors_in([result])):
            if index == len(outputs):
                outputs.append(_new_result(call, shape, part.dtype))
            cut(outputs[index]).copy_(part)
    whole = iter(written or outputs)
    return map_tensors(lambda _: next(whole), result)


def _repeats(tensor: Tensor) -> bool:
    return any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _overlap(written: Sequence[Tensor], paged: Sequence[PagedTensor]) -> bool:
    """Whether a tile could read what an earlier tile has written."""

    def place(tensor: Tensor) -> object:
        return tensor.shape, tensor.stride(), byte_range(tensor)

    return any(
        is_paged(target)
        and other._storage is target._storage
        and place(other) != place(target)
        and _stretch([target, other]) < span_bytes(target) + span_bytes(other)
        for target in written
        for other in paged
    )


def _new_result(call: Call, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """An empty result, laid out as torch would: like the first operand that is not broadcast."""
    whole = [t for t in call.tensors() if t.shape == shape and not _repeats(t)]
    layout = torch.empty(shape, dtype=dtype, device="meta")
    if whole:
        order = sorted(range(len(shape)), key=lambda dim: -whole[0].stride()[dim])
        layout = torch.empty_permuted(shape, order, dtype=dtype, device="meta")
    storage = next(filter(is_paged, call.tensors()))._storage
    if internals.in_backward() or internals.making_training_state():
        return alias_like(storage.derive(layout.nbytes, "a result of", "results"), layout)
    return torch.empty_strided(shape, layout.stride(), dtype=dtype, device=storage.device)


def _cut(
    call: Call, shape: torch.Size, paged: Sequence[PagedTensor]
) -> Iterator[tuple[Callable[[Tensor], Tensor], Call]]:
    """Yields, for each tile, a function that cuts it from a tensor, and the call on it."""
    lead = max(
        [t for t in call.written() if is_paged(t) and t.shape == shape] or paged, key=span_bytes
    )
    sized = [tensor for tensor in call.tensors() if tensor.numel() != 1]
    flat = is_dense(lead) and all(
        tensor.shape == shape and tensor.stride() == lead.stride() for tensor in sized
    )

    def spread(tensor: Tensor) -> Tensor:
        return tensor.as_strided([shape.numel()], [1]) if flat else tensor.expand(shape)

    for tile in tiles_of(spread(lead), max(tensor.itemsize for tensor in paged)):

        def cut(tensor: Tensor, tile: Tile = tile) -> Tensor:
            if tensor.numel() == 1 and shape.numel() != 1:
                return tensor.reshape(1) if flat and tensor.dim() > 1 else tensor
            return spread(tensor)[tile]

        yield cut, call.replacing(cut)
