"""`resident`: real memory for code that goes round the dispatcher."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from swapstore import internals
from swapstore.errors import ConfigError
from swapstore.paging.layouts import new_bytes, view_on
from swapstore.paging.leasing import lease
from swapstore.paging.locations import Resident, transition
from swapstore.paging.ops.operands import retry_out_of_memory
from swapstore.paging.storage import PagedStorage
from swapstore.paging.tensor import PagedTensor, is_paged
from swapstore.store import Access

_memcmp = ctypes.CDLL(None).memcmp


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
    with contextlib.ExitStack() as stack:
        with transition:
            _enter(stack, paged, _Pin.admit)
            for tensor in paged:
                tensor._storage.prepare(Access.WRITE)  # also if it was lent already
            attach(paged)
        yield


def lend(stack: contextlib.ExitStack, tensors: Sequence[PagedTensor]) -> None:
    """Until the stack closes, `data_ptr` gives each tensor's address in a copy outside the budget.
    Unlike `resident`, it counts as changed only if it has been."""
    with transition:
        _enter(stack, tensors, _Pin.admit_copies)


def attach(tensors: Sequence[PagedTensor]) -> None:
    """Has C++ code find the memory of resident tensors too."""
    with transition:
        for tensor in tensors:
            location: Any = tensor._storage.location
            location.pin.attach(tensor, location.memory)


def _enter(
    stack: contextlib.ExitStack,
    tensors: Sequence[PagedTensor],
    admit: Callable[["_Pin", list[PagedStorage]], None],
) -> None:
    arriving = []
    for storage in dict.fromkeys(tensor._storage for tensor in tensors):
        if isinstance(storage.location, Resident):
            stack.enter_context(storage.location.pin)
        else:
            arriving.append(storage)
    admit(stack.enter_context(_Pin()), arriving)


def _copy_of(storage: PagedStorage) -> Tensor:
    def attempt() -> Tensor:
        with lease({storage: Access.READ}) as memories, torch.inference_mode(False):
            return memories[storage].clone()

    copy: Tensor = retry_out_of_memory(
        [storage.tier] if storage.tier else [], attempt, lambda: True
    )
    return copy


def _take_back(storage: PagedStorage, copy: Tensor, version: int) -> None:
    if storage.version == version:  # only a kernel with a pointer can have changed it
        if tier := storage.tier:
            retry_out_of_memory([tier], lambda: tier.merge(storage, copy), lambda: True)
            return
        with lease({storage: Access.READ}) as memories:
            if _bytes_are_equal(memories[storage], copy):
                return
    with lease({storage: Access.OVERWRITE}) as memories:
        memories[storage].copy_(copy)


def _bytes_are_equal(first: Tensor, second: Tensor) -> bool:
    """Several times as fast as `torch.equal`."""
    addresses = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (first, second))
    return not _memcmp(*addresses, ctypes.c_size_t(len(first)))


class _Pin:
    """Storages that became resident together. They stay until the last context that names one of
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

    def admit(self, storages: list[PagedStorage]) -> None:
        leased = lease(dict.fromkeys(storages, Access.WRITE), lasting=True)
        for storage, memory in self._undo.enter_context(leased).items():
            self._relocate(storage, memory)

    def admit_copies(self, storages: list[PagedStorage]) -> None:
        for storage in storages:
            if (memory := storage.prepare()) is None:
                memory = _copy_of(storage)
                self._undo.callback(_take_back, storage, memory, storage.version)
            self._relocate(storage, memory.detach())

    def _relocate(self, storage: PagedStorage, memory: Tensor) -> None:
        self._undo.callback(storage.relocate, storage.location)
        storage.relocate(Resident(memory, storage.location, self))

    def attach(self, tensor: PagedTensor, leased: Tensor) -> None:
        """Gives torch's own storage of the tensor the memory, for C++ code, which asks that."""
        key = internals.storage_key(tensor)
        if key in self._attached or not tensor._storage.nbytes:
            return
        memory = new_bytes(0, leased.device).set_(internals.unowned_storage(leased))
        if internals.CAN_TRADE_MEMORY:
            pair = tensor.untyped_storage(), memory.untyped_storage()
            internals.trade_memory(*pair)
            self._attached.add(key)
            self._undo.callback(internals.trade_memory, *pair)
            return
        # Then only this tensor, and the views made of it from now on, can be given the memory.
        with torch.inference_mode(tensor.is_inference()):
            before, real = tensor.data, internals.retype(type(tensor), view_on(memory, tensor))
        real._storage = tensor._storage
        internals.base_data.__set__(tensor, real)
        self._undo.callback(internals.base_data.__set__, tensor, before)
