"""Sends the tensors that autograd saves to a store, and fetches them back ahead of backward.

Each time autograd saves a tensor is a *save*. Saves of views of one storage share an *activation*,
which holds that storage until no tensor uses it any more, and only then moves it to the store.
Moving it sooner would free nothing, and could miss writes that no version counter shows: torch's
own recurrent cells and RReLU make some. What is still in use when the context ends is moved then,
and the original is preferred to the copy for as long as it lives.

The graph owns the saves, and they own the activations. Every reference in the other direction is
weak, so blocks are freed as backward passes them, or when the graph is dropped.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, ContextDecorator
from weakref import ReferenceType, WeakSet, WeakValueDictionary, ref

import torch
from torch import Tensor, UntypedStorage

from swapstore.paging import heap, internals
from swapstore.paging.backing import Backing, new_bytes
from swapstore.paging.device import tier_for
from swapstore.paging.footprints import Footprint, Layout
from swapstore.paging.operands import can_lease
from swapstore.paging.tensor import alias_like
from swapstore.sizes import KIB, MIB
from swapstore.store import Store, blocks_of

SMALL_BYTES = 64 * KIB  # anything less stays put
_ALIGNMENT = 64  # of the memory that torch allocates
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


def _put(store: Store, flat: Tensor, name: str) -> Backing:
    tier = tier_for(store, flat.device)
    backing = Backing(store, flat.nbytes, name, "activations", tier=tier)
    if tier and can_lease([paged := alias_like(backing, flat)]):
        paged.copy_(flat)
        tier.send_home(backing)
    else:
        backing.write(0, flat.nbytes, flat)
    return backing


def _get(backing: Backing, device: torch.device) -> Tensor:
    heap.note_traffic(backing.nbytes)
    flat = new_bytes(backing.nbytes, device)
    if backing.tier and can_lease([paged := alias_like(backing, flat)]):
        return flat.copy_(paged)
    backing.read(0, backing.nbytes, flat)
    return flat


def _prefetch(backings: Sequence[Backing]) -> None:
    """Soonest needed first."""
    first = backings[0]
    first.blocks.prefetch([b.block for b in backings if not (b.tier and b.slot.filled)])
    if first.tier:
        first.tier.prefetch(backing for backing in backings if backing.tier is first.tier)


class _Activation:
    __slots__ = ("__weakref__", "copy", "device", "footprint", "held", "live", "name", "saves")

    def __init__(self, storage: UntypedStorage, name: str) -> None:
        self.name = name
        self.device = storage.device
        self.saves: WeakSet[_Save] = WeakSet()
        self.live = ref(storage)  # the original, or the latest one made from the copy
        self.held: UntypedStorage | None = None
        self.footprint: Footprint | None = None
        self.copy: Backing | Tensor | None = None

    def move_to(self, store: Store) -> None:
        storage, layouts = self.held, [save.layout for save in self.saves]
        if storage is None or not layouts:
            return
        footprint = Footprint(layouts)
        if footprint.end > storage.nbytes():
            return  # its owner has shrunk it, as FSDP does, and will refill it for backward
        flat = footprint.gather(storage)
        self.copy = _put(store, flat, self.name) if flat.nbytes >= SMALL_BYTES else flat.clone()
        self.footprint, self.held = footprint, None

    def restore(self) -> UntypedStorage:
        copy = self.copy
        assert self.footprint and copy is not None
        flat = _get(copy, self.device) if isinstance(copy, Backing) else copy.clone()
        storage = self.footprint.scatter(flat)
        self.live = ref(storage)
        return storage


class _Kept:
    """A save that stays put. Hooks turn off torch's check for in-place edits, so it is redone."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.version = internals.version_of(tensor)

    def describe(self) -> str:
        tensor = self.tensor
        return "a nested tensor" if tensor.is_nested else _describe(tensor.dtype, tensor.shape)

    def raise_if_edited(self) -> None:
        if (version := internals.version_of(self.tensor)) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: {self.describe()} is at version {version}; expected version "
                f"{self.version} instead. Hint: enable anomaly detection to find the operation "
                "that failed to compute its gradient, with "
                "torch.autograd.set_detect_anomaly(True)."
            )


class _Save(_Kept):
    """Its `tensor` is empty, and only shares the original's version counter."""

    __slots__ = ("__weakref__", "activation", "is_conj", "is_neg", "layout", "number")

    def __init__(self, tensor: Tensor, activation: _Activation, number: int) -> None:
        super().__init__(internals.sharing_version(tensor.new_empty(0), tensor))
        self.activation = activation
        self.number = number
        self.layout = Layout.of(tensor)
        self.is_conj, self.is_neg = tensor.is_conj(), tensor.is_neg()

    def describe(self) -> str:
        return _describe(self.layout.dtype, self.layout.shape)

    def on(self, storage: UntypedStorage) -> Tensor:
        view = self.layout.on(storage)
        view = view.conj() if self.is_conj else view
        view = torch.ops.aten._neg_view(view) if self.is_neg else view
        # Double backward saves this in turn, and must still notice edits to the original.
        return internals.sharing_version(view, self.tensor)


class _Ledger:
    """One store's saves, in order. Contexts share it, so prefetching runs across them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._blocks = blocks_of(store)
        self._window = min(self._blocks.capacity // 4, _MAX_PREFETCH)
        self._lock = threading.RLock()
        self._open_contexts = 0
        self._count = 0
        self._saves: WeakValueDictionary[int, _Save] = WeakValueDictionary()
        self._by_storage: WeakValueDictionary[int, _Activation] = WeakValueDictionary()
        self._waiting: dict[ReferenceType[_Activation], None] = {}  # not moved yet, oldest first
        self._lingering: deque[ReferenceType[_Activation]] = deque()

    def enter(self) -> None:
        self._blocks.raise_if_closed()
        with self._lock:
            self._open_contexts += 1

    def leave(self, failed: bool) -> None:
        with self._lock:
            self._open_contexts -= 1
            if not (self._open_contexts or failed):
                self._move(list(self._waiting), even_if_used=True)

    @internals.never_compiled
    def pack(self, tensor: Tensor) -> _Kept:
        if _is_weight(tensor):
            return _Kept(tensor)
        # A reentrant checkpoint recomputes in its `backward`, and needs the results at once.
        if not _is_movable(tensor) or internals.in_custom_backward():
            return _Kept(tensor.detach())  # an output would otherwise own the node that owns it
        with self._lock:
            self._move_unused()
            activation = self._hold(tensor)
            self._count += 1
            save = self._saves[self._count] = _Save(tensor, activation, self._count)
            activation.saves.add(save)
        return save

    @internals.never_compiled
    def unpack(self, save: _Kept) -> Tensor:
        save.raise_if_edited()
        if not isinstance(save, _Save):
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
        return save.on(storage)

    def _hold(self, tensor: Tensor) -> _Activation:
        storage = tensor.untyped_storage()
        activation = self._by_storage.get(id(storage))
        if activation is None or activation.live() is not storage:  # ids are reused
            name = f"the activation {_describe(tensor.dtype, tensor.shape)}"
            activation = self._by_storage[id(storage)] = _Activation(storage, name)
        # An earlier copy may be out of date, or lack this view.
        activation.held, activation.copy = storage, None
        self._waiting[ref(activation)] = None
        return activation

    def _move_unused(self) -> None:
        """Those that stay in use, like autocast's cache, are checked less often as they pile up."""
        waiting = self._waiting
        thorough = self._count % (1 + len(waiting) // _YOUNG) == 0
        newest = itertools.islice(reversed(waiting), None if thorough else _YOUNG)
        self._move(list(newest)[::-1], even_if_used=False)

    def _move(self, references: list[ReferenceType[_Activation]], even_if_used: bool) -> None:
        for reference in references:
            activation = reference()
            if activation and activation.held is not None:
                if internals.is_used_by_tensors(activation.held) and not even_if_used:
                    continue
                activation.move_to(self._store)
            del self._waiting[reference]

    def _linger(self, activation: _Activation, storage: UntypedStorage) -> None:
        """Its other saves are usually next: a layer's output is the following one's input."""
        activation.held = storage
        self._lingering.append(ref(activation))
        if len(self._lingering) > _LINGERING:
            oldest = self._lingering.popleft()()
            if oldest and oldest.copy is not None:
                oldest.held = None

    def _prefetch_from(self, save: _Save) -> None:
        """Backward visits nodes in the reverse of the order in which they were made."""
        wanted: dict[Backing, None] = {}
        room = self._window
        for number in range(save.number, save.number - _LOOK_AHEAD, -1):
            if (earlier := self._saves.get(number)) is None:
                continue
            activation = earlier.activation
            backing = activation.copy
            if not isinstance(backing, Backing) or activation.live() is not None:
                continue
            # Larger ones stream past the pool.
            if backing not in wanted and backing.nbytes <= self._blocks.capacity // 2:
                wanted[backing] = None
                if (room := room - backing.nbytes) <= 0 and earlier is not save:
                    break
        if wanted:
            _prefetch(list(wanted))


# By the store's id. A ledger keeps its store alive, so the id cannot be reused meanwhile.
_ledgers: WeakValueDictionary[int, _Ledger] = WeakValueDictionary()


class _Context(ContextDecorator):
    def __init__(self, store: Store) -> None:
        self._ledger = ledger = _ledgers.get(id(store)) or _Ledger(store)
        _ledgers[id(store)] = ledger
        self._hooks = torch.autograd.graph.saved_tensors_hooks(ledger.pack, ledger.unpack)

    @internals.never_compiled
    def __enter__(self) -> None:
        heap.tune()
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


def _is_weight(tensor: Tensor) -> bool:
    """Or a view of one. The model or the graph keeps its memory alive in any case."""
    base = internals.base_of(tensor)
    return base.is_leaf and (base.requires_grad or isinstance(base, torch.nn.Parameter))


def _is_movable(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    if tensor.is_meta or tensor.is_quantized or not internals.has_own_memory(tensor):
        return False
    storage = tensor.untyped_storage()
    if storage.nbytes() < SMALL_BYTES or not tensor.numel():
        return False
    # Foreign memory, such as NumPy's, could not be given its alignment again.
    return storage.data_ptr() % _ALIGNMENT == 0


def _describe(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"[{dtype} {list(shape)}]"
