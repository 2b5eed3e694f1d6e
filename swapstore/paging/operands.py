"""Runs one operation on real memory: the pool's under a lease, or else a copy outside it."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swapstore.errors import BudgetError, SwapError
from swapstore.paging import heap, internals
from swapstore.paging.backing import Backing, new_bytes, transition
from swapstore.paging.device.tier import Tier
from swapstore.paging.layouts import byte_range, span_bytes, view_on
from swapstore.paging.tensor import PagedTensor, alias_like, covers_backing, is_paged
from swapstore.sizes import MIB, TENSOR_ALIGNMENT, format_size
from swapstore.store import Access, Block, Blocks

Args = Sequence[Any]
Kwargs = dict[str, Any]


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
    """Operators nest no deeper than lists of lists, so this beats a general pytree walk."""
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


def plan_accesses(call: Call, paged: Sequence[PagedTensor]) -> dict[Backing, Access]:
    accesses = {tensor._backing: Access.READ for tensor in paged}
    for backing in accesses:
        if backing.is_unsettled:
            backing.before_reading()
    if call.writes:
        for tensor in call.written():
            if isinstance(tensor, PagedTensor):
                backing = tensor._backing
                backing.before_changing()
                heap.note_traffic(tensor.nbytes)
                alone = call.overwrites and sum(t._backing is backing for t in paged) == 1
                whole = alone and covers_backing(tensor)
                accesses[backing] = Access.OVERWRITE if whole else Access.WRITE
    return accesses


def can_lease(paged: Sequence[PagedTensor]) -> bool:
    for tensor in paged:
        if tensor._backing.loan is not None:
            tensor._backing.repay()  # now, or its block would need room that was not counted
    stores: dict[Blocks, list[Block]] = {}
    tiers: dict[Tier, int] = {}
    for backing in {tensor._backing for tensor in paged}:
        if backing.loan is not None:
            continue
        if backing.block.footprint > backing.blocks.capacity:
            return False
        if backing.tier:  # then they pass through the pool one at a time
            tiers[backing.tier] = tiers.get(backing.tier, 0) + backing.nbytes
        else:
            stores.setdefault(backing.blocks, []).append(backing.block)
    on_cards = all(nbytes <= tier.budget for tier, nbytes in tiers.items())
    return on_cards and all(store.fits(blocks) for store, blocks in stores.items())


def run_reading(operator: internals.Operator, args: Args, kwargs: Kwargs) -> Any:
    """The common case, kept short: the operator only reads, takes its tensors as single positional
    arguments, and they are at rest in one store. Otherwise returns NotImplemented."""
    paged, positions, accesses, size = [], [], {}, 0
    blocks = None
    for position, value in enumerate(args):
        if isinstance(value, PagedTensor):
            backing = value._backing
            blocks = blocks or backing.blocks
            if backing.is_unsettled or backing.tier or backing.blocks is not blocks:
                return NotImplemented
            paged.append(value)
            positions.append(position)
            accesses[backing.block] = Access.READ
            size += backing.block.footprint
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
    blocks = paged[0]._backing.blocks
    if all(b.blocks is blocks and b.loan is None and not b.tier for b in accesses):
        with blocks.lease({b.block: access for b, access in accesses.items()}) as offsets:
            places = dict(zip(accesses, offsets, strict=True))
            return _run(call, paged, [_in_pool(t, places[t._backing]) for t in paged])

    tiers = {backing.tier for backing in accesses if backing.tier}
    started = False

    def attempt() -> Any:
        nonlocal started
        with holding(accesses) as memories:
            reals = [view_on(memories[tensor._backing], tensor) for tensor in paged]
            started = True
            return _run(call, paged, reals)

    # An operation that writes may have done half of it.
    return sparing_the_card(tiers, attempt, lambda: not (started and call.writes))


@contextlib.contextmanager
def holding(
    accesses: dict[Backing, Access], lasting: bool = False
) -> Iterator[dict[Backing, Tensor]]:
    """Each backing's bytes, where its operations run: on loan, on a card, or in a pool."""
    memories = {}
    with contextlib.ExitStack() as stack:
        for backing in (b for b in accesses if b.loan is not None):
            with transition:  # neither the loan nor `resident` may end under the operation
                if backing.loan is not None:
                    memories[backing] = backing.loan.detach()
                    stack.enter_context(backing.residents or contextlib.nullcontext())
        # The cards come first: their porters could be waiting for the room that a lease takes.
        for tier in {backing.tier for backing in accesses if backing.tier}:
            on_card = {b: a for b, a in accesses.items() if b.tier is tier and b not in memories}
            memories |= stack.enter_context(tier.holding(on_card, lasting))
        for blocks in sorted({b.blocks for b in accesses if b not in memories}, key=id):
            here = [b for b in accesses if b.blocks is blocks and b not in memories]
            lease = blocks.lease({b.block: accesses[b] for b in here}, lasting)
            for backing, offset in zip(here, stack.enter_context(lease), strict=True):
                span = blocks.memory[offset : offset + backing.block.nbytes]
                with torch.inference_mode(False):
                    memories[backing] = torch.frombuffer(span, dtype=torch.uint8)
        yield memories


def sparing_the_card(
    tiers: Collection[Tier], attempt: Callable[[], Any], may_repeat: Callable[[], bool]
) -> Any:
    """If the card runs out of memory, drops what is cached there and tries once more."""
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
    spans: dict[Backing, tuple[int, int]] = {}
    for tensor in paged:
        first, end = byte_range(tensor)
        known_first, known_end = spans.get(tensor._backing, (first, end))
        spans[tensor._backing] = min(first, known_first), max(end, known_end)
    needed = sum(end - first for first, end in spans.values())
    if needed > limit:
        raise _too_large(call, paged, needed)

    accesses = plan_accesses(call, paged)
    target = paged[0]
    unread = (
        call.overwrites
        and target is call.args[0]
        and target.nbytes == span_bytes(target)
        and sum(t._backing is target._backing for t in paged) == 1
    )
    copies = {}
    for backing, (first, end) in spans.items():
        padding = first % TENSOR_ALIGNMENT  # kept, as some kernels' rounding depends on it
        copies[backing] = new_bytes_for(backing, padding + end - first)[padding:]
        if not (unread and backing is target._backing):
            backing.read(first, end, copies[backing])
    reals = [view_on(copies[t._backing], t, spans[t._backing][0]) for t in paged]
    result = _run(call, paged, reals)
    for backing, (first, end) in spans.items():
        if accesses[backing] is not Access.READ:
            backing.write(first, end, copies[backing])
    return result


def new_bytes_for(backing: Backing, count: int) -> Tensor:
    """On the backing's device, outside any budget."""
    tiers = [backing.tier] if backing.tier else []
    memory: Tensor = sparing_the_card(tiers, lambda: new_bytes(count, backing.device), lambda: True)
    return memory


def _in_pool(tensor: PagedTensor, offset: int) -> Tensor:
    backing, dtype = tensor._backing, tensor.dtype
    if not backing.nbytes or dtype.is_complex or tensor.is_neg():
        memory = backing.blocks.memory[offset : offset + backing.block.nbytes]
        return view_on(torch.frombuffer(memory, dtype=torch.uint8), tensor)
    count = backing.nbytes // dtype.itemsize
    flat = torch.frombuffer(backing.blocks.memory, dtype=dtype, count=count, offset=offset)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _run(call: Call, paged: Sequence[PagedTensor], reals: Sequence[Tensor]) -> Any:
    """`paged` lists the call's paged operands in order, and `reals` their stand-ins."""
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
        f"{operator} would resize or move the memory of {tensor._backing.block.name}, which is "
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
                return alias_like(tensor._backing, output, max(0, shift) // output.itemsize)
        return output

    return map_tensors(replace, result)


def _too_large(call: Call, paged: Sequence[PagedTensor], needed: int) -> BudgetError:
    largest = max(paged, key=span_bytes)
    blocks = largest._backing.blocks
    share = max(1, round(blocks.budget / blocks.capacity))  # a client gets part of a pool
    enough = needed * share * 10 // 9 // MIB + 2
    return BudgetError(
        f"{call.operator} needs {format_size(needed)} at once, most of it for "
        f"{largest._backing.block.name} {tuple(largest.shape)}, and cannot work in tiles. "
        f"host_memory is {format_size(blocks.budget)}; raise it to at least {enough}MiB."
    )
