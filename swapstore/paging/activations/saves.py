"""What autograd holds in place of a saved tensor, and how its memory goes to a store and back.

Each time autograd saves a tensor is a *save*. Saves of views of one storage share an *activation*,
which holds that storage until no tensor uses it any more, and only then moves it to the store.
Moving it sooner would free nothing, and could miss writes that no version counter shows: torch's
own recurrent cells and RReLU make some. What is still in use when the context ends is moved then,
and the original is preferred to the copy for as long as it lives.

The graph owns the saves, and they own the activations. Every reference in the other direction is
weak, so blocks are freed as backward passes them, or when the graph is dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakSet, ref

import torch
from torch import Tensor, UntypedStorage

from swapstore import internals
from swapstore.paging.activations.footprints import Footprint, Layout
from swapstore.paging.device import tier_for
from swapstore.paging.device.backend import Event
from swapstore.paging.layouts import new_bytes
from swapstore.paging.leasing import can_lease
from swapstore.paging.patches import heap
from swapstore.paging.storage import PagedStorage
from swapstore.paging.tensor import alias_like
from swapstore.store import Store
from swapstore.store.budget import SMALL_BYTES
from swapstore.store.forecast import TRANSIENT_GROUP


def put_bytes(store: Store, flat: Tensor, name: str) -> PagedStorage:
    tier = tier_for(store, flat.device)
    copy = PagedStorage(store, flat.nbytes, name, TRANSIENT_GROUP, tier=tier)
    if tier and can_lease([paged := alias_like(copy, flat)]):
        paged.copy_(flat)
        tier.write_back(copy)
    else:
        copy.write(0, flat.nbytes, flat)
    return copy


def get_bytes(copy: PagedStorage, device: torch.device) -> Tensor:
    heap.note_traffic(copy.nbytes)
    flat = new_bytes(copy.nbytes, device)
    if flat.is_cpu:
        heap.prefer_huge_pages(flat.data_ptr(), flat.nbytes)
    if copy.tier and can_lease([paged := alias_like(copy, flat)]):
        return flat.copy_(paged)
    copy.read(0, copy.nbytes, flat)
    return flat


class Activation:
    __slots__ = (
        "__weakref__",
        "copy",
        "device",
        "footprint",
        "held",
        "live",
        "made",
        "name",
        "saves",
        "tier",
    )

    def __init__(self, storage: UntypedStorage, name: str, store: Store) -> None:
        self.name = name
        self.device = storage.device
        self.tier = tier_for(store, storage.device)
        self.made: Event | None = None  # when the live storage is ready, for any other stream
        self.saves: WeakSet[Save] = WeakSet()
        self.live = ref(storage)  # the original, or the latest one made from the copy
        self.held: UntypedStorage | None = None
        self.footprint: Footprint | None = None
        self.copy: PagedStorage | Tensor | None = None

    def hold(self, storage: UntypedStorage) -> None:
        """An earlier copy may be out of date, or lack the newest view."""
        self.held, self.copy, self.made = storage, None, self._mark()

    def await_on_this_stream(self, storage: UntypedStorage) -> None:
        if self.tier and self.made:
            self.tier.follow(self.made, new_bytes(0, self.device).set_(storage))

    def move_to(self, store: Store) -> None:
        storage, layouts = self.held, [save.layout for save in self.saves]
        if storage is None or not layouts:
            return
        footprint = Footprint(layouts)
        if footprint.end > storage.nbytes():
            return  # its owner has shrunk it, as FSDP does, and will refill it for backward
        self.await_on_this_stream(storage)
        flat = footprint.gather(storage)
        self.copy = (
            put_bytes(store, flat, self.name) if flat.nbytes >= SMALL_BYTES else flat.clone()
        )
        self.footprint, self.held = footprint, None

    def restore(self) -> UntypedStorage:
        copy = self.copy
        assert self.footprint and copy is not None
        flat = get_bytes(copy, self.device) if isinstance(copy, PagedStorage) else copy.clone()
        storage = self.footprint.scatter(flat)
        self.live, self.made = ref(storage), self._mark()
        return storage

    def _mark(self) -> Event | None:
        return self.tier.mark() if self.tier else None


class Kept:
    """A save that stays put. Hooks turn off torch's check for in-place edits, so it is redone."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.version = internals.version_of(tensor)

    def describe(self) -> str:
        tensor = self.tensor
        return (
            "a nested tensor" if tensor.is_nested else describe_tensor(tensor.dtype, tensor.shape)
        )

    def raise_if_edited(self) -> None:
        if (version := internals.version_of(self.tensor)) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: {self.describe()} is at version {version}; expected version "
                f"{self.version} instead. Hint: enable anomaly detection to find the operation "
                "that failed to compute its gradient, with "
                "torch.autograd.set_detect_anomaly(True)."
            )


class Save(Kept):
    """A save that may move. Its `tensor` is empty, and shares the original's version counter."""

    __slots__ = ("__weakref__", "activation", "is_conj", "is_neg", "layout", "number")

    def __init__(self, tensor: Tensor, activation: Activation, number: int) -> None:
        super().__init__(internals.sharing_version(tensor.new_empty(0), tensor))
        self.activation = activation
        self.number = number
        self.layout = Layout.of(tensor)
        self.is_conj, self.is_neg = tensor.is_conj(), tensor.is_neg()

    def describe(self) -> str:
        return describe_tensor(self.layout.dtype, self.layout.shape)

    def on(self, storage: UntypedStorage) -> Tensor:
        view = self.layout.on(storage)
        view = view.conj() if self.is_conj else view
        view = torch.ops.aten._neg_view(view) if self.is_neg else view
        # Double backward saves this in turn, and must still notice edits to the original.
        return internals.sharing_version(view, self.tensor)


def describe_tensor(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"[{dtype} {list(shape)}]"
