"""Puts one tensor together from parts that do not all fit in the pool, a part at a time.

Backward does this for a weight that was used in pieces, and the result then stays paged.
"""

from typing import Any

import torch
from torch import Tensor

from swapstore import internals
from swapstore.paging.ops.operands import Call
from swapstore.paging.tensor import alias_like, is_paged

aten = torch.ops.aten

_PLACES = {
    aten.slice_backward.default: aten.slice.Tensor,
    aten.select_backward.default: aten.select.int,
}
JOINS = {aten.cat.default, aten.stack.default, *_PLACES}


def join(call: Call) -> Any:
    operator, args, kwargs, *_ = call.replacing(_on_meta)
    layout = operator(*args, **kwargs)
    source = next(filter(is_paged, call.tensors()))._storage
    if internals.in_backward():
        whole: Tensor = alias_like(source.derive(layout.nbytes, "a result of", "results"), layout)
    else:
        whole = torch.zeros_like(layout, device=source.device)
    if operator in _PLACES:
        part, _, *place = call.args
        _PLACES[operator](whole, *place).copy_(part)
        return whole
    parts, dim = call.args[0], call.args[1] if len(call.args) > 1 else 0
    start = 0
    for part in filter(Tensor.numel, parts):
        part = part.unsqueeze(dim) if operator is aten.stack.default else part
        whole.narrow(dim, start, part.shape[dim]).copy_(part)
        start += part.shape[dim]
    return whole


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
