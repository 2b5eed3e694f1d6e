"""Gives a model a precision, as it is built or afterwards."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from swapstore import internals
from swapstore.optim.state import widened
from swapstore.paging import can_be_paged
from swapstore.paging.patches.fsdp import set_gradient_dtype
from swapstore.paging.patches.quantized import is_quantized

# DeepSpeed also narrows `arange` and `tensor`, which ruins the position tables made from them.
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.eye, torch.randn)


class Precision(NamedTuple):
    """None leaves tensors as they are, which rotary tables and the like need."""

    weights: torch.dtype | None = None
    buffers: torch.dtype | None = None
    keep_in_fp32: tuple[str, ...] | None = None  # modules' names; by default, the model's own list


def cast_model(model: nn.Module, precision: Precision) -> None:
    dtype, buffer_dtype, _ = precision
    if not (dtype or buffer_dtype):
        return
    wanted: dict[int, torch.dtype | None] = {id(b): buffer_dtype for b in model.buffers()}
    for module in model.modules():
        if isinstance(module, _NormBase) and module.affine:  # torch wants these like the weights
            wanted |= {id(buffer): dtype for buffer in module.buffers()}
    for parameter in model.parameters():
        if not is_quantized(parameter):  # whose packed bits may be labelled as floats
            wanted[id(parameter)] = wanted[id(parameter.grad)] = dtype
    patterns = _kept_in_fp32(model, precision)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.dtype == torch.float32 and _matches(name, patterns):
            wanted[id(tensor)] = wanted[id(tensor.grad)] = None

    def cast(tensor: Tensor) -> Tensor:
        target = wanted.get(id(tensor))
        return tensor.to(target) if target and _is_castable(tensor) else tensor

    internals.apply_to_tensors(model, cast)


def accumulate_in_fp32(parameters: Iterable[Tensor]) -> None:
    """Gives the 16-bit ones fp32 gradients. That includes frozen ones, which may be unfrozen."""
    for parameter in parameters:
        if parameter.dtype in (torch.bfloat16, torch.float16):
            gradient, parameter.grad = parameter.grad, None
            set_gradient_dtype(parameter, torch.float32)
            if gradient is not None and gradient.dtype != torch.float32:
                gradient = widened(gradient.detach(), "gradients")
            parameter.grad = gradient


@contextlib.contextmanager
def building_in_precision(precision: Precision) -> Iterator[None]:
    """This thread's new parameters take the precision before they are initialised.

    Enter it before `building`, so that only the narrow values are paged.
    """
    dtype, thread = precision.weights, threading.get_ident()
    assert dtype
    modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()

    def note(module: nn.Module, name: str, member: object) -> None:
        if threading.get_ident() == thread:
            modules[id(module)] = module

    def narrow(module: nn.Module, name: str, parameter: Tensor) -> None:
        note(module, name, parameter)
        if threading.get_ident() != thread or not can_be_paged(parameter):
            return
        # `cast_model` comes later for these: what a loader puts in place of a meta parameter may
        # be kept in fp32, and a copy would miss the edits that are made through an alias.
        is_loaded = getattr(getattr(module, name, None), "is_meta", False)
        if _is_castable(parameter) and not (is_loaded or internals.shares_storage(parameter)):
            parameter.data = parameter.data.to(dtype)

    with (
        module_hooks.register_module_parameter_registration_hook(narrow),
        module_hooks.register_module_module_registration_hook(note),
        _NarrowFactories(dtype),
    ):
        yield
    for module in list(modules.values()):  # only now do the tensors have their full names
        _widen_kept(module, precision)


class _NarrowFactories(TorchFunctionMode):
    """Unlike a change of the default dtype, it leaves arithmetic on whole numbers in fp32."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        unspecified = func in _FACTORIES and kwargs.get("dtype") is kwargs.get("out") is None
        if unspecified and result.is_floating_point() and not result.is_meta:
            return result.detach().to(self._dtype).requires_grad_(result.requires_grad)
        return result


def _widen_kept(module: nn.Module, precision: Precision) -> None:
    if patterns := _kept_in_fp32(module, precision):
        named = (*module.named_parameters(), *module.named_buffers())
        kept = {id(t) for name, t in named if t.itemsize == 2 and _matches(name, patterns)}
        internals.apply_to_tensors(
            module, lambda t: t.float() if id(t) in kept and _is_castable(t) else t
        )


def _is_castable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _matches(name: str, patterns: list[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _kept_in_fp32(model: nn.Module, precision: Precision) -> list[str]:
    """By default, those that transformers keeps when it loads the model in this precision."""
    names = precision.keep_in_fp32
    if names is None:
        in_fp16 = precision.weights == torch.float16
        lists = ["_keep_in_fp32_modules_strict"] + ["_keep_in_fp32_modules"] * in_fp16
        names = tuple(name for key in lists for name in getattr(model, key, None) or ())
    return [rf"(^|\.){re.escape(name)}($|\.)".replace(r"\*", ".*") for name in names]
