"""Runs one operation on real memory: the pool's under a lease, or else a copy outside it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swapstore import internals
from swapstore.errors import BudgetError, SwapError
from swapstore.paging.device.tier import Tier
from swapstore.paging.layouts import byte_range, new_bytes, span_bytes, view_on
from swapstore.paging.leasing import lease, lease_offsets
from swapstore.paging.locations import IN_BLOCK
from swapstore.paging.patches import heap
from swapstore.paging.storage import PagedStorage
from swapstore.paging.tensor import PagedTensor, alias_like, covers_storage, is_paged
from swapstore.sizes import MIB, TENSOR_ALIGNMENT, format_size
from swapstore.store import Access
from swapstore.store.budget import with_staging

Args = Sequence[Any]
Kwargs = dict[str, Any]
Handler = Callable[[internals.Operator, Args, Kwargs], Any]


class Call(NamedTuple):
    operator: internals.Operator
    args: Args
    kwargs: Kwargs
    writes: Sequence[tuple[int, str]] = ()  # positions and names of the arguments it changes
    overwrites: bool = False  # it sets every element of its first argument, and reads none

    def tensors(self) -> list[Tensor]:
        return tensors_in((*self.args, *self.kwargs.values()))

    def written(self) -> list[Tensor]:
        args, kwargs = self.args, self.kwargs
        return tensors_in(args[i] if i < len(args) else kwargs.get(name) for i, name in self.writes)

    def replacing(self, replace: Callable[[Tensor], Tensor]) -> "Call":
        args = [map_tensors(replace, value) for value in self.args]
        kwargs = {name: map_tensors(replace, value) for name, value in self.kwargs.items()}
        return Call(self.operator, args, kwargs, self.writes, self.overwrites)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among the values. They nest only in lists, so this beats a pytree walk."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, item) for item in value])
    return value


def plan_accesses(call: Call, paged: Sequence[PagedTensor]) -> dict[PagedStorage, Access]:
    accesses = {tensor._storage: Access.READ for tensor in paged}
    if call.writes:
        for tensor in call.written():
            if isinstance(tensor, PagedTensor):
                storage = tensor._storage
                heap.note_traffic(tensor.nbytes)
                alone = call.overwrites and sum(t._storage is storage for t in paged) == 1
                whole = alone and covers_storage(tensor)
                accesses[storage] = Access.OVERWRITE if whole else Access.WRITE
    return accesses


def run_reading(operator: internals.Operator, args: Args, kwargs: Kwargs) -> Any:
    """The common case, kept short: the operator only reads, takes its tensors as single positional
    arguments, and they are in their blocks in one pool. Otherwise returns NotImplemented."""
    paged, positions, accesses, size = [], [], {}, 0
    blocks = None
    for position, value in enumerate(args):
        if isinstance(value, PagedTensor):
            storage = value._storage
            blocks = blocks or storage.blocks
            if storage.location is not IN_BLOCK or storage.tier or storage.blocks is not blocks:
                return NotImplemented
            if storage.slices:
                return NotImplemented
            if storage.watch:
                storage.watch.note_read()
            paged.append(value)
            positions.append(position)
            accesses[storage.block] = Access.READ
            size += storage.block.footprint
    if not blocks or size > blocks.capacity or len(accesses) < len(paged):
        return NotImplemented
    with blocks.lease(accesses) as offsets:
        reals = list(map(_in_pool, paged, offsets))
        real_args = list(args)
        for position, real in zip(positions, reals, strict=True):
            real_args[position] = real
        result = operator(*real_args, **kwargs)
        if type(result) is Tensor and result.layout == torch.strided:
            address = result.data_ptr() - blocks.address
            if not (0 <= address < len(blocks.memory) or result.is_nested):
                return result
        return _outlive_lease(result, paged, reals)


def run_leased(call: Call, paged: Sequence[PagedTensor]) -> Any:
    accesses = plan_accesses(call, paged)
    if in_pool := lease_offsets(accesses):
        with in_pool as offsets:
            places = dict(zip(accesses, offsets, strict=True))
            return run_on(call, paged, [_in_pool(t, places[t._storage]) for t in paged])

    tiers = {storage.tier for storage in accesses if storage.tier}
    started = False

    def attempt() -> Any:
        nonlocal started
        with lease(accesses) as memories:
            reals = [view_on(memories[tensor._storage], tensor) for tensor in paged]
            started = True
            return run_on(call, paged, reals)

    # An operation that writes may have done half of it.
    return retry_out_of_memory(tiers, attempt, lambda: not (started and call.writes))


def retry_out_of_memory(
    tiers: Collection[Tier], attempt: Callable[[], Any], may_repeat: Callable[[], bool]
) -> Any:
    """If the device runs out of memory, drops what is cached there and tries once more."""
    try:
        return attempt()
    except torch.OutOfMemoryError as error:
        if not may_repeat():
            _explain(error, tiers)
            raise
    for tier in tiers:  # outside the handler, whose traceback keeps the first attempt's memory
        tier.relieve()
    try:
        return attempt()
    except torch.OutOfMemoryError as error:
        _explain(error, tiers)
        raise


def _explain(error: BaseException, tiers: Collection[Tier]) -> None:
    error.args = ("\n".join([str(error), *(tier.explain_shortage() for tier in tiers)]),)


def run_on_copies(call: Call, paged: Sequence[PagedTensor], limit: int) -> Any:
    """Copies just the bytes that the operands span, up to `limit`, and copies back the changes."""
    spans: dict[PagedStorage, tuple[int, int]] = {}
    for tensor in paged:
        first, end = byte_range(tensor)
        known_first, known_end = spans.get(tensor._storage, (first, end))
        spans[tensor._storage] = min(first, known_first), max(end, known_end)
    needed = sum(end - first for first, end in spans.values())
    if needed > limit:
        raise _too_large(call, paged, needed)

    accesses = plan_accesses(call, paged)
    target = paged[0]
    unread = (
        call.overwrites
        and target is call.args[0]
        and target.nbytes == span_bytes(target)
        and sum(t._storage is target._storage for t in paged) == 1
    )
    copies = {}
    for storage, (first, end) in spans.items():
        copies[storage] = _like_range(storage, first, end)
        if not (unread and storage is target._storage):
            storage.read(first, end, copies[storage])
    reals = [view_on(copies[t._storage], t, spans[t._storage][0]) for t in paged]
    result = run_on(call, paged, reals)
    for storage, (first, end) in spans.items():
        if accesses[storage] is not Access.READ:
            storage.write(first, end, copies[storage])
    return result


def copy_out(tensor: PagedTensor) -> Tensor:
    """A stand-in outside the pool, with the same strides and alignment."""
    storage, (first, end) = tensor._storage, byte_range(tensor)
    memory = _like_range(storage, first, end)
    storage.read(first, end, memory)
    return view_on(memory, tensor, first)


def _like_range(storage: PagedStorage, first: int, end: int) -> Tensor:
    padding = first % TENSOR_ALIGNMENT  # kept, as some kernels' rounding depends on it
    return new_bytes_for(storage, padding + end - first)[padding:]


def new_bytes_for(storage: PagedStorage, count: int) -> Tensor:
    """New memory on the storage's device, outside any budget."""
    tiers = [storage.tier] if storage.tier else []
    memory: Tensor = retry_out_of_memory(
        tiers, lambda: new_bytes(count, storage.device), lambda: True
    )
    return memory


def _in_pool(tensor: PagedTensor, offset: int) -> Tensor:
    storage, dtype = tensor._storage, tensor.dtype
    if not storage.nbytes or dtype.is_complex or tensor.is_neg():
        memory = storage.blocks.memory[offset : offset + storage.block.nbytes]
        return view_on(torch.frombuffer(memory, dtype=torch.uint8), tensor)
    count = storage.nbytes // dtype.itemsize
    flat = torch.frombuffer(storage.blocks.memory, dtype=dtype, count=count, offset=offset)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def run_on(call: Call, paged: Sequence[PagedTensor], reals: Sequence[Tensor]) -> Any:
    """Runs the call with `reals` standing in for `paged`, its paged operands in order."""
    remaining = iter(reals)
    operator, args, kwargs, writes, _ = call.replacing(
        lambda tensor: next(remaining) if isinstance(tensor, PagedTensor) else tensor
    )
    try:
        result = operator(*args, **kwargs)
    except RuntimeError as error:
        if writes and "not resizable" in str(error):
            raise cannot_resize(
                operator, next(filter(is_paged, [*call.written(), *paged]))
            ) from error
        raise
    if writes:
        if operator.namespace == "c10d":
            internals.wait_for_collective(result)
        for tensor, real in zip(paged, reals, strict=True):
            if real.shape != tensor.shape:
                raise cannot_resize(operator, tensor)
    return _outlive_lease(result, paged, reals)


def cannot_resize(operator: internals.Operator, tensor: PagedTensor) -> SwapError:
    return SwapError(
        f"{operator} would resize or move the memory of {tensor._storage.name}, which is "
        "paged. Assign a new tensor to its `.data` instead."
    )


def _outlive_lease(result: Any, paged: Sequence[PagedTensor], reals: Sequence[Tensor]) -> Any:
    """Turns outputs that share a stand-in's memory into paged views."""

    def replace(output: Tensor) -> Tensor:
        for tensor, real in zip(paged, reals, strict=True):
            if output is real:
                return tensor
        if output.layout != torch.strided or output.is_nested:
            return output.clone()  # a sparse result may be built on its input's values
        for tensor, real in zip(paged, reals, strict=True):
            if internals.same_storage(output, real):
                shift = byte_range(tensor)[0] + byte_range(output)[0] - byte_range(real)[0]
                return alias_like(tensor._storage, output, max(0, shift) // output.itemsize)
        return output

    return map_tensors(replace, result)


def _too_large(call: Call, paged: Sequence[PagedTensor], needed: int) -> BudgetError:
    largest = max(paged, key=span_bytes)
    blocks = largest._storage.blocks
    share = max(1, round(blocks.budget / blocks.capacity))  # a client gets part of a pool
    enough = with_staging(needed * share) // MIB + 2
    return BudgetError(
        f"{call.operator} needs {format_size(needed)} at once, most of it for "
        f"{largest._storage.name} {tuple(largest.shape)}, and cannot work in tiles. "
        f"host_memory is {format_size(blocks.budget)}; raise it to at least {enough}MiB."
    )
