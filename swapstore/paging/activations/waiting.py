"""Sends to the store what a micro-batch holds while others run.

That is its saved activations, the outputs that its code still refers to in backward (the logits,
above all), and the first gradients of a tied weight, which autograd keeps until the last arrives.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import ReferenceType, ref

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from swapstore import internals
from swapstore.paging.access import memory_of
from swapstore.paging.activations.offloading import Ledger, is_movable
from swapstore.paging.activations.saves import Kept, get_bytes, put_bytes
from swapstore.paging.layouts import bytes_at, is_dense, new_bytes
from swapstore.paging.tensor import alias_like, is_paged
from swapstore.store import Store
from swapstore.store.budget import SMALL_BYTES

Sender = tuple[Any, int]  # a node of autograd's, and the number of one of its outputs


class WaitingTensors(contextlib.ExitStack):
    """A context for one micro-batch. Unless it `offloads`, it only counts."""

    def __init__(self, store: Store, offloads: bool) -> None:
        super().__init__()
        self.saved_bytes = 0  # for backward
        self.held_bytes = 0  # the most that has stayed in RAM
        self._store, self._offloads = store, offloads
        self._ledger = Ledger(store)
        self._small_bytes = 0
        self._counted: set[object] = set()  # saves, since the last switch
        self._spent: list[ReferenceType[Tensor]] = []  # outputs that backward has passed
        self._parked: list[ReferenceType[Tensor]] = []

    def __enter__(self) -> WaitingTensors:
        if not internals.saved_tensors_hooks():  # the caller's own come first
            hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, self._ledger.unpack)
            self.enter_context(hooks)
        return self

    def set_aside(self, carried_bytes: int) -> None:
        """At a switch. `carried_bytes` pass from one layer to the next, and stay in RAM."""
        self._counted.clear()
        if self._offloads:
            held = self._ledger.end_turn() + self._small_bytes + 2 * carried_bytes
            self.held_bytes = max(self.held_bytes, held)
            while self._spent:
                if (output := self._spent.pop()()) is not None:
                    self._parked += map(ref, _park(output, self._store))

    def prefetch(self) -> None:
        """Before its next turn in backward."""
        self._ledger.prefetch_latest()

    def note_outputs(self, outputs: object) -> None:
        # Somebody else's hooks may have saved the very tensor, which then looks unused.
        packer = getattr((internals.saved_tensors_hooks() or [None])[0], "__self__", None)
        can_park = self._offloads and isinstance(packer, WaitingTensors | Ledger)
        for output in tree_leaves(outputs) if can_park else ():
            if isinstance(output, Tensor) and output.grad_fn and is_movable(output):
                output.grad_fn.register_hook(functools.partial(_note, self._spent, ref(output)))

    @contextlib.contextmanager
    def in_backward(self, shared: Sequence[Sequence[Sender]]) -> Iterator[None]:
        """`shared` has the senders of each gradient that is made in several parts."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._restore_outputs)
            for senders in shared if self._offloads else ():
                partial = _PartialSum(self._store, len(senders))
                for node, number in senders:
                    stack.enter_context(node.register_hook(functools.partial(partial.add, number)))
            yield

    def _restore_outputs(self) -> None:
        self._spent.clear()
        while self._parked:
            _unpark(self._parked.pop()())

    @internals.never_compiled
    def _pack(self, tensor: Tensor) -> Kept:
        if internals.in_backward():  # a recomputation, whose results are needed at once
            return Ledger.keep(tensor)
        kept = self._ledger.pack(tensor) if self._offloads else Ledger.keep(tensor)
        if kept.tensor is not tensor and tensor.layout == torch.strided and not tensor.is_nested:
            if (nbytes := tensor.numel() * tensor.itemsize) < SMALL_BYTES:
                self._small_bytes += nbytes
            elif (key := _key_of(tensor)) not in self._counted:
                self._counted.add(key)
                self.saved_bytes += nbytes
        return kept


def _key_of(tensor: Tensor) -> object:
    """Equal for saves of one storage. An address may be used again, but seldom for another size."""
    return (
        (memory_of(tensor), tensor.numel())
        if is_paged(tensor) or is_movable(tensor)
        else id(tensor)
    )


def _note(spent: list[ReferenceType[Tensor]], output: ReferenceType[Tensor], *_: object) -> None:
    spent.append(output)


class _PartialSum:
    """Does autograd's adding for it, in the same order, but in the store."""

    def __init__(self, store: Store, parts: int) -> None:
        self._store, self._left = store, parts
        self._sum: Tensor | None = None

    @internals.never_compiled
    def add(self, number: int, sent: tuple[Any, ...], received: object) -> tuple[Any, ...] | None:
        self._left -= 1
        if (part := sent[number]) is None:
            return None
        if self._left <= 0 or part.requires_grad or not (is_movable(part) and is_dense(part)):
            self._left, self._sum = 0, None  # autograd adds this and the rest
            return None
        if self._sum is None:
            copy = put_bytes(self._store, bytes_at(part, part.nbytes), "a partial gradient")
            self._sum = part = alias_like(copy, part)
        else:
            self._sum.add_(part)
            part = None
        return (*sent[:number], part, *sent[number + 1 :])


class _Parked(Tensor):
    """An ordinary tensor whose memory is in the store. Any use brings that back first."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        for operand in tree_leaves((args, kwargs)):
            _unpark(operand)
        with internals.below_torch_function():
            return function(*args, **(kwargs or {}))


def _park(tensor: Tensor, store: Store) -> set[Tensor]:
    """Parks it, with its base if it is a view, and returns those. Not if others use its memory."""
    storage, users = tensor.untyped_storage(), {tensor, internals.base_of(tensor)}
    is_alone = internals.storage_users(tensor) <= len(users) and storage.resizable()
    if not is_alone or any(type(user) is not Tensor for user in users):
        return set()
    copy = put_bytes(store, new_bytes(0, tensor.device).set_(storage), "a model's output")
    storage.resize_(0)
    for user in users:
        vars(user)["_parked"], user.__class__ = (storage, copy), _Parked
    return users


def _unpark(tensor: object) -> None:
    if isinstance(tensor, _Parked):
        storage, copy = vars(tensor)["_parked"]
        if not storage.nbytes():
            flat = get_bytes(copy, storage.device)
            storage.resize_(flat.nbytes)
            storage.copy_(flat.untyped_storage())
        tensor.__class__ = Tensor  # type: ignore[assignment]
        del vars(tensor)["_parked"]
