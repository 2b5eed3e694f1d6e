"""Sends the tensors that autograd saves to a store, and fetches them back ahead of backward.

This module decides when each moves. `saves` has the terms, and the moves themselves.
"""

from __future__ import annotations

import itertools
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, ContextDecorator
from weakref import ReferenceType, WeakValueDictionary, ref

import torch
from torch import Tensor, UntypedStorage

from swapstore import internals
from swapstore.paging.activations.saves import Activation, Kept, Save, describe_tensor
from swapstore.paging.patches import composites, heap
from swapstore.paging.storage import PagedStorage
from swapstore.patching import install
from swapstore.sizes import MIB, TENSOR_ALIGNMENT
from swapstore.store import Store, blocks_of
from swapstore.store.budget import SMALL_BYTES

_MAX_PREFETCH = 256 * MIB
_LOOK_AHEAD = 32  # saves
_YOUNG = 16  # how many of the newest activations are checked at every save
_LINGERING = 2


def offload_activations(store: Store) -> AbstractContextManager[None]:
    """A context in which tensors saved for backward go to the store.

    It applies to this thread. Backward can run inside it or later, on any thread, while the store
    is open. Parameters, tensor subclasses, sparse tensors and storages under 64 KiB stay put.
    """
    return _Context(store)


class Ledger:
    """One store's saves, in order. Contexts share it, so prefetching runs across them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._blocks = blocks_of(store)
        self._window = min(self._blocks.capacity // 4, _MAX_PREFETCH)
        self._lock = threading.RLock()
        self._open_contexts = 0
        self._count = 0
        self._turns = [0]  # the last save of each, if micro-batches take turns
        self._saves: WeakValueDictionary[int, Save] = WeakValueDictionary()
        self._by_storage: WeakValueDictionary[int, Activation] = WeakValueDictionary()
        self._waiting: dict[ReferenceType[Activation], None] = {}  # not moved yet, oldest first
        self._lingering: deque[ReferenceType[Activation]] = deque()

    def enter(self) -> None:
        self._blocks.raise_if_closed()
        with self._lock:
            self._open_contexts += 1

    def leave(self, failed: bool) -> None:
        with self._lock:
            self._open_contexts -= 1
            if not (self._open_contexts or failed):
                self._move(list(self._waiting), even_if_used=True)

    def end_turn(self) -> int:
        """Moves all that is unused, and returns the bytes that stay. Prefetching stops here."""
        with self._lock:
            if self._count > self._turns[-1]:
                self._turns.append(self._count)
            while self._lingering:
                self._release_oldest()
            self._move(list(self._waiting), even_if_used=False)
            held = (activation.held for weak in self._waiting if (activation := weak()))
            return sum(storage.nbytes() for storage in held if storage is not None)

    def prefetch_latest(self) -> None:
        """Starts on the saves that backward will want next."""
        with self._lock:
            if save := self._saves.get(max(self._saves, default=0)):
                self._prefetch_from(save)

    @staticmethod
    def keep(tensor: Tensor) -> Kept:
        # An output would own the node that owns it, unless it is detached.
        return Kept(tensor if _is_weight(tensor) else tensor.detach())

    @internals.never_compiled
    def pack(self, tensor: Tensor) -> Kept:
        # A reentrant checkpoint recomputes in its `backward`, and needs the results at once.
        if _is_weight(tensor) or not is_movable(tensor) or internals.in_custom_backward():
            return self.keep(tensor)
        with self._lock:
            self._move_unused()
            activation = self._hold(tensor)
            self._count += 1
            save = self._saves[self._count] = Save(tensor, activation, self._count)
            activation.saves.add(save)
        return save

    @internals.never_compiled
    def unpack(self, save: Kept) -> Tensor:
        save.raise_if_edited()
        if not isinstance(save, Save):
            return save.tensor
        activation = save.activation
        with self._lock:
            self._prefetch_from(save)
            storage = activation.live()
            if storage is None:
                storage = activation.restore()
                self._by_storage[id(storage)] = activation
                if len(activation.saves) > 1:
                    self._linger(activation, storage)
            else:
                activation.await_on_this_stream(storage)
        return save.on(storage)

    def _hold(self, tensor: Tensor) -> Activation:
        storage = tensor.untyped_storage()
        activation = self._by_storage.get(id(storage))
        if activation is None or activation.live() is not storage:  # ids are reused
            name = f"the activation {describe_tensor(tensor.dtype, tensor.shape)}"
            activation = self._by_storage[id(storage)] = Activation(storage, name, self._store)
        activation.hold(storage)
        self._waiting[ref(activation)] = None
        return activation

    def _move_unused(self) -> None:
        """Moves what no tensor uses. Old ones, like autocast's cache, are checked less often."""
        waiting = self._waiting
        thorough = self._count % (1 + len(waiting) // _YOUNG) == 0
        newest = itertools.islice(reversed(waiting), None if thorough else _YOUNG)
        self._move(list(newest)[::-1], even_if_used=False)

    def _move(self, references: list[ReferenceType[Activation]], even_if_used: bool) -> None:
        for reference in references:
            activation = reference()
            if activation and activation.held is not None:
                if internals.is_used_by_tensors(activation.held) and not even_if_used:
                    continue
                activation.move_to(self._store)
            del self._waiting[reference]

    def _linger(self, activation: Activation, storage: UntypedStorage) -> None:
        """Keeps a restored storage for its other saves: a layer's output is the next's input."""
        activation.held = storage
        self._lingering.append(ref(activation))
        if len(self._lingering) > _LINGERING:
            self._release_oldest()

    def _release_oldest(self) -> None:
        oldest = self._lingering.popleft()()
        if oldest and oldest.copy is not None:
            oldest.held = None

    def _prefetch_from(self, save: Save) -> None:
        """Prefetches the saves before this one, since backward visits them in reverse."""
        wanted: dict[PagedStorage, None] = {}
        room = self._window
        turn_start = self._turns[bisect_left(self._turns, save.number) - 1]
        for number in range(save.number, max(turn_start, save.number - _LOOK_AHEAD), -1):
            if (earlier := self._saves.get(number)) is None:
                continue
            activation = earlier.activation
            copy = activation.copy
            if not isinstance(copy, PagedStorage) or activation.live() is not None:
                continue
            # Larger ones stream past the pool.
            if copy not in wanted and copy.nbytes <= self._blocks.capacity // 2:
                wanted[copy] = None
                if (room := room - copy.nbytes) <= 0 and earlier is not save:
                    break
        if wanted:
            _prefetch(list(wanted))


# By the store's id. A ledger keeps its store alive, so the id cannot be reused meanwhile.
_ledgers: WeakValueDictionary[int, Ledger] = WeakValueDictionary()


class _Context(ContextDecorator):
    def __init__(self, store: Store) -> None:
        self._ledger = ledger = _ledgers.get(id(store)) or Ledger(store)
        _ledgers[id(store)] = ledger
        self._hooks = torch.autograd.graph.saved_tensors_hooks(ledger.pack, ledger.unpack)

    @internals.never_compiled
    def __enter__(self) -> None:
        install(heap.MALLOC, composites.DATA_ASSIGNMENT)
        self._hooks.__enter__()
        try:
            self._ledger.enter()
        except BaseException:
            self._hooks.__exit__()
            raise

    @internals.never_compiled
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._hooks.__exit__()
        self._ledger.leave(failed=kind is not None)


def _prefetch(storages: Sequence[PagedStorage]) -> None:
    """Prefetches to the pool and the device. The storage that is needed soonest comes first."""
    first = storages[0]
    first.blocks.prefetch([s.block for s in storages if not (s.tier and s.slot.filled)])
    if first.tier:
        first.tier.prefetch(copy for copy in storages if copy.tier is first.tier)


def _is_weight(tensor: Tensor) -> bool:
    """Whether it is a weight or a view of one, which the model or the graph keeps anyway."""
    base = internals.base_of(tensor)
    return base.is_leaf and (base.requires_grad or isinstance(base, torch.nn.Parameter))


def is_movable(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    if tensor.is_meta or tensor.is_quantized or not internals.has_own_memory(tensor):
        return False
    storage = tensor.untyped_storage()
    if storage.nbytes() < SMALL_BYTES or not tensor.numel():
        return False
    # Foreign memory, such as NumPy's, could not be given its alignment again.
    return storage.data_ptr() % TENSOR_ALIGNMENT == 0
