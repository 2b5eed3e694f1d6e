"""Reductions of a tensor that does not fit in the pool: each tile's, and then their results'."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from swapstore import internals
from swapstore.paging.layouts import Tile, cuts_of
from swapstore.paging.ops.operands import Call
from swapstore.paging.tensor import PagedTensor, ordinary_copy

aten = torch.ops.aten

_SUMS = {aten.sum.default, aten.sum.dim_IntList}
_MEANS = {aten.mean.default, aten.mean.dim}
_SPREADS = {aten.var.correction, aten.std.correction}
_NORM = aten.linalg_vector_norm.default
# Reducing the tiles' results in the same way gives the whole tensor's.
_SELECTIONS: dict[object, Callable[..., Tensor]] = {
    **dict.fromkeys((aten.amax.default, aten.max.default), torch.amax),
    **dict.fromkeys((aten.amin.default, aten.min.default), torch.amin),
    **dict.fromkeys((aten.any.default, aten.any.dim), torch.any),
    **dict.fromkeys((aten.all.default, aten.all.dim), torch.all),
}
REDUCTIONS = {*_SUMS, *_MEANS, *_SPREADS, _NORM, *_SELECTIONS}


def reduce_in_tiles(call: Call) -> Tensor:
    operator = call.operator
    given = dict(zip(internals.argument_names(operator), call.args, strict=False)) | call.kwargs
    tensor: PagedTensor = given["self"]
    # A miniature gets torch's own checks of the arguments, and the result's dtype.
    miniature = torch.ones(
        [min(2, size) for size in tensor.shape], dtype=tensor.dtype, device="cpu"
    )
    checked = {"correction": 0} if operator in _SPREADS else {}
    dtype = operator(miniature, *call.args[1:], **call.kwargs | checked).dtype
    dim = given.get("dim")
    dims = [d % tensor.dim() for d in ([dim] if isinstance(dim, int) else dim or ())]
    dims = dims or list(range(tensor.dim()))
    count = math.prod(tensor.shape[d] for d in dims)
    along: dict[str, Any] = {"dim": dims, "keepdim": True}

    def parts(reduce: Callable[[Tensor, Tile], Tensor]) -> Tensor:
        return _reduce_each_tile(tensor, dims, reduce)

    def widened(tile: Tensor) -> Tensor:
        """The tile in at least 32 bits, so that a 16-bit result is rounded only at the end."""
        tile = tile.to(given.get("dtype") or tile.dtype)
        return tile.float() if tile.dtype in (torch.float16, torch.bfloat16) else tile

    if operator in _SELECTIONS:
        select = _SELECTIONS[operator]
        result = select(parts(lambda tile, _: select(tile, **along)), **along)
    elif operator is _NORM:
        order, norm = given.get("ord", 2), torch.linalg.vector_norm
        norms = parts(lambda tile, _: norm(widened(tile), order, **along))
        result = norm(norms, order or 1, **along)  # the 0-norm is a count
    else:
        result = parts(lambda tile, _: widened(tile).sum(**along)).sum(**along)
        if operator not in _SUMS:
            result = result / count
        if operator in _SPREADS:
            mean = result.expand(tensor.shape)
            squares = parts(lambda part, tile: (part - mean[tile]).abs().square().sum(**along))
            correction = 1 if given.get("correction") is None else given["correction"]
            result = squares.sum(**along) / max(0, count - correction)
            result = result.sqrt() if operator is aten.std.correction else result
    return (result if given.get("keepdim") else result.squeeze(dims)).to(tensor.device, dtype)


def _reduce_each_tile(
    tensor: PagedTensor, dims: list[int], reduce: Callable[[Tensor, Tile], Tensor]
) -> Tensor:
    """Joins the tiles' reductions, with one entry per tile along each of `dims`."""
    cuts = cuts_of(tensor)
    shape = [len(cuts[dim]) if dim in dims else size for dim, size in enumerate(tensor.shape)]
    results = None
    for numbered in itertools.product(*map(enumerate, cuts)):
        tile = tuple(cut for _, cut in numbered)
        part = reduce(ordinary_copy(tensor[tile]), tile)  # type: ignore[arg-type]
        if results is None:
            results = part.new_empty(shape)
        place = (slice(n, n + 1) if dim in dims else cut for dim, (n, cut) in enumerate(numbered))
        results[tuple(place)] = part
    assert results is not None
    return results
