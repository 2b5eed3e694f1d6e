"""Quantized weights, whose libraries keep tensors beside the parameter or inside it.

bitsandbytes packs a weight into a subclass of Parameter, which is paged like any other. Its 4-bit
scales are an eighth as large again, and its int8 layers keep a second reference to the weight.
torchao's weight is a wrapper with no memory of its own, so the tensors inside it are paged.
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from swapstore import internals
from swapstore.paging.device import tier_for
from swapstore.paging.layouts import span_bytes
from swapstore.paging.storage import PagedStorage
from swapstore.paging.tensor import (
    can_be_paged,
    is_paged,
    ordinary_copy,
    page_copy,
    user_attributes,
)
from swapstore.patching import Function, Patch
from swapstore.store import Store


def is_quantized(parameter: Tensor) -> bool:
    return _is_packed(parameter) or _is_wrapper(parameter)


def parts_of(parameter: Tensor) -> list[tuple[object, str]]:
    """The attributes that hold its other large tensors, each as its owner and its name."""
    if _is_wrapper(parameter):
        inner = [(parameter, name) for name in parameter.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
        return [part for pair in inner for part in parts_of(getattr(*pair)) or [pair]]
    state = vars(parameter).get("quant_state")
    return [(state, "absmax")] if state is not None and _is_packed(parameter) else []


def page_parts(name: str, parameter: Tensor, store: Store) -> int:
    """Call it once the parameter itself is paged, if it can be. Returns how many it paged."""
    count = 0
    for owner, part in parts_of(parameter):
        if can_be_paged(tensor := getattr(owner, part)):
            tier = tier_for(store, tensor.device)
            storage = PagedStorage(store, span_bytes(tensor), f"{name}.{part}", "weights", tier)
            setattr(owner, part, page_copy(tensor, storage))
            count += 1
    _follow(parameter, parameter)
    return count


def follow_weights(model: nn.Module) -> None:
    """Points int8 layers at their weights again, once those have been paged, moved or unpaged."""
    for module in model.modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is not None and _is_packed(weight):
            _follow(weight, weight)
            _follow(vars(module).get("state"), weight)


def is_part(name: str, state: Mapping[str, Any]) -> bool:
    """Whether an entry of a state dict is one that a 4-bit layer adds below its weight's name."""
    return _owner_of(name) in state and _is_packed(state[_owner_of(name)])


def load_parts(state: dict[str, Any]) -> None:
    """Moves those entries into the weights, since their layers do not load them."""
    parts: dict[str, dict[str, Any]] = {}
    for name in [name for name in state if is_part(name, state)]:
        parts.setdefault(owner := _owner_of(name), {})[name[len(owner) + 1 :]] = state.pop(name)
    for owner, entries in parts.items():
        present = state[owner].quant_state
        loaded = type(present).from_dict(entries, device=state[owner].device)
        vars(present).update(vars(loaded), absmax=entries["absmax"])


def _owner_of(name: str) -> str:
    before, found, _ = name.rpartition("weight.")
    return f"{before}weight" if found else ""


def _follow(owner: Any, weight: Tensor) -> None:
    if weight.dtype == torch.int8 and getattr(owner, "CB", None) is not None:
        owner.CB, owner.SCB = weight.data, owner.SCB.to(weight.device)


def _is_packed(parameter: Tensor) -> bool:
    classes = sys.modules.get("bitsandbytes.nn")
    return classes is not None and isinstance(parameter, classes.Params4bit | classes.Int8Params)


def _is_wrapper(parameter: Tensor) -> bool:
    return type(parameter).__module__.startswith("torchao.") and hasattr(
        parameter, "__tensor_flatten__"
    )


def _keeping_paged(their_to: Function) -> Function:
    def to(weight: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_paged(weight):
            return their_to(weight, *args, **kwargs)
        device = internals.device_in(*args, **kwargs)
        is_packed = vars(weight).get("bnb_quantized", weight.dtype == torch.int8)
        if not is_packed and device and device.type != "meta":
            return their_to(weight, *args, **kwargs)  # which quantizes it where it is
        if not internals.making_training_state():
            copy = internals.retype(weight._ordinary_class, ordinary_copy(weight, weight.device))
            vars(copy).update(user_attributes(weight))
            return their_to(copy.requires_grad_(weight.requires_grad), *args, **kwargs)
        if device and (state := vars(weight).get("quant_state")) is not None:
            state.to(device)
        return Tensor.to(weight, *args, **kwargs)

    return to


def _repacking(their_pack: Function) -> Function:
    def pack(weight: Tensor, state: Any, *args: Any) -> Any:
        before, packed = dict(vars(state)), their_pack(weight, state, *args)
        if is_paged(weight) and can_be_paged(state.absmax):
            storage = weight._storage.derive(span_bytes(state.absmax), "scales of", "weights")
            state.absmax, state.unpacked = page_copy(state.absmax, storage), before
        return packed

    return pack


def _unpacking(their_unpack: Function) -> Function:
    def unpack(weight: Tensor, state: Any, *args: Any) -> Any:
        before, unpacked = vars(state).get("unpacked"), their_unpack(weight, state, *args)
        if before:
            vars(state).clear()
            vars(state).update(before)
        return unpacked

    return unpack


def _passing_paged(their_flatten: Function) -> Function:
    def flatten(tensors: dict[str, Tensor]) -> Any:
        paged = {name: tensor for name, tensor in tensors.items() if is_paged(tensor)}
        flat, metadata = their_flatten(tensors | dict.fromkeys(paged, torch.empty(0)))
        return flat | paged, metadata

    return flatten


BITSANDBYTES = Patch(
    "moving a model with bitsandbytes' layers",
    "Wrappers on the `to` of its weights",
    "They would wrap a paged tensor in a class that cannot hold one.",
    module="bitsandbytes",
    wraps={"nn.Params4bit.to": _keeping_paged, "nn.Int8Params.to": _keeping_paged},
)
REPACKING = Patch(
    "4-bit layers on a CPU with AVX-512 bf16",
    "Wrappers on how bitsandbytes repacks a weight to evaluate it, and unpacks it to save it",
    "The new scales would stay in RAM, and unpacking would not bring back the old ones.",
    module="bitsandbytes",
    wraps={
        "nn.modules._convert_weight_packed_for_cpu": _repacking,
        "nn.modules._convert_weight_packed_for_cpu_inverse": _unpacking,
    },
    optional=True,
)
TORCHAO = Patch(
    "saving a model with torchao's weights",
    "A wrapper on what flattens them",
    "It refuses the paged tensors beside them.",
    module="transformers.quantizers.quantizer_torchao",
    wraps={"flatten_tensor_state_dict": _passing_paged},
    optional=True,
)
PATCHES = BITSANDBYTES, REPACKING, TORCHAO
