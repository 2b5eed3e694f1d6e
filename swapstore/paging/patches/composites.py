"""Kernels for the composite operators that torch gets wrong for any tensor subclass.

Autograd splits a composite before `__torch_dispatch__` sees it, so these are caught above both.
"""

import functools
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from swapstore import internals
from swapstore.errors import SwapError
from swapstore.paging.ops.operands import cannot_resize
from swapstore.paging.patches.guards import holds_paged
from swapstore.paging.patches.heap import MALLOC
from swapstore.paging.tensor import is_paged, ordinary_copy
from swapstore.patching import Function, Patch

_ABOVE_AUTOGRAD = "PythonTLSSnapshot"  # a dispatch key that only subclasses and modes have
_library = torch.library.Library("aten", "IMPL")

# The arguments that must not be paged.
_COPIED = {
    # It drops its result instead of writing it to `out`.
    "linalg_matrix_rank.out": ("self", "out"),
    "linalg_matrix_rank.out_tol_tensor": ("input", "out"),
    "linalg_matrix_rank.atol_rtol_float_out": ("self", "out"),
    "linalg_matrix_rank.atol_rtol_tensor_out": ("input", "out"),
    # It resizes `out` on the way, even if that has the right shape.
    "matmul.out": ("out",),
    # It reads the indices by their address.
    "tensor_split.tensor_indices_or_sections": ("tensor_indices_or_sections",),
}


def _register_kernels() -> None:
    for name, copied in _COPIED.items():
        operator = attrgetter(name)(torch.ops.aten)
        register_above_autograd(operator, functools.partial(_on_copies, operator, copied))


def register_above_autograd(operator: Any, kernel: Function) -> None:
    """For calls with a tensor subclass. It gets the original kernel, the keys and the arguments."""
    original = torch.library.get_kernel(operator, _ABOVE_AUTOGRAD).call_boxed
    _library.impl(operator, functools.partial(kernel, original), _ABOVE_AUTOGRAD, with_keyset=True)


def _on_copies(
    operator: Any, copied: tuple[str, ...], original: Function, keys: Any, *args: Any, **kwargs: Any
) -> Any:
    given = dict(zip(internals.argument_names(operator), args, strict=False)) | kwargs
    paged = {name: given[name] for name in copied if is_paged(given[name])}
    if not paged:
        return original(keys, *args, **kwargs)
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


def _can_assign_data(target: Tensor, value: Tensor) -> Any:
    """The kernel that torch asks before `target.data = value`."""
    if is_paged(value) and not is_paged(target):
        clone = "" if internals.making_training_state() else "assign a `.clone()` of it, "
        raise SwapError(
            f"An ordinary tensor's `.data` cannot be set to {value._storage.name}, which is "
            f"paged. Use `copy_`, {clone}or page both models."
        )
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default
    return is_paged(value) or internals.decompose(operator, (target, value), {})


DATA_ASSIGNMENT = Patch(
    "assignment to `.data`",
    "A kernel for tensor subclasses on the check that torch makes first",
    "An ordinary tensor would take a paged one's null pointer.",
    MALLOC.when,
    action=lambda: _library.impl(
        "_has_compatible_shallow_copy_type", _can_assign_data, _ABOVE_AUTOGRAD
    ),
    needs=["ops.aten._has_compatible_shallow_copy_type"],
    refuses={"Tensor.data": holds_paged},
)
PATCHES = (
    DATA_ASSIGNMENT,
    Patch(
        "`tensor_split` by a tensor, and `out=` of `matmul` and `matrix_rank`",
        "Kernels for tensor subclasses",
        "torch's own fail on a subclass, or drop the result.",
        action=_register_kernels,
        needs=["library.get_kernel", *(f"ops.aten.{name}" for name in _COPIED)],
        refuses={
            "tensor_split|Tensor.tensor_split": lambda input, *a, **k: holds_paged(a, k),
            "matmul|linalg.matmul": lambda *a, out=None, **k: is_paged(out),
            "linalg.matrix_rank": lambda *a, **k: k.get("out") is not None and holds_paged(a, k),
        },
    ),
)
