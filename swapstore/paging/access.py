"""What the other packages do with paged tensors, apart from computing with them.

Tensors go in and come out, so that `PagedStorage` stays inside `paging`.
"""

import contextlib
import math
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, SupportsFloat

import torch
from torch import Tensor

from swapstore import internals
from swapstore.errors import StorageError
from swapstore.kernels.rules import UpdateRule
from swapstore.paging.device import tier_for
from swapstore.paging.layouts import byte_range, is_flat, span_bytes
from swapstore.paging.locations import IN_BLOCK, InFile, transition
from swapstore.paging.reads import Watch
from swapstore.paging.shards import local_of, padded_count, with_padding, without_padding
from swapstore.paging.storage import StorageSnapshot
from swapstore.paging.tensor import PagedTensor, alias, alias_like, covers_storage, is_paged
from swapstore.store import Access, Store, Update


def paged_zeros(
    beside: PagedTensor, layout: Tensor, role: str = "a copy of", group: str = "copies"
) -> PagedTensor:
    """Laid out like `layout`, in the store and on the device of `beside`."""
    return alias_like(beside._storage.derive(span_bytes(layout), role, group), layout)


def zeros_for(parameter: PagedTensor, layout: Tensor, role: str, group: str) -> PagedTensor:
    """Laid out like the dense `layout`. If the parameter has padding, they have the same share."""
    count = layout.numel()
    if padded_count(parameter) > parameter.numel():
        rows = padded_count(parameter) // math.prod(parameter.shape[1:])
        count = rows * math.prod(layout.shape[1:])
    storage = parameter._storage.derive(count * layout.itemsize, role, group)
    if count > layout.numel():
        return without_padding(storage, layout.dtype, layout)
    return alias_like(storage, layout)


def memory_of(tensor: Tensor) -> int:
    """A number that is equal for live tensors that share memory, paged or not."""
    tensor = local_of(tensor)
    return id(tensor._storage) if is_paged(tensor) else internals.storage_key(tensor)


def identity_of(tensor: Tensor) -> object:
    """Equal for live tensors that are the same elements of the same memory, as tied weights are."""
    tensor = local_of(tensor)
    if not tensor.numel():
        return id(tensor)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return memory_of(tensor), *layout, tensor.is_conj(), tensor.is_neg()


def is_in_file(tensor: Tensor) -> bool:
    """Whether its values have yet to be loaded, so that taking a part reads only that part."""
    return is_paged(tensor) and isinstance(tensor._storage.location, InFile)


def load_part(target: Tensor, part: Tensor) -> None:
    """Fills a new tensor with a part of one that `is_in_file`, in place if that one would be."""
    location = part._storage.location if is_paged(part) else None
    whole = is_paged(target) and covers_storage(with_padding(target))  # type: ignore[arg-type]
    alike = target.dtype == part.dtype and is_flat(target) and is_flat(part) and part.numel()
    if is_paged(target) and whole and alike and isinstance(location, InFile) and location.spans:
        with transition:
            target._storage.clear()
            if target._storage.location is IN_BLOCK and target._storage.blocks.folders:
                target._storage.read_in_place(location.spans(*byte_range(part)))
                return
    target.copy_(part)


def read_bytes(tensor: PagedTensor, first: int, into: Tensor) -> None:
    """Fills a flat buffer from byte `first` of a contiguous tensor, past the pool. Thread-safe."""
    first += byte_range(tensor)[0]
    tensor._storage.read(first, first + len(into), into, cache=False)


def write_bytes(tensor: PagedTensor, first: int, source: Tensor) -> None:
    """The reverse of `read_bytes`. Threads may write different ranges of one tensor at once."""
    first += byte_range(tensor)[0]
    tensor._storage.write(first, first + len(source), source, cache=False)


@contextlib.contextmanager
def overwriting(tensors: Iterable[Tensor], advice: str) -> Iterator[None]:
    """For replacing all their values. If that fails halfway they are neither old nor new, so any
    later use of the paged ones raises with the `advice`."""
    tensors = [with_padding(local_of(tensor)) for tensor in tensors]
    storages = {tensor._storage for tensor in tensors if is_paged(tensor)}
    try:
        for tensor in tensors:
            if is_paged(tensor) and covers_storage(tensor):
                tensor._storage.clear()  # so the old bytes, which may be lost, are never read
        for blocks in {storage.blocks for storage in storages}:
            # Clearing waits for updates, and small tensors share pages until all are cleared.
            with contextlib.suppress(StorageError):
                blocks.finish_updates()
        torch.autograd.graph.increment_version([t for t in tensors if not t.is_inference()])
        yield
    except BaseException as error:
        error.add_note(advice)
        for storage in storages:
            with contextlib.suppress(StorageError):
                storage.drop_device_copy()
            with contextlib.suppress(StorageError):
                storage.blocks.mark_failed(storage.block, StorageError(advice))
        raise


class Snapshot:
    """A tensor's present values. A paged one's are copied only if it is about to change."""

    def __init__(self, tensor: Tensor) -> None:
        self._place = tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())
        self._values: StorageSnapshot | Tensor = (
            StorageSnapshot(tensor._storage) if is_paged(tensor) else tensor.detach().clone()
        )

    def is_surely(self, tensor: Tensor) -> bool:
        """Whether the tensor is known to have these values still, without reading any."""
        if isinstance(self._values, Tensor) or not is_paged(tensor):
            return False
        place = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        return tensor._storage is self._values.storage and place == self._place

    def values(self) -> Tensor:
        values = self._values
        return values if isinstance(values, Tensor) else alias(values.storage, *self._place)


class TensorUpdate(NamedTuple):
    """A rule's pass over whole tensors, one for each of its arrays."""

    operands: Sequence[PagedTensor]
    rule: UpdateRule


def can_queue(operands: Sequence[Tensor]) -> bool:
    """Whether each tensor is the whole of a block, and all are in one store."""
    paged = [tensor for tensor in operands if is_paged(tensor) and covers_storage(tensor)]
    if len(paged) < len(operands) or len({tensor._storage.blocks for tensor in paged}) > 1:
        return False
    return all(tensor._storage.prepare() is None for tensor in paged)


def queue_updates(updates: Sequence[TensorUpdate], key: Hashable, now: bool = False) -> None:
    """Has one store run them in the background, as its `update` does: all of them, or none."""
    queued, changing = [], []
    for operands, rule in updates:
        blocks = []
        for tensor, array in zip(operands, rule.arrays, strict=True):
            access = Access.WRITE if array.written else Access.READ
            blocks.append(tensor._storage.block_for_update(access))
            changing += [tensor._storage] * array.written
        queued.append(Update(blocks, operands[0].numel(), rule))
    updates[0].operands[0]._storage.blocks.update(queued, key, now)
    for storage in changing:
        storage.drop_device_copy()


def finish_updates(tensors: Iterable[Tensor]) -> None:
    """Waits for all updates in their stores, and raises if one has failed."""
    for blocks in {t._storage.blocks for t in map(local_of, tensors) if is_paged(t)}:
        blocks.finish_updates()


def leave_device(tensors: Iterable[Tensor]) -> None:
    """Empties the tiers that these are on. They come back as they are used."""
    for tier in {t._storage.tier for t in map(local_of, tensors) if is_paged(t)}:
        if tier:
            tier.empty()


def cache_bytes(tensors: Iterable[Tensor]) -> int | None:
    """How much stays at hand where the first paged one computes. None if none is paged."""
    storage = next((t._storage for t in map(local_of, tensors) if is_paged(t)), None)
    if storage is None:
        return None
    return min(storage.blocks.capacity, storage.tier.budget if storage.tier else sys.maxsize)


def difference(store: Store | None, first: Tensor, second: Tensor) -> SupportsFloat:
    """Zero if two ordinary tensors are equal. On a GPU it is fetched with the gradients' norms."""
    if (first.device, first.shape) != (second.device, second.shape):
        return 1
    tier = store and tier_for(store, first.device)
    return tier.sums.of((first != second).float()) if tier else not torch.equal(first, second)


def watch_of(weight: Tensor, start: bool = False) -> Watch | None:
    """The record of a paged weight's reads, if it has one or is to `start` one."""
    if not is_paged(local := local_of(weight)):
        return None
    if start and not local._storage.watch:
        local._storage.watch = Watch(local._storage.name)
    return local._storage.watch


def versions_of(tensors: Iterable[Tensor]) -> list[object]:
    """For each, a value that changes when it is edited. For a paged one, through `.data` too."""
    return [
        (id(t._storage), t._storage.version)
        if isinstance(t, PagedTensor)
        else (id(t), t.is_inference() or internals.version_of(t))
        for t in tensors
    ]
