"""Reads and changes chosen rows of a tensor that does not fit in the pool."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from swapstore.internals import Operator
from swapstore.paging.layouts import TILE_BYTES, is_flat
from swapstore.paging.ops.operands import Call, new_bytes_for
from swapstore.paging.tensor import PagedTensor, alias_like, is_paged

aten = torch.ops.aten

_ROWS_READ_SINGLY = 16  # more than this from one tile, and reading the stretch is quicker


def has_rows(tensor: Tensor) -> bool:
    """Whether it is a paged matrix whose bytes are its rows, in order."""
    return is_paged(tensor) and tensor.dim() == 2 and is_flat(tensor) and tensor.numel() > 0


def row_tiles(matrix: Tensor) -> Iterator[tuple[int, int]]:
    rows = max(1, TILE_BYTES // _row_bytes(matrix))
    for first in range(0, len(matrix), rows):
        yield first, min(len(matrix), first + rows)


def read_rows(matrix: PagedTensor, first: int, end: int) -> Tensor:
    memory = new_bytes_for(matrix._storage, (end - first) * _row_bytes(matrix))
    rows = memory.view(matrix.dtype).view(end - first, matrix.shape[1])
    start = _start_of(matrix, first)
    matrix._storage.read(start, start + rows.nbytes, rows)
    return rows


def write_rows(matrix: PagedTensor, first: int, rows: Tensor) -> None:
    rows = rows.to(matrix.dtype).resolve_conj().contiguous()
    start = _start_of(matrix, first)
    matrix._storage.write(start, start + rows.nbytes, rows)


def look_up(matrix: PagedTensor, ids: Tensor) -> Tensor:
    """`matrix[ids]`, without reading the tiles that `ids` do not name."""
    wanted, positions = ids.to(matrix.device).unique(return_inverse=True)
    if len(wanted) and (wanted[0] < 0 or wanted[-1] >= len(matrix)):
        raise IndexError("index out of range in self")
    parts = [read_rows(matrix, 0, 0)]
    for first, end in row_tiles(matrix):
        rows = wanted[(wanted >= first) & (wanted < end)]
        if len(rows) <= _ROWS_READ_SINGLY:
            parts += [read_rows(matrix, row, row + 1) for row in rows.tolist()]
        else:
            parts.append(read_rows(matrix, int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]])
    return torch.embedding(torch.cat(parts), positions)


def run_by_rows(call: Call) -> Any:
    """What lookups and sparse gradients need. Returns NotImplemented for anything else."""
    operator = call.operator
    if operator not in _BY_ROWS or not has_rows(call.args[0]):
        return NotImplemented
    return _BY_ROWS[operator](*call.args, **call.kwargs)


def _row_bytes(matrix: Tensor) -> int:
    return matrix.shape[1] * matrix.itemsize


def _start_of(matrix: Tensor, row: int) -> int:
    return int(matrix.storage_offset()) * matrix.itemsize + row * _row_bytes(matrix)


def _are_ids(ids: Tensor | None) -> bool:
    return ids is not None and ids.dtype in (torch.int32, torch.int64)


def _from_the_start(ids: Tensor, matrix: Tensor) -> Tensor:
    return torch.where(ids < 0, ids + len(matrix), ids).to(matrix.device)


def _index(matrix: PagedTensor, indices: list[Any]) -> Any:
    if len(indices) != 1 or not _are_ids(ids := indices[0]):
        return NotImplemented
    return look_up(matrix, _from_the_start(ids, matrix))


def _index_put(
    matrix: PagedTensor, indices: list[Any], values: Tensor, accumulate: bool = False
) -> Any:
    if len(indices) != 1 or not _are_ids(ids := indices[0]):
        return NotImplemented
    return _change_rows(
        matrix,
        _from_the_start(ids, matrix),
        lambda rows, positions: rows.index_put_((positions,), values, accumulate),
    )


def _index_change(
    operator: Operator, matrix: PagedTensor, dim: int, ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """`index_copy_`, `index_add_` and `index_fill_`. Only the last takes negative ids."""
    if dim not in (0, -2) or not _are_ids(ids) or ids.dim() > 1:
        return NotImplemented
    return _change_rows(
        matrix,
        _from_the_start(ids, matrix) if operator.overloadpacket is aten.index_fill_ else ids,
        lambda rows, positions: operator(rows, 0, positions.to(ids.dtype), *args, **kwargs),
    )


def _on_a_copy(change: Callable[..., Any], matrix: PagedTensor, *args: Any, **kwargs: Any) -> Any:
    """The copy is paged, since it stands in for the weight: peft's trainable tokens make one in
    every forward pass."""
    copy = alias_like(matrix._storage.derive(matrix.nbytes), matrix)
    return change(copy.copy_(matrix), *args, **kwargs)


def _change_rows(
    matrix: PagedTensor, ids: Tensor, change: Callable[[Tensor, Tensor], Tensor]
) -> PagedTensor:
    """`change(rows, positions)` gets the rows that `ids` name, and each id's place among them."""
    wanted, positions = ids.to(matrix.device).unique(return_inverse=True)
    changed = change(look_up(matrix, wanted), positions)
    for first, end in row_tiles(matrix):
        here = (wanted >= first) & (wanted < end)
        if here.any():
            rows = read_rows(matrix, first, end)
            rows[wanted[here] - first] = changed[here]
            write_rows(matrix, first, rows)
    return matrix


def _index_select(matrix: PagedTensor, dim: int, ids: Tensor) -> Any:
    usual = dim in (0, -2) and _are_ids(ids) and ids.dim() == 1
    return look_up(matrix, ids) if usual else NotImplemented


def _is_sparse_in_rows(other: object, matrix: Tensor) -> bool:
    sparse = isinstance(other, Tensor) and other.is_sparse
    return sparse and other.sparse_dim() == 1 and other.shape == matrix.shape  # type: ignore[attr-defined]


def _add_sparse(matrix: PagedTensor, other: Tensor, alpha: float = 1) -> Any:
    if not _is_sparse_in_rows(other, matrix):
        return NotImplemented
    (ids,), values = other._indices(), other._values()
    for first, end in row_tiles(matrix):
        here = (ids >= first) & (ids < end)
        if here.any():
            rows = read_rows(matrix, first, end)
            part = torch.sparse_coo_tensor(
                ids[None, here] - first, values[here], rows.shape, check_invariants=False
            )
            write_rows(matrix, first, rows.add_(part, alpha=alpha))
    return matrix


def _sum_with_sparse(matrix: PagedTensor, other: Tensor, alpha: float = 1) -> Any:
    """How autograd joins the gradients of a sparse embedding and the head that it is tied to."""
    if not _is_sparse_in_rows(other, matrix) or other.dtype != matrix.dtype:
        return NotImplemented
    return matrix.clone().add_(other, alpha=alpha)


def _sparse_mask(matrix: PagedTensor, mask: Tensor) -> Any:
    if not _is_sparse_in_rows(mask, matrix):
        return NotImplemented
    ids = mask._indices().clone()
    return torch.sparse_coo_tensor(
        ids,
        look_up(matrix, ids[0]),
        matrix.shape,
        check_invariants=False,
        is_coalesced=mask.is_coalesced(),
    )


# Each in-place operator, and its form that returns a copy.
_INDEX_CHANGES = {
    aten.index_copy_.default: aten.index_copy.default,
    aten.index_add_.default: aten.index_add.default,
    aten.index_fill_.int_Scalar: aten.index_fill.int_Scalar,
    aten.index_fill_.int_Tensor: aten.index_fill.int_Tensor,
}
_BY_ROWS: dict[object, Any] = {
    **{own: partial(_index_change, own) for own in _INDEX_CHANGES},
    **{
        new: partial(_on_a_copy, partial(_index_change, own)) for own, new in _INDEX_CHANGES.items()
    },
    aten.index_put.default: partial(_on_a_copy, _index_put),
    aten.index.Tensor: _index,
    aten.index_put_.default: _index_put,
    aten.index_select.default: _index_select,
    aten.add_.Tensor: _add_sparse,
    aten.add.Tensor: _sum_with_sparse,
    aten.sparse_mask.default: _sparse_mask,
}
