"""Quantized weights, whose libraries keep tensors beside the parameter or inside it.

bitsandbytes packs a weight into a subclass of Parameter, which is paged like any other. Its 4-bit
scales are an eighth as large again, and its int8 layers keep a second reference to the weight.
torchao's weight is a wrapper with no memory of its own, so the tensors inside it are paged.
"""

import sys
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


BITSANDBYTES = Patch(
    "moving a model with bitsandbytes' layers",
    "Wrappers on the `to` of its weights",
    "They would wrap a paged tensor in a class that cannot hold one.",
    module="bitsandbytes",
    wraps={"nn.Params4bit.to": _keeping_paged, "nn.Int8Params.to": _keeping_paged},
)
