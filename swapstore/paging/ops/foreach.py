"""Splits `_foreach_*` and fused optimizer operators, which name all of a model's tensors at once.

On the CPU torch itself runs them one item after the other, so the results are the same.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from swapstore import internals
from swapstore.internals import Operator
from swapstore.paging.ops.operands import Args, Call, Handler, Kwargs, map_tensors, tensors_in
from swapstore.paging.tensor import covers_storage, is_paged

aten = torch.ops.aten

# Given an item's paged operand and its result, it decides where that result lives.
PageResult = Callable[[Tensor, Tensor], Tensor]


def takes_pending_factor(tensor: Tensor) -> bool:
    is_gradient = is_paged(tensor) and tensor._storage.is_gradient and covers_storage(tensor)
    return is_gradient and tensor.dtype == torch.float32


def as_pending_factor(factor: object, targets: Iterable[Tensor]) -> float | None:
    """A finite number, if the targets can use one: reading it from a device is a wait."""
    is_scalar = type(factor) is Tensor and not factor.dim() and factor.dtype == torch.float32
    if is_scalar and any(map(takes_pending_factor, targets)):
        factor = factor.item()  # type: ignore[attr-defined]
    return factor if isinstance(factor, float) and math.isfinite(factor) else None


def one_by_one(
    compute: Handler, page_result: PageResult, operator: Operator, args: Args, kwargs: Kwargs
) -> Any:
    """Runs the operator through `compute` once for each item of its lists."""
    result = _split(compute, page_result, operator, args, kwargs)
    # The foreach kernels count their own writes, but saw only stand-ins. The fused ones never do.
    if internals.name_of(operator).startswith("aten::_foreach_"):
        written = Call(operator, args, kwargs, internals.written_arguments(operator)).written()
        torch.autograd.graph.increment_version([t for t in written if not t.is_inference()])
    return result


def _split(
    compute: Handler, page_result: PageResult, operator: Operator, args: Args, kwargs: Kwargs
) -> Any:
    names = internals.argument_names(operator)
    lists = [value for value in (*args, *kwargs.values()) if isinstance(value, list | tuple)]
    count = len(lists[0])
    for value in lists:
        if len(value) not in (0, count):
            raise RuntimeError(f"{operator} needs lists of one length: {count} and {len(value)}")
    # Alone, the first two can do without I/O, and the third cannot outlast its lease.
    if operator is aten._foreach_zero_.default:
        for tensor in args[0]:
            aten.zero_.default(tensor)
        return None
    if operator is aten._foreach_mul_.Tensor and not args[1].dim():
        number = as_pending_factor(args[1], args[0])
        for tensor in args[0]:
            is_pending = number is not None and takes_pending_factor(tensor)
            aten.mul_.Tensor(tensor, number if is_pending else args[1])
        return None
    if operator is aten._foreach_copy_.default:
        for target, source in zip(*args[:2], strict=True):
            aten.copy_.default(target, source)
        return None

    def item(name: str, value: Any, index: int) -> Any:
        # "scalars" may be a tensor with one value per item.
        listed = isinstance(value, list | tuple) or name == "scalars"
        return value[index : index + 1] if listed and len(value) else value

    results = []
    for index in range(count):
        item_args = [item(name, value, index) for name, value in zip(names, args, strict=False)]
        item_kwargs = {name: item(name, value, index) for name, value in kwargs.items()}
        result = compute(operator, item_args, item_kwargs)
        source = None if result is None else next(filter(is_paged, tensors_in(item_args)), None)
        # One result is no burden, unless it is a gradient's, which SGD makes its momentum of.
        if source is not None and (count > 1 or source._storage.is_gradient):
            result = map_tensors(functools.partial(page_result, source), result)
        results.append(result)
    if results[0] is None:
        return None
    if isinstance(results[0], tuple):
        return tuple(
            [part for parts in column for part in parts] for column in zip(*results, strict=True)
        )
    return [part for parts in results for part in parts]
