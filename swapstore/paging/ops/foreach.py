"""Splits `_foreach_*` and fused optimizer operators, which name all of a model's tensors at once.

On the CPU torch itself runs them one item after the other, so the results are the same.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from swapstore import internals
from swapstore.internals import Operator
from swapstore.paging.ops.operands import Args, Call, Handler, Kwargs, map_tensors, tensors_in
from swapstore.paging.tensor import is_paged

aten = torch.ops.aten

# Given an item's paged operand and its result, it decides where that result lives.
PageResult = Callable[[Tensor, Tensor], Tensor]

# Alone, these can do without I/O.
_SINGLE_FORMS = {
    aten._foreach_zero_.default: aten.zero_.default,
    aten._foreach_mul_.Tensor: aten.mul_.Tensor,
}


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
    single = _SINGLE_FORMS.get(operator)
    if single and not any(factor.dim() for factor in args[1:]):
        for tensor in args[0]:
            single(tensor, *args[1:])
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
        if source is not None:
            result = map_tensors(functools.partial(page_result, source), result)
        results.append(result)
    if results[0] is None:
        return None
    if isinstance(results[0], tuple):
        return tuple(
            [part for parts in column for part in parts] for column in zip(*results, strict=True)
        )
    return [part for parts in results for part in parts]
