"""Composite operators that torch gets wrong for any tensor subclass, run on ordinary copies.

Autograd splits a composite before `__torch_dispatch__` sees it, so these are caught above both.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from swapstore import internals
from swapstore.paging.ops.operands import cannot_resize
from swapstore.paging.tensor import is_paged, ordinary_copy

aten = torch.ops.aten

# The arguments that must not be paged.
_COPIED = {
    # It drops its result instead of writing it to `out`.
    aten.linalg_matrix_rank.out: ("self", "out"),
    aten.linalg_matrix_rank.out_tol_tensor: ("input", "out"),
    aten.linalg_matrix_rank.atol_rtol_float_out: ("self", "out"),
    aten.linalg_matrix_rank.atol_rtol_tensor_out: ("input", "out"),
    # It resizes `out` on the way, even if that has the right shape.
    aten.matmul.out: ("out",),
    # It reads the indices by their address.
    aten.tensor_split.tensor_indices_or_sections: ("tensor_indices_or_sections",),
}


@functools.cache
def hook_composites() -> None:
    for operator in _COPIED:
        internals.intercept_for_subclasses(operator, functools.partial(_on_copies, operator))


def _on_copies(
    operator: internals.Operator, proceed: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    given = dict(zip(internals.argument_names(operator), args, strict=False)) | kwargs
    paged = {name: given[name] for name in _COPIED[operator] if is_paged(given[name])}
    if not paged:
        return proceed(*args, **kwargs)
    copies = {
        name: ordinary_copy(tensor, tensor.device).requires_grad_(tensor.requires_grad)
        for name, tensor in paged.items()
    }
    values = given | copies
    result = operator(*list(values.values())[: len(args)], **{key: values[key] for key in kwargs})
    if "out" not in paged:
        return result
    if result.shape != paged["out"].shape:
        raise cannot_resize(operator, paged["out"])
    return paged["out"].copy_(result)
