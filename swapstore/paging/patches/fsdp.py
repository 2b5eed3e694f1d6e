"""Every use of FSDP2's private parts, so that a torch upgrade has one file to check.

A model may be paged before `fully_shard` or after it. Either way each rank's shard becomes a block,
while the weights that FSDP gathers for one layer are ordinary tensors. The patches leave a
parameter that is not paged to FSDP alone. A *record* is the `FSDPParam` of one parameter.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from swapstore import internals
from swapstore.errors import ConfigError
from swapstore.paging.device import resolve, tier_for
from swapstore.paging.gradients import gradient_dtype, page_gradients
from swapstore.paging.patches.guards import holds_paged
from swapstore.paging.shards import is_sharded, local_of, set_local
from swapstore.paging.storage import PagedStorage
from swapstore.paging.tensor import alias_like, is_paged
from swapstore.patching import Function, Patch
from swapstore.store import Store

_SHOWN = "_shown_whole"  # on a record, inside `showing_whole`
_COPYING = ("clone", "cpu", "detach", "float", "to")  # which then give ordinary tensors
_GRADIENT_DTYPE = "_chosen_grad_dtype"  # on a record, since `Module.to` resets a shard's own


def _paging_shard(their_init: Function) -> Function:
    @internals.makes_training_state
    def init(record: Any, parameter: Tensor, *args: Any, **kwargs: Any) -> None:
        if is_paged(parameter):
            _refuse_cpu_offload(record)
        their_init(record, parameter, *args, **kwargs)
        if is_paged(parameter):
            record._sharded_param_data._storage.block.rename(parameter._storage.name)
        _link(record)

    return init


def _keeping_shard(their_reset: Function) -> Function:
    @internals.makes_training_state
    def reset(record: Any) -> None:
        place = record._module_info
        present, data = getattr(place.module, place.param_name), record._sharded_param_data
        local = local_of(present)
        if not (is_paged(data) or is_paged(local)):
            their_reset(record)
            return
        if _SHOWN in vars(record):
            return
        if not is_sharded(present):
            record._setattr_on_modules(record.sharded_param)
            raise _replaced(record)
        in_place = is_paged(data) and is_paged(local) and local._storage is data._storage
        # FSDP would not recognise the padding that is there, and copy the shard to add it.
        if not (in_place and present is record.sharded_param):
            with torch.no_grad():
                their_reset(record)
        _link(record)

    return reset


def _reducing_to_gradient_dtype(their_post_backward: Function) -> Function:
    """FSDP knows no `grad_dtype`, and would round what it has reduced to the weights' dtype."""

    def post_backward(group: Any, *args: Any, **kwargs: Any) -> Any:
        for record in group.fsdp_params:
            shard = record.sharded_param
            wanted = gradient_dtype(shard)
            if wanted != shard.dtype and shard.requires_grad and is_paged(local_of(shard)):
                group._orig_dtype = wanted
                group._reduce_dtype = record.reduce_dtype = record.reduce_dtype or wanted
        return their_post_backward(group, *args, **kwargs)

    return post_backward


def set_gradient_dtype(parameter: Tensor, dtype: torch.dtype) -> None:
    """Sets `grad_dtype`, and for a shard has FSDP's record remember it."""
    parameter.grad_dtype = dtype
    if link := vars(parameter).get("_record"):
        vars(link())[_GRADIENT_DTYPE] = dtype


def is_paged_shard(parameter: Tensor) -> bool:
    return bool(vars(parameter).get("_record"))


def shown_whole(parameter: Tensor) -> Tensor | None:
    """The ordinary parameter in its place, inside `showing_whole`."""
    link = vars(parameter).get("_record")
    record = link and link()
    return vars(record).get(_SHOWN) if record else None


def has_shards(model: nn.Module) -> bool:
    return any(map(is_sharded, model.parameters())) or next(_records_in(model), None) is not None


def page_shards(model: nn.Module, store: Store) -> int:
    """Pages FSDP's shards in place, and returns how many. Those on the meta device become zeros."""
    if FSDP2.missing and has_shards(model):
        FSDP2.require()
    records = [record for record in _records_in(model) if not is_paged(record._sharded_param_data)]
    for record in records:
        _refuse_cpu_offload(record)
    for record in records:
        record.to_sharded()
        parameter, shape = record.sharded_param, record.padded_sharded_param_size
        layout = torch.empty(shape, dtype=parameter.dtype, device="meta")
        tier = tier_for(store, resolve(record.device))
        storage = PagedStorage(store, layout.nbytes, "a shard", "weights", tier=tier)
        with torch.no_grad():
            padded, dim = alias_like(storage, layout), record.fsdp_placement.dim
            local = padded.narrow(dim, 0, record.sharded_size[dim])
            record._sharded_param_data = padded.view(-1)
            if parameter.is_meta:
                sharded = record.to_sharded_dtensor(local)
                record.sharded_param = nn.Parameter(sharded, parameter.requires_grad)
                record._setattr_on_modules(record.sharded_param)
            else:
                set_local(parameter, local.copy_(local_of(parameter)))
        _link(record)
    return len(records)


@contextlib.contextmanager
def showing_whole(parameter: Any, whole: Tensor) -> Iterator[Tensor]:
    """Gives a sharded parameter's modules an ordinary one on `whole`, and replicates it there."""
    from torch.distributed.tensor import Replicate

    if not is_paged_shard(parameter):
        raise ConfigError("Only the parameters of a paged model can be gathered. Use full_tensor.")
    local, spec, record = parameter._local_tensor, parameter._spec, vars(parameter)["_record"]()
    replicated = copy.copy(spec)
    replicated.placements = (Replicate(),) * len(spec.placements)
    replicated.shard_order = ()
    parameter._local_tensor, parameter._spec = whole, replicated
    record._setattr_on_modules(shown := nn.Parameter(whole, parameter.requires_grad))
    vars(record)[_SHOWN] = shown
    vars(parameter).update({name: getattr(shown, name) for name in _COPYING})
    try:
        yield shown
        place = record._module_info
        modules = (place.module, *place.shared_modules)
        for present in map(getattr, modules, (place.param_name, *place.shared_param_names)):
            if present is not shown and present is not parameter:  # as `assign=True` leaves it
                if getattr(present, "shape", None) != shown.shape:
                    raise _replaced(record)
                shown.data = present.data
    finally:
        vars(record).pop(_SHOWN, None)
        for name in _COPYING:
            vars(parameter).pop(name, None)
        parameter._local_tensor, parameter._spec = local, spec
        record._setattr_on_modules(parameter)


def _outside_inference_mode(function: Function) -> Function:
    """The buffers that it makes are used again, perhaps by training after a first evaluation."""

    def outside(record: Any, *args: Any, **kwargs: Any) -> Any:
        if not (is_paged(record._sharded_param_data) and torch.is_inference_mode_enabled()):
            return function(record, *args, **kwargs)
        with torch.inference_mode(False), torch.no_grad():
            return function(record, *args, **kwargs)

    return outside


def _records_in(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            state = type(module)._get_fsdp_state(module)  # type: ignore[attr-defined]
            groups = getattr(state, "_fsdp_param_groups", None)
            for group in [state._fsdp_param_group] if groups is None else groups:
                yield from group.fsdp_params if group else ()


def _link(record: Any) -> None:
    parameter, data = record.sharded_param, record._sharded_param_data
    if is_paged(data) and is_paged(local_of(parameter)):
        count = local_of(parameter).numel()
        data._storage.unpadded_count = count if count < data.numel() else None
        vars(parameter)["_record"] = _Link(record)
        page_gradients(parameter)
        if (dtype := vars(record).get(_GRADIENT_DTYPE)) and parameter.grad_dtype != dtype:
            parameter.grad_dtype = dtype


class _Link(ref):  # type: ignore[type-arg]
    """From a parameter to FSDP's record of it. Pickles and copies leave it behind."""

    def __reduce__(self) -> Any:
        return type(None), ()


def _replaced(record: Any) -> ConfigError:
    place = record._module_info
    return ConfigError(
        f"{type(place.module).__name__}.{place.param_name} is sharded, and FSDP would drop the "
        "tensor that has replaced it. Replace it before the model is sharded, or copy values of "
        "the same shape into it, inside zero.GatheredParameters."
    )


def _refuse_cpu_offload(record: Any) -> None:
    if record.offload_to_cpu:
        raise ConfigError("A paged model is offloaded already. Remove FSDP's CPUOffloadPolicy.")


_RECORD = "_fully_shard._fsdp_param.FSDPParam"
_GROUP = "_fully_shard._fsdp_param_group.FSDPParamGroup"
_USED = "_sharded_param_data sharded_param sharded_size padded_sharded_param_size to_sharded"
_USED += " to_sharded_dtensor _setattr_on_modules"
FSDP2 = Patch(
    "FSDP2",
    "Wrappers on the methods that shard a parameter, gather it, and reduce its gradient",
    "They page the shards of a paged model, and follow their `grad_dtype`.",
    module="torch.distributed.fsdp",
    wraps={
        f"{_RECORD}._init_sharded_param": _paging_shard,
        f"{_RECORD}.reset_sharded_param": _keeping_shard,
        f"{_RECORD}.init_all_gather_outputs": _outside_inference_mode,
        f"{_RECORD}.init_unsharded_param": _outside_inference_mode,
        f"{_GROUP}.post_backward": _reducing_to_gradient_dtype,
    },
    needs=["FSDPModule._get_fsdp_state", *(f"{_RECORD}.{name}" for name in _USED.split())],
    refuses={f"fully_shard|{_RECORD}.__init__": holds_paged},
)
