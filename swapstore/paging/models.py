"""Paging a model in place, while it is built or afterwards, and turning it back."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from swapstore import internals, kernels, patching
from swapstore.errors import ConfigError, SwapError
from swapstore.log import announce
from swapstore.paging.device import Device, resolve, tier_for
from swapstore.paging.gradients import paged_gradient, stop_paging_gradients
from swapstore.paging.layouts import byte_range, new_bytes, view_on
from swapstore.paging.locations import Location, Placeholder
from swapstore.paging.patches import catalog, heap, quantized
from swapstore.paging.patches.fsdp import has_shards, page_shards
from swapstore.paging.patches.guards import NO_DDP, refuse_partitioned
from swapstore.paging.shards import local_of
from swapstore.paging.storage import PagedStorage
from swapstore.paging.tensor import (
    OWN_ATTRIBUTES,
    PagedTensor,
    alias_like,
    can_be_paged,
    is_paged,
    is_resident,
    paged_class,
)
from swapstore.sizes import format_size
from swapstore.store import Store, blocks_of

Model = TypeVar("Model", bound=nn.Module)

_RETRIED = 8  # how many of the latest shared parameters `building` looks at again
_SHARED_ALIGNMENT = 16  # of the widest dtype


def offload(
    model: Model, store: Store, device: Device = None, device_memory: int | str | None = None
) -> Model:
    """Moves a model's parameters into the store, in place, and returns the model.

    Parameter objects keep their identity, so an optimizer made earlier still works. Buffers stay
    ordinary, and meta, lazy and already paged parameters are not paged. The model computes on
    `device`, by default where it is now, and keeps up to `device_memory` of weights there.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"offload takes a torch.nn.Module, not {type(model).__name__}.")
    target = _open_tier(store, device, device_memory, accelerator_of(model))
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise ConfigError(NO_DDP)
    refuse_partitioned(model)
    patching.install(*catalog.FOR_MODELS)
    count = page_shards(model, store) + page_parameters(model.named_parameters(), store)
    if target:
        _move(model, target)
    quantized.follow_weights(model)
    if count:
        heap.start_afresh()
        summarize([model], store)
    _name_blocks(model)
    return model


def building(
    store: Store, device: Device = None, device_memory: int | str | None = None
) -> contextlib.AbstractContextManager[None]:
    """Inside this context, each parameter that this thread gives a module goes to the store.

    The modules are initialised where torch makes them, and move to `device` as the context ends.
    """
    return building_with(store, device, device_memory)


@contextlib.contextmanager
def building_with(
    store: Store,
    device: Device = None,
    device_memory: int | str | None = None,
    keeps_values: bool = True,
) -> Iterator[None]:
    """`building`. Without `keeps_values`, the parameters are placeholders for another rank's."""
    placeholder = None if keeps_values else Placeholder()
    target = _open_tier(store, device, device_memory, torch.get_default_device())
    thread = threading.get_ident()
    parents: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
    children: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
    # Paging a parameter whose memory another tensor shares would hide that tensor's later edits.
    shared: list[tuple[str, Tensor]] = []

    def on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if threading.get_ident() == thread and can_be_paged(parameter):
            parents[id(module)] = module
            recent = [*shared[-_RETRIED:], (f"{type(module).__name__}.{name}", parameter)]
            alone = [not internals.shares_storage(tensor) for _, tensor in recent]
            shared[-_RETRIED:] = [
                pair for pair, free in zip(recent, alone, strict=True) if not free
            ]
            ready = [pair for pair, free in zip(recent, alone, strict=True) if free]
            page_parameters(ready, store, placeholder)

    def on_module(module: nn.Module, name: str, child: nn.Module | None) -> None:
        if threading.get_ident() == thread and child is not None:
            parents[id(module)], children[id(child)] = module, child

    with (
        module_hooks.register_module_parameter_registration_hook(on_parameter),
        module_hooks.register_module_module_registration_hook(on_module),
    ):
        yield
    page_parameters(shared, store, placeholder)
    heap.start_afresh()
    roots = [module for key, module in parents.items() if key not in children]
    for root in roots:
        _name_blocks(root)
        if target:
            _move(root, target)
        quantized.follow_weights(root)
    if placeholder:
        placeholder.is_readable = False
    else:
        summarize(roots, store)


def materialize(model: Model) -> Model:
    """Turns a paged model into an ordinary one, in place, and returns it."""
    if has_shards(model):
        raise ConfigError("A sharded model cannot be materialized. Use swapstore.export_weights.")
    memories: dict[PagedStorage, Tensor] = {}

    def ordinary(tensor: PagedTensor) -> Tensor:
        storage = tensor._storage
        if storage.location.memory is not None:
            return view_on(storage.location.memory, tensor)  # still shared with what it aliases
        if storage not in memories:
            memories[storage] = new_bytes(storage.nbytes, storage.device)
            storage.read(0, storage.nbytes, memories[storage], cache=False)
        return view_on(memories[storage], tensor)

    for name, parameter in model.named_parameters():
        if is_resident(parameter) or is_resident(parameter.grad):
            raise SwapError(f"{name} is resident. Call materialize after that context has ended.")
    for parameter in model.parameters():
        if is_paged(parameter.grad):
            parameter.grad = ordinary(parameter.grad)
        if is_paged(parameter):
            _make_ordinary(parameter, ordinary(parameter))
        for owner, name in quantized.parts_of(parameter):
            if is_paged(part := getattr(owner, name)):
                setattr(owner, name, ordinary(part))
    quantized.follow_weights(model)
    return model


def retire(parameter: Tensor) -> list[Callable[..., None]]:
    """Frees a parameter that has been replaced, so that any use shows. Returns the user's hooks."""
    parameter.grad = None
    _make_ordinary(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))
    return list(internals.accumulate_hooks(parameter).values())


def store_of(parameters: Iterable[Tensor]) -> Store | None:
    """The store of the first paged parameter."""
    return next((p._storage.store for p in map(local_of, parameters) if is_paged(p)), None)


def accelerator_of(model: nn.Module) -> torch.device | None:
    return next((p.device for p in model.parameters() if not (p.is_cpu or p.is_meta)), None)


def page_parameters(
    named: Iterable[tuple[str, Tensor]], store: Store, location: Location | None = None
) -> int:
    """Pages those that can be, in place, and returns how many. Shared memory stays shared.

    With a `location`, their values are there, and are not copied.
    """
    patching.install(*catalog.FOR_MODELS)
    named = list(named)
    by_storage: dict[int, dict[int, tuple[str, Tensor]]] = {}
    for name, parameter in named:
        if can_be_paged(parameter):
            sharers = by_storage.setdefault(internals.storage_key(parameter), {})
            sharers[id(parameter)] = name, parameter
    for sharers in by_storage.values():
        cluster: list[tuple[str, Tensor]] = []
        cluster_end = 0
        for name, parameter in sorted(sharers.values(), key=lambda pair: byte_range(pair[1])):
            first, end = byte_range(parameter)
            if cluster and first >= cluster_end:
                _page_overlapping(cluster, cluster_end, store, location)
                cluster = []
            cluster.append((name, parameter))
            cluster_end = max(cluster_end, end)
        _page_overlapping(cluster, cluster_end, store, location)
    parts = sum(quantized.page_parts(n, p, store) for n, p in named if quantized.is_quantized(p))
    return sum(map(len, by_storage.values())) + parts


def _make_ordinary(parameter: Tensor, values: Tensor) -> None:
    cls = parameter._ordinary_class if is_paged(parameter) else type(parameter)
    with torch.inference_mode(parameter.is_inference()):
        internals.become(parameter, values, cls)
    stop_paging_gradients(parameter)
    for name in OWN_ATTRIBUTES:
        vars(parameter).pop(name, None)


def _page_overlapping(
    named: list[tuple[str, Tensor]], end: int, store: Store, location: Location | None
) -> None:
    name, lowest = named[0]
    first = byte_range(lowest)[0]
    if len(named) > 1:
        first -= first % _SHARED_ALIGNMENT
    storage = PagedStorage(
        store, end - first, name, "weights", tier_for(store, lowest.device), location
    )
    if not location:
        memory = new_bytes(0, lowest.device).set_(lowest.untyped_storage())
        storage.write(0, end - first, memory[first:end])
    for _, parameter in named:
        offset = (byte_range(parameter)[0] - first) // parameter.itemsize
        with torch.inference_mode(parameter.is_inference()):
            paged = alias_like(storage, parameter, offset)
            internals.become(parameter, paged, paged_class(storage, type(parameter)))
        assert is_paged(parameter)
        parameter._storage = storage
        parameter._is_param = True
        gradient = parameter.grad
        if gradient is not None and not gradient.requires_grad and can_be_paged(gradient):
            parameter.grad = paged_gradient(parameter, gradient)


def _open_tier(
    store: Store, device: Device, device_memory: int | str | None, present: torch.device | None
) -> torch.device | None:
    """Returns the device to move to, if one was asked for."""
    blocks_of(store).raise_if_closed()
    target = None if device is None else resolve(device)
    if target or device_memory is not None:
        tier_for(store, target or resolve(present or "cpu"), device_memory)
    return target


def _move(model: nn.Module, device: torch.device) -> None:
    """As `model.to(device)`, which would fail on a meta parameter."""
    if any(not t.is_meta and t.device != device for t in (*model.parameters(), *model.buffers())):
        internals.apply_to_tensors(model, lambda t: t if t.is_meta else t.to(device))


def _name_blocks(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if is_paged(local := local_of(parameter)):
            local._storage.block.rename(name)


def _values_of(parameter: Tensor) -> Tensor:
    parts = [] if is_paged(parameter) else quantized.parts_of(parameter)
    return getattr(*parts[0]) if parts else local_of(parameter)


def summarize(models: list[nn.Module], store: Store) -> None:
    """Prints the one line that tells a user what was paged, where to, and how."""
    parameters = {id(p): _values_of(p) for model in models for p in model.parameters()}.values()
    paged = [p for p in parameters if is_paged(p) and p._storage.store is store]
    if not paged:
        return
    blocks = blocks_of(store)
    where = ", ".join(map(repr, blocks.folders)) or "RAM only"
    loose = "not pinned (slower if the system swaps it out; see ulimit -l)"
    tiers = dict.fromkeys(p._storage.tier for p in paged if p._storage.tier)
    pinned = "pinned" if blocks.arena.locked else "pinned as it fills" if tiers else loose
    pool = f"{format_size(blocks.budget)} pool, {pinned}"
    devices = "".join(
        f"; up to {format_size(tier.budget)} on {tier.device}"
        + " until the first step" * tier.limit.is_provisional
        for tier in tiers
    )
    share = "this rank's " if any(map(has_shards, models)) else ""
    skipped = len(parameters) - len(paged)
    announce(
        f"swapstore: paging {share}{sum(p.numel() for p in paged):,} parameters "
        f"({len(paged):,} tensors, {format_size(sum(p.nbytes for p in paged))}"
        f"{f'; {skipped:,} other tensors are not paged' if skipped else ''}) "
        f"with their gradients and optimizer state to {where}; {pool}; I/O: {blocks.io_method}; "
        f"SIMD: {kernels.LEVELS[kernels.level]}{devices}"
    )
