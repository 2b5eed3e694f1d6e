"""Checks a saved optimizer `state_dict` before anything is loaded. Each check raises ValueError."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from swapstore import internals
from swapstore.checkpoint.joined import Joined
from swapstore.checkpoint.optimizers import by_index, kind_of, reads_our_state
from swapstore.kernels.arrays import Array
from swapstore.optim.base import RuleOptimizer, all_parameters, state_arrays
from swapstore.optim.compact import check_codes, coded_moments
from swapstore.optim.fitting import arrays_in
from swapstore.optim.state import FINGERPRINT, MASTER_NAMES, dtype_name, shape_of

_MOMENTS = ("exp_avg", "exp_avg_sq")
# What each of torch's optimizers keeps beside `step`, once a parameter has had one.
STATE_NAMES = {
    "Adadelta": ("square_avg", "acc_delta"),
    "Adafactor": (),
    "Adagrad": ("sum",),
    "Adam": _MOMENTS,
    "Adamax": ("exp_avg", "exp_inf"),
    "AdamW": _MOMENTS,
    "ASGD": ("eta", "mu", "ax"),
    "NAdam": (*_MOMENTS, "mu_product"),
    "RAdam": _MOMENTS,
    "RMSprop": ("square_avg",),
    "Rprop": ("prev", "step_size"),
    "SparseAdam": _MOMENTS,
}
_NUMBERS = {"step", "eta", "mu", "mu_product", FINGERPRINT}
_OPTIONAL = {"max_exp_avg_sq", "grad_avg", "momentum_buffer", "variance"}
_PER_ELEMENT = _OPTIONAL.union(MASTER_NAMES, *STATE_NAMES.values())
_REAL = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def check(state_dict: Any, optimizer: Optimizer) -> None:
    """Checks what is known of the optimizer. One that loads in its own way has to judge itself."""
    if isinstance(optimizer, Joined):
        for member, part in optimizer.parts_of(state_dict):
            check(part, member)
        return
    for index, parameter in by_index(state_dict, optimizer).items():
        state = state_dict.get("state", {}).get(index) if reads_our_state(optimizer) else None
        if isinstance(state, dict):  # we decode it, whoever loads it
            check_codes(parameter, state)
    cls = type(optimizer)
    usual = cls.load_state_dict in (Optimizer.load_state_dict, RuleOptimizer.load_state_dict)
    if not usual or internals.has_load_pre_hooks(optimizer):
        return
    _check_layout(state_dict, optimizer)
    kind = kind_of(optimizer)
    if cls is not getattr(torch.optim, kind, None) and not cls.__module__.startswith("swapstore."):
        return
    arrays = state_arrays(optimizer) if isinstance(optimizer, RuleOptimizer) else {}
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
        for name in optimizer.defaults.keys() & group.keys():
            if not _can_replace(saved.get(name), group[name], name):
                raise ValueError(f"the optimizer's {name} is {saved.get(name)!r:.40}")
    for index, parameter in by_index(state_dict, optimizer).items():
        if state := state_dict["state"].get(index):
            stored = arrays_in(parameter, state, arrays[parameter]) if arrays else []
            _check_state(state, parameter, kind, {array.name: array for array in stored})


def _check_layout(state_dict: Any, optimizer: Optimizer) -> None:
    groups, states = state_dict["param_groups"], state_dict["state"]
    sizes = [[len(group["params"]) for group in own] for own in (groups, optimizer.param_groups)]
    if sizes[0] != sizes[1] or not isinstance(states, dict):
        raise ValueError("the optimizer's state does not have the groups that its names have")
    indices = [index for group in groups for index in group["params"]]
    pairs = set(zip(indices, map(id, all_parameters(optimizer)), strict=True))
    known = set(indices)
    strays = [key for key in states if isinstance(key, Real) and key not in known]
    if strays or len(pairs) != len(known) or {*map(type, indices)} - {int}:
        raise ValueError("the optimizer's state is not numbered like its parameters")
    for index in known & states.keys():
        _refuse_arrays(states[index])
        if not isinstance(states[index], dict) and isinstance(
            optimizer, torch.optim.Adam | RuleOptimizer
        ):
            raise ValueError("the state of a parameter is not a dict")


def _refuse_arrays(value: object) -> None:
    if isinstance(value, np.ndarray):
        raise ValueError("torch cannot load a numpy array as the state of a parameter")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _refuse_arrays(item)


def _can_replace(saved: object, present: object, name: str) -> bool:
    """Whether a setting has the right form. A flag may be missing, as in an older torch."""
    if isinstance(present, tuple | list):
        if not isinstance(saved, tuple | list) or len(saved) != len(present):
            return False
        # Adafactor's first eps may be None.
        return all(_is_number(item) or (item is None and name == "eps") for item in saved)
    if _is_number(present) and not isinstance(present, bool):
        return _is_number(saved)
    return saved is None or isinstance(saved, str) or _is_number(saved)


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        plain = value.dtype in (*_REAL, torch.int64, torch.int32) and not value.is_sparse
        return plain and value.numel() == 1
    if isinstance(value, np.ndarray):
        return value.size == 1
    return value.bit_length() < 64 if isinstance(value, int) else isinstance(value, Real | np.bool_)


def _check_state(
    state: dict[Any, Any], parameter: Tensor, kind: str, arrays: dict[str, Array]
) -> None:
    """Checks one parameter's state, against its rule's `arrays` if the optimizer is ours."""
    for name, value in state.items():
        if not _fits(name, value, parameter, arrays.get(name)):
            raise ValueError(f"the optimizer's {name} does not fit its parameter")
    if arrays or kind in STATE_NAMES:
        step = (
            state["step"] if kind in STATE_NAMES else state.get("step", 1)
        )  # torch's SGD has none
        if not float(step) >= 0:
            raise ValueError("the optimizer's step is not a count")
        needed = tuple(a.name for a in arrays.values() if not a.optional) or STATE_NAMES.get(
            kind, ()
        )
        if kind == "Adafactor":
            needed = ("row_var", "col_var") if parameter.dim() > 1 else ("variance",)
        present = {*state, *(moment.name for moment in coded_moments(state))}
        if step and (missing := [name for name in needed if name not in present]):
            raise ValueError(f"the optimizer's state lacks {missing[0]}")


def _fits(name: object, value: object, parameter: Tensor, array: Array | None) -> bool:
    if name in _NUMBERS:
        return _is_number(value)
    shape = list(shape_of(parameter, array.block if array else 1))
    if name in ("row_var", "col_var"):
        shape[-1 if name == "row_var" else -2] = 1
    elif not (array or name in _PER_ELEMENT) or (name == "momentum_buffer" and value is None):
        return True
    if not isinstance(value, Tensor) or list(value.shape) != shape:
        return False
    if value.is_sparse and name != "momentum_buffer":
        return False
    usable = value.is_complex() if parameter.is_complex() else value.dtype in _REAL
    exact = dtype_name(value) == (array.dtype if array else None)
    return usable or exact or value.dtype == parameter.dtype or name in MASTER_NAMES
