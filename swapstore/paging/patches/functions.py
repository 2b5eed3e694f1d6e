"""Gives paged tensors real memory inside an `autograd.Function`, which is where kernels live.

Triton asks a tensor for its address, so that tensor is lent a copy when it asks. C++ does not ask,
so a function's inputs, and in backward those that it saved, are lent one beforehand.
"""

import contextlib
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from torch.autograd.function import BackwardCFunction

from swapstore import internals
from swapstore.paging.access import cache_bytes
from swapstore.paging.ops.addresses import on_pointer
from swapstore.paging.ops.operands import tensors_in
from swapstore.paging.residency import attach, lend
from swapstore.paging.tensor import is_paged
from swapstore.patching import Function, Patch

# Their kernels are Triton's or registered operators, so lending beforehand would be a waste.
_WITHOUT_CPP = {"bitsandbytes", "liger_kernel", "swapstore", "torch", "torchao", "transformers"}
_CACHE_SHARE = 2  # inputs that are larger together than this part of the cache are not lent unasked

_running: ContextVar["_Run | None"] = ContextVar("running", default=None)


class _Run(contextlib.ExitStack):
    """One forward or backward."""

    @internals.never_compiled
    def __init__(self, function: type, context: object = None) -> None:
        super().__init__()
        self.context = context
        self._may_use_cpp = function.__module__.partition(".")[0] not in _WITHOUT_CPP

    @internals.never_compiled
    def __enter__(self) -> "_Run":
        self.callback(_running.reset, _running.set(self))
        self.callback(on_pointer.reset, on_pointer.set(lambda tensor: lend(self, [tensor])))
        return self

    @internals.never_compiled
    def __exit__(self, *error: Any) -> Any:
        return super().__exit__(*error)

    @internals.never_compiled
    def provide(self, values: Iterable[object]) -> None:
        if not (self._may_use_cpp and (paged := list(filter(is_paged, tensors_in(values))))):
            return
        storages = {tensor._storage for tensor in paged}
        if internals.is_traced() or any(s.location.placeholder for s in storages):
            return
        if sum(storage.nbytes for storage in storages) <= (cache_bytes(paged) or 0) // _CACHE_SHARE:
            lend(self, paged)
            attach(paged)


def _forward(function: type, *args: Any, **kwargs: Any) -> Any:
    with _Run(function) as run:
        run.provide((*args, *kwargs.values()))
        return internals.apply_function(function, *args, **kwargs)


def _backward(apply: Function) -> Function:
    def backward(context: Any, *gradients: Any) -> Any:
        with _Run(context._forward_cls, context) as run:
            run.provide(vars(context).values())
            return apply(context, *gradients)

    return internals.never_compiled(backward, recursive=False)


@internals.never_compiled
def _saved_tensors(context: Any) -> Any:
    """Not read beforehand, since a checkpoint allows only one reading."""
    saved = internals.base_saved_tensors.__get__(context)
    if (run := _running.get()) and run.context is context:
        run.provide(saved)
    return saved


def _intercept() -> None:
    # Below `Function.apply`, since libraries keep that, bound to their classes, from their import.
    internals.SingleLevelFunction.apply = classmethod(internals.never_compiled(_forward, False))
    BackwardCFunction.saved_tensors = property(_saved_tensors)  # type: ignore[assignment]


_NODE = "autograd.function.BackwardCFunction"
FUNCTIONS = Patch(
    "`autograd.Function`",
    "Wrappers on `apply`, on its backward and on `saved_tensors`",
    "Triton and C++ kernels take raw pointers, so paged tensors get real memory meanwhile.",
    wraps={f"{_NODE}.apply|{_NODE}.apply_boxed": _backward},
    action=_intercept,
    optional=True,  # without it, asking for an address raises
)
