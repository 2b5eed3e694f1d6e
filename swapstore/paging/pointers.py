"""Real memory for code that goes round the dispatcher."""

import contextlib
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor, nn

from swapstore.errors import ConfigError
from swapstore.paging import internals
from swapstore.paging.backing import Backing, new_bytes, transition
from swapstore.paging.layouts import view_on
from swapstore.paging.operands import holding
from swapstore.paging.tensor import PagedTensor, is_paged
from swapstore.store import Access

_stays: dict[Backing, "_Stay"] = {}


@contextlib.contextmanager
def resident(*tensors_or_modules: Tensor | nn.Module | None) -> Iterator[None]:
    """Inside this context the tensors, or the modules' parameters, and their views have real
    memory, for kernels that take raw pointers. Edits are kept. They must all fit in the pool, or
    in device_memory, at once, and no pointer or array may be used after the context ends."""
    paged: list[PagedTensor] = []
    for item in tensors_or_modules:
        if not isinstance(item, Tensor | nn.Module | None):
            raise ConfigError(f"resident takes tensors and modules, not {type(item).__name__}.")
        paged += filter(is_paged, item.parameters() if isinstance(item, nn.Module) else [item])
    backings = list(dict.fromkeys(tensor._backing for tensor in paged))
    with contextlib.ExitStack() as stack:
        with transition:
            for backing in backings:
                if backing.is_unsettled:
                    backing.before_reading()
                backing.before_changing()
            for stay in {_stays[backing] for backing in backings if backing in _stays}:
                stack.enter_context(stay)
            if arriving := [backing for backing in backings if backing not in _stays]:
                stack.enter_context(_Stay()).admit(arriving)
            for tensor in paged:
                _stays[tensor._backing].attach(tensor)
        yield


class _Stay:
    """Backings that became resident together. They stay until the last context that names one of
    them ends, which need not be the first that began."""

    def __init__(self) -> None:
        self._contexts = 0
        self._attached: set[int] = set()  # storages
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._contexts += 1
        return self

    def __exit__(self, *error: object) -> None:
        with transition:
            self._contexts -= 1
            if not self._contexts:
                self._undo.close()  # as if nothing was raised, so that the body's edits stay

    def admit(self, backings: list[Backing]) -> None:
        accesses = {backing: Access.WRITE for backing in backings if backing.loan is None}
        for backing, memory in self._undo.enter_context(holding(accesses, lasting=True)).items():
            backing.loan = memory
            self._undo.callback(setattr, backing, "loan", None)
        for backing in backings:
            _stays[backing] = backing.residents = self
            self._undo.callback(_leave, backing)

    def attach(self, tensor: PagedTensor) -> None:
        """Gives the tensor's storage the memory, for C++ code, which asks the storage."""
        key, loan = internals.storage_key(tensor), tensor._backing.loan
        assert loan is not None
        if key in self._attached or not tensor._backing.nbytes:
            return
        memory = new_bytes(0, loan.device).set_(internals.borrowed_storage(loan))
        if internals.CAN_TRADE_MEMORY:
            pair = tensor.untyped_storage(), memory.untyped_storage()
            internals.trade_memory(*pair)
            self._attached.add(key)
            self._undo.callback(internals.trade_memory, *pair)
            return
        # Then only this tensor, and the views made of it from now on, can be given the memory.
        with torch.inference_mode(tensor.is_inference()):
            before, real = tensor.data, internals.retype(type(tensor), view_on(memory, tensor))
        real._backing = tensor._backing
        internals.base_data.__set__(tensor, real)
        self._undo.callback(internals.base_data.__set__, tensor, before)


def _leave(backing: Backing) -> None:
    del _stays[backing]
    backing.residents = backing.pickled = backing.square_sum = None
