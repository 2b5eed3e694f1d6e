"""Linear and embedding layers whose weight is larger than the pool, a tile of rows at a time.

These are caught above autograd. Dispatch would never see the operation that makes the weight's
gradient, which would then be made whole, in RAM.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swapstore.errors import BudgetError
from swapstore.paging import internals
from swapstore.paging.backing import TILE_BYTES
from swapstore.paging.operands import Args, Kwargs
from swapstore.paging.tensor import PagedTensor, TiledTensor, alias_like, is_paged

_ROWS_READ_SINGLY = 16  # more than this from one tile, and reading the stretch is quicker


def _row_bytes(weight: Tensor) -> int:
    return weight.shape[1] * weight.itemsize


def _tiles(weight: Tensor) -> Iterator[tuple[int, int]]:
    rows = max(1, TILE_BYTES // _row_bytes(weight))
    for first in range(0, len(weight), rows):
        yield first, min(len(weight), first + rows)


def _read_rows(weight: PagedTensor, first: int, end: int) -> Tensor:
    rows = torch.empty((end - first, weight.shape[1]), dtype=weight.dtype, device="cpu")
    start = int(weight.storage_offset()) * weight.itemsize + first * _row_bytes(weight)
    weight._backing.read(start, start + rows.nbytes, rows)
    return rows


def _write_rows(gradient: PagedTensor, first: int, rows: Tensor) -> None:
    rows = rows.to(gradient.dtype).contiguous()
    start = first * _row_bytes(gradient)
    gradient._backing.write(start, start + rows.nbytes, rows)


def _zero_gradient(weight: PagedTensor) -> PagedTensor:
    if torch.is_grad_enabled():
        raise BudgetError(
            f"{weight._backing.block.name} is larger than the pool, and its tiled gradient cannot "
            "be differentiated again (create_graph=True). Raise host_memory above its size."
        )
    backing = weight._backing.derive(weight.nbytes, "the gradient of", "gradients", recurs=True)
    return alias_like(backing, weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: PagedTensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        output = None
        for first, end in _tiles(weight):
            part_bias = None if bias is None else bias[first:end]
            part = F.linear(inputs, _read_rows(weight, first, end), part_bias)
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
        gradient = _zero_gradient(weight) if for_weight or torch.is_grad_enabled() else None
        input_gradient = torch.zeros_like(flat_inputs, dtype=total) if for_inputs else None
        for first, end in _tiles(weight):
            part = upstream[:, first:end]
            if input_gradient is not None:
                input_gradient += part @ _read_rows(weight, first, end).to(dtype).conj()
            if gradient is not None:
                _write_rows(gradient, first, part.t() @ flat_inputs.conj())
        if input_gradient is not None:
            input_gradient = input_gradient.to(dtype).view(inputs.shape)
        return input_gradient, gradient, upstream.sum(0) if for_bias else None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ids: Tensor, weight: PagedTensor, padding: int, by_frequency: bool, sparse: bool
    ) -> Tensor:
        wanted, positions = ids.unique(return_inverse=True)
        if len(wanted) and (wanted[0] < 0 or wanted[-1] >= len(weight)):
            raise IndexError("index out of range in self")
        ctx.save_for_backward(ids)
        ctx.weight, ctx.options = weight, (padding, by_frequency, sparse)
        parts = [_read_rows(weight, 0, 0)]
        for first, end in _tiles(weight):
            rows = wanted[(wanted >= first) & (wanted < end)]
            if len(rows) <= _ROWS_READ_SINGLY:
                parts += [_read_rows(weight, row, row + 1) for row in rows.tolist()]
            else:
                parts.append(_read_rows(weight, int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]])
        return F.embedding(positions, torch.cat(parts))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        (ids,), weight = ctx.saved_tensors, ctx.weight
        padding, by_frequency, sparse = ctx.options
        backward = torch.ops.aten.embedding_backward
        if sparse:
            gradient = backward(upstream, ids, len(weight), padding, by_frequency, True)
            return None, gradient, None, None, None
        gradient = _zero_gradient(weight)
        for first, end in _tiles(weight):
            here = (ids >= first) & (ids < end) & (ids != padding)
            if here.any():
                rows = backward(
                    upstream[here], ids[here] - first, end - first, -1, by_frequency, False
                )
                _write_rows(gradient, first, rows)
        return None, gradient, None, None, None


def _needs_tiles(weight: Tensor) -> bool:
    rows_lie_together = weight.dim() == 2 and weight.is_contiguous() and weight.numel() > 0
    return is_paged(weight) and weight._backing.oversize and rows_lie_together


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not _needs_tiles(weight) or (bias is not None and bias.shape != weight.shape[:1]):
        return F.linear(input, weight, bias)
    return _Linear.apply(input, weight, bias)  # type: ignore[no-untyped-call]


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


_TILED: dict[object, Callable[..., Any]] = {F.linear: _linear, F.embedding: _embedding}


@internals.never_compiled
def _torch_function(
    cls: type, function: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    with internals.below_torch_function():
        return _TILED.get(function, function)(*args, **(kwargs or {}))


TiledTensor.__torch_function__ = classmethod(_torch_function)
