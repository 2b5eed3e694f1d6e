"""`__torch_dispatch__` for paged tensors: each operator is sorted once into a way of running it.

Views cost no I/O and stay paged, so autograd saves handles instead of weights. Other results are
ordinary tensors, except where they would add up to a copy of the model: optimizer state, the
results of `Module.to`, and autocast's casts.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from swapstore import internals
from swapstore.errors import SwapError
from swapstore.internals import Operator
from swapstore.paging.device import BACKENDS, has_tier, is_supported, resolve
from swapstore.paging.layouts import is_dense, span_bytes, tiles_of
from swapstore.paging.leasing import can_lease
from swapstore.paging.locations import IN_BLOCK, OnDemand, transition
from swapstore.paging.ops import experts
from swapstore.paging.ops.foreach import as_pending_factor, one_by_one, takes_pending_factor
from swapstore.paging.ops.operands import (
    Args,
    Call,
    Handler,
    Kwargs,
    cannot_resize,
    map_tensors,
    run_leased,
    run_reading,
    tensors_in,
)
from swapstore.paging.ops.tiled.operators import RANDOM_FILLS, run_oversize
from swapstore.paging.patches import heap
from swapstore.paging.storage import PagedStorage
from swapstore.paging.tensor import (
    PagedTensor,
    TiledTensor,
    alias_like,
    can_be_paged,
    covers_storage,
    is_paged,
    ordinary_copy,
    page_copy,
)
from swapstore.store import signals

aten = torch.ops.aten


def _names(names: str) -> set[str]:
    return {f"aten::{name}" for name in names.split()}


_UNDECLARED_VIEWS = _names("_unsafe_view unsafe_split unsafe_split_with_sizes")
_BLANK_FACTORIES = _names("empty_like zeros_like new_empty new_zeros new_empty_strided")
_FACTORIES = _BLANK_FACTORIES | _names(
    "ones_like full_like new_ones new_full rand_like randn_like randint_like"
)
_METADATA_ONLY = _names("is_pinned is_same_size is_set_to _has_same_storage_numel")
_OVERWRITES = _names("copy_ fill_ zero_") | RANDOM_FILLS
_RESIZES = _names("resize_ resize_as_ set_")
_LISTWISE = ("aten::_foreach_", "aten::_fused_ada", "aten::_fused_sgd", "aten::_amp_foreach_")
_RUNNING_STATISTICS = ("running_mean", "running_var")

_handlers: dict[int, Handler] = {}
_operators: dict[int, Operator] = {}


def dispatch(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    internals.honour_lazy_signs()
    # By id, since hashing an operator is a Python call. `_operators` keeps the ids unique.
    handler = _handlers.get(id(operator))
    if handler is None:
        handler, _operators[id(operator)] = _handler_for(operator), operator
        _handlers[id(operator)] = handler
    with signals.atomic:
        return handler(operator, args, kwargs)


def _handler_for(operator: Operator) -> Handler:
    """Chooses the handler. A few operators, like RMS norm, are composite on only some devices."""
    kinds = {kind: internals.is_composite(operator, kind) for kind in ("cpu", *BACKENDS)}
    if len(set(kinds.values())) == 1:
        return _handler_on("cpu", operator)
    handlers = {kind: _handler_on(kind, operator) for kind in kinds}

    def by_device(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        first = next(filter(is_paged, tensors_in((*args, *kwargs.values()))))
        return handlers[first.device.type](operator, args, kwargs)

    return by_device


def _handler_on(device_type: str, operator: Operator) -> Handler:
    name = internals.name_of(operator)
    writes = internals.written_arguments(operator)
    # These write without their schemas saying so.
    names = list(enumerate(internals.argument_names(operator)))
    if operator.namespace == "c10d":
        writes = names
    elif "batch_norm" in name and "backward" not in name:
        writes += [(i, argument) for i, argument in names if argument in _RUNNING_STATISTICS]
    compute: Handler = functools.partial(_compute, writes, name in _OVERWRITES)
    if not writes and internals.takes_only_single_tensors(operator):
        compute = _read

    if operator.namespace != "c10d" and "group_name" in internals.argument_names(operator):
        return functools.partial(_functional_collective, writes)
    if name.startswith("aten::_nested_view_from"):
        return _refuse_nesting
    if name == "fsdp::all_gather_copy_in":
        return _copy_in_shards
    if name in _RESIZES:
        return _resize
    if torch.Tag.inplace_view in operator.tags or name in _METADATA_ONLY:
        return _on_metadata
    if internals.is_composite(operator, device_type):
        return internals.decompose  # only seen in inference mode, where autograd has not done it
    if operator is aten.select.int:
        return _select
    if name == "aten::_grouped_mm":
        return functools.partial(experts.grouped_product, compute)
    if operator.is_view or name in _UNDECLARED_VIEWS:
        return _view
    if name in _FACTORIES:
        return _create
    if name.startswith(_LISTWISE):
        return functools.partial(one_by_one, compute, _page_result)
    if "linalg_" in name and writes:
        return functools.partial(_through_copies, compute)
    special = {
        aten.clone.default: _copy,
        aten._to_copy.default: _copy,
        aten.copy_.default: _assign,
        aten.mm.default: _product,
        aten.bmm.default: _product,
        aten.index.Tensor: experts.gather,
        aten._sparse_mm_reduce_impl.default: _reduce_sparse_product,
        aten.zero_.default: _zero,
        aten.mul_.Tensor: _scale,
        aten._cudnn_rnn.default: _recurrent,
    }
    return functools.partial(special[operator], compute) if operator in special else compute


def _read(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    result = run_reading(operator, args, kwargs)
    return _compute([], False, operator, args, kwargs) if result is NotImplemented else result


def _compute(
    writes: list[tuple[int, str]], overwrites: bool, operator: Operator, args: Args, kwargs: Kwargs
) -> Any:
    call = Call(operator, args, kwargs, writes, overwrites)
    paged = [tensor for tensor in call.tensors() if isinstance(tensor, PagedTensor)]
    if not paged:
        return operator(*args, **kwargs)
    for tensor in paged:
        if tensor._storage.location.placeholder:
            return _compute_on_placeholders(call, paged)
    sliced = any(tensor._storage.slices for tensor in paged)
    if sliced and (result := experts.run_on_slice(call, paged)) is not NotImplemented:
        return result
    return run_leased(call, paged) if can_lease(paged) else run_oversize(call, paged)


def _compute_on_placeholders(call: Call, paged: list[PagedTensor]) -> Any:
    """Runs a call on placeholders where it can, to keep random generators in step with rank 0."""
    written = call.written()
    forgetful = [t._storage for t in written if is_paged(t) and t._storage.location.placeholder]
    unreadable = [p for t in paged if (p := t._storage.location.placeholder) and not p.is_readable]
    if unreadable and not (written and len(forgetful) == len(written)):
        unreadable[0].raise_unless_readable()
    if can_lease(paged):
        result = run_leased(call, paged)
    else:
        result = written[0] if unreadable else run_oversize(call, paged)
    for storage in forgetful:
        storage.clear()
    return result


def _on_metadata(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    with internals.below_dispatch():
        return operator(*args, **kwargs)


def _view(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    source = args[0]
    if not isinstance(source, PagedTensor):
        return _compute([], False, operator, args, kwargs)
    # torch's own view kernels touch no data, so they can run on the memoryless storage.
    with internals.below_dispatch():
        views = operator(*args, **kwargs)
        if isinstance(views, Tensor):
            return _wrap_view(views, source._storage)
        return [_wrap_view(view, source._storage) for view in views]


def _select(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    if args[1] in (0, -3):
        experts.note_use(args[0])
    return _view(operator, args, kwargs)


def _wrap_view(plain: Tensor, storage: PagedStorage) -> PagedTensor:
    view = internals.retype(TiledTensor if storage.oversize else PagedTensor, plain)
    view._storage = storage
    return view


def _copy_in_shards(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """FSDP's copy before an all-gather, a shard at a time: they need not fit the pool together."""
    shards, gathered, sizes, count, rank = args
    own = gathered.narrow(0, count * rank, count)
    for place, shard in zip(own.split(sizes), shards, strict=True):
        place.copy_(shard)
    heap.note_traffic(2 * gathered.nbytes)  # FSDP is about to copy it out, and to free both
    return own, gathered


def _functional_collective(
    writes: list[tuple[int, str]], operator: Operator, args: Args, kwargs: Kwargs
) -> Any:
    """As DTensor's. It runs on after it returns, and so would outlast a lease."""
    call = Call(operator, args, kwargs, writes, False)
    copies = {id(t): ordinary_copy(t, t.device) for t in call.tensors() if is_paged(t)}

    def copy_of(tensor: Tensor) -> Tensor:
        return copies.get(id(tensor), tensor)

    options = {name: map_tensors(copy_of, value) for name, value in kwargs.items()}
    result = operator(*(map_tensors(copy_of, value) for value in args), **options)
    originals = {id(copy_of(tensor)): tensor for tensor in call.written() if is_paged(tensor)}
    for tensor in originals.values():
        tensor.copy_(internals.wait_for_tensor(copy_of(tensor)))
    return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)


def _refuse_nesting(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    name = next(filter(is_paged, args))._storage.name
    raise SwapError(
        f"A nested tensor cannot be a view of {name}, which is paged. Use a `.clone()`."
    )


def _resize(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    target, *others = args
    if operator is aten.set_.source_Tensor and is_paged(target):
        target.data = others[0]
        return target
    if internals.name_of(operator) != "aten::set_":
        if not is_paged(target):
            return _on_metadata(operator, args, kwargs)
        wanted = others[0].shape if isinstance(others[0], Tensor) else tuple(others[0])
        if wanted == target.shape:
            return target
    elif not is_paged(target):
        name = next(filter(is_paged, others))._storage.name
        raise SwapError(
            f"An ordinary tensor cannot be set to {name}, which is paged. Use `copy_`, or assign "
            "a `.clone()` of it to `.data`."
        )
    raise cannot_resize(operator, next(filter(is_paged, args)))


def _pages_results(source: PagedTensor, layout: Tensor) -> bool:
    if not layout.dim():
        return False
    return internals.making_training_state() or (
        source._storage.oversize and internals.in_backward()
    )


def _layout_of(operator: Operator, args: Args, kwargs: Kwargs) -> Tensor | None:
    """What a factory would return, on the meta device; None if that could not be paged."""
    device, layout = kwargs.get("device"), kwargs.get("layout")
    if (device and not is_supported(device)) or layout not in (None, torch.strided):
        return None
    options = kwargs | {"device": torch.device("meta"), "pin_memory": None}
    result: Tensor = _on_metadata(operator, args, options)
    return result


def _create(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    source = args[0]
    if internals.name_of(operator) in _BLANK_FACTORIES:
        empty = aten.empty_like.default if operator is aten.zeros_like.default else operator
        layout = _layout_of(empty, args, kwargs)
        if layout is not None and _pages_results(source, layout):
            size, device = span_bytes(layout), kwargs.get("device")
            return alias_like(
                source._storage.derive(size, "state of", "state", device=device), layout
            )
    return _page_result(source, _on_metadata(operator, args, kwargs))


def _page_result(source: Tensor, result: Tensor) -> Tensor:
    if is_paged(source) and can_be_paged(result) and _pages_results(source, result):
        size, device = span_bytes(result), result.device
        storage = source._storage.derive(size, "state of", "state", device=device)
        if storage.tier and is_dense(result):
            return alias_like(storage, result).copy_(result)  # it stays on the device
        return page_copy(result, storage)
    return result


def _copy(compute: Handler, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    source: PagedTensor = args[0]
    storage = source._storage
    # A copy that did not block could outlast its lease.
    options = {name: value for name, value in kwargs.items() if name != "non_blocking"}
    layout = _layout_of(aten.empty_like.default, args, options)
    if layout is not None and _pages_results(source, layout):
        device = resolve(options.get("device") or source.device)
        same_bytes = (layout.dtype, layout.stride()) == (source.dtype, source.stride())
        if device != source.device and same_bytes and covers_storage(source):
            return alias_like(storage.move_to(device), source)
        copy = storage.derive(layout.nbytes, device=device)
    elif layout is not None and _is_autocast(source, layout, options.get("device")):
        copy = storage.derive(layout.nbytes, "the cast of", "casts", recurs=True)
    elif can_lease([source]) and not _crosses(source, options.get("device") or source.device):
        return compute(operator, args, options)
    else:
        return _on_metadata(aten.empty_like.default, args, options).copy_(source)
    return alias_like(copy, layout).copy_(source)


def _assign(compute: Handler, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """`copy_`. Between the pool and a device it has to block, or it could outlast its lease."""
    target, source = args[:2]
    on_demand = is_paged(source) and isinstance(source._storage.location, OnDemand)
    crosses = _crosses(source, target.device) or _crosses(target, source.device)
    if crosses and source.layout == target.layout:
        source = source.expand(target.shape)
    elif not (on_demand and source.shape == target.shape):
        return compute(operator, args[:2], {})
    for tile in tiles_of(source):  # only the part that is wanted is read
        part: Any = source[tile]
        compute(operator, (target[tile], ordinary_copy(part) if is_paged(part) else part.cpu()), {})
    return target


def _crosses(tensor: Tensor, other: torch.device) -> bool:
    """Whether a copy would go between a device and a pool that is pinned for one. It could span
    two of the pool's registrations, and so has to pass through ordinary memory."""
    to_device = other.type != "cpu" and other.type in BACKENDS
    return to_device and is_paged(tensor) and tensor.is_cpu and has_tier(tensor._storage.store)


def _recurrent(compute: Handler, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """cuDNN packs a layer's weights into a buffer, which autograd keeps until backward."""
    *results, packed = compute(operator, args, kwargs)
    weight = next(filter(is_paged, args[1]), None)
    if weight is not None and torch.is_grad_enabled() and can_be_paged(packed):
        storage = weight._storage.derive(packed.nbytes, "the packed copy of", "casts", recurs=True)
        packed = alias_like(storage, packed).copy_(packed)
    return *results, packed


def _is_autocast(source: PagedTensor, layout: Tensor, device: torch.device | None) -> bool:
    """Whether this is autocast's cast of a weight, which it and then autograd would keep."""
    lowered = layout.dtype == torch.get_autocast_dtype(source.device.type) != source.dtype
    stays = device in (None, source.device)
    return lowered and stays and source.dim() > 1 and internals.in_autocast()


def _product(compute: Handler, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """`mm` and `bmm`. Outer products may be paged: factored optimizers keep one per weight."""
    result = compute(operator, args, kwargs)
    return _page_result(args[0], result) if args[0].shape[-1] == 1 else result


def _reduce_sparse_product(compute: Handler, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """The kernel keeps the indices that backward needs only if an operand requires a gradient,
    which a stand-in never does."""
    sparse, dense, *options = args
    if dense.requires_grad:
        sparse = sparse.detach().requires_grad_()
    return compute(operator, (sparse, dense, *options), kwargs)


def _through_copies(compute: Handler, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Runs a solver on copies of `out=`. It may set a conjugate flag, which a stand-in loses."""
    written = {name for _, name in internals.written_arguments(operator)}
    outs = {name: out for name, out in kwargs.items() if name in written and is_paged(out)}
    copies = {name: ordinary_copy(out, out.device) for name, out in outs.items()}
    result = compute(operator, args, kwargs | copies)
    for name, out in outs.items():
        if copies[name].shape != out.shape:
            raise cannot_resize(operator, out)
        out.copy_(copies[name])
    originals = {id(copies[name]): out for name, out in outs.items()}
    return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)


def _zero(compute: Handler, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    (target,) = args
    if not covers_storage(target):
        return compute(operator, args, kwargs)
    target._storage.clear()
    return target


def _scale(compute: Handler, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """`mul_`. Scaling a gradient, as clipping does, is put off: our Adam gets it for nothing."""
    target, factor = args
    number = as_pending_factor(factor, [target])
    if isinstance(number, float) and takes_pending_factor(target):
        storage = target._storage
        with transition:
            # Two factors in one would round otherwise than torch does.
            if storage.location is IN_BLOCK and storage.defer_scale(number, target.dtype):
                return target
    return compute(operator, args, kwargs)
