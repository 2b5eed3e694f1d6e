"""What saving and loading need to know about an optimizer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swapstore.checkpoint import names
from swapstore.checkpoint.joined import Joined
from swapstore.checkpoint.manifest import OptimizerRecord
from swapstore.errors import ConfigError
from swapstore.kernels.arrays import MOMENTS
from swapstore.kernels.rules import RULES
from swapstore.optim.base import RuleOptimizer, all_parameters
from swapstore.optim.compact import recode
from swapstore.optim.fitting import Donated
from swapstore.optim.state import FINGERPRINT, MASTER_NAMES, widened


def check_arguments(model: object, optimizer: object) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(optimizer, Optimizer | None):
        raise ConfigError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}.")


def kind_of(optimizer: Optimizer) -> str:
    """Optimizers of one kind read each other's state, as our AdamW and torch's do."""
    if isinstance(optimizer, Joined):
        return "+".join(map(kind_of, optimizer.members))
    for cls in type(optimizer).__mro__:
        if cls is not Optimizer and cls.__module__.startswith("torch.optim."):
            return cls.__name__
    return type(optimizer).__name__


def reads_our_state(optimizer: Optimizer) -> bool:
    """Whether ours may have saved its state. To any other, names like ours mean something else."""
    return isinstance(optimizer, RuleOptimizer) or kind_of(optimizer) in {*RULES, "AdamW"}


def names_by_group(model: nn.Module, optimizer: Optimizer) -> list[list[str | None]]:
    known = {id(parameter): name for name, parameter in names.parameters(model).items()}
    return [[known.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]


def pair_up(record: OptimizerRecord, model: nn.Module, optimizer: Optimizer) -> list[list[int]]:
    """For each parameter of each group, its position in the saved group. Raises ValueError."""
    if record.kind != kind_of(optimizer):
        raise ValueError(f"it holds the state of {record.kind}, not of {kind_of(optimizer)}")
    groups = names_by_group(model, optimizer)
    if len(groups) != len(record.parameters):
        raise ValueError(f"it has {len(record.parameters)} parameter groups, not {len(groups)}")
    positions = []
    for number, (ours, saved) in enumerate(zip(groups, record.parameters, strict=True)):
        places: dict[str | None, list[int]] = {}
        for position, name in reversed(list(enumerate(saved))):
            places.setdefault(name, []).append(position)
        positions.append([places[name].pop() if places.get(name) else -1 for name in ours])
        strays = [name for name, found in zip(ours, positions[-1], strict=True) if found < 0]
        for name in strays + [name for name, left in places.items() if left]:
            owner = "optimizer" if strays else "checkpoint"
            what = name or "a parameter from outside the model"
            raise ValueError(f"only the {owner} has {what} in parameter group {number}")
    return positions


def reorder(state_dict: dict[str, Any], positions: list[list[int]]) -> None:
    """torch pairs saved state with parameters by their order alone."""
    for group, order in zip(state_dict.get("param_groups", ()), positions, strict=False):
        for key in {"params", "param_names"} & group.keys():
            if key == "params" and len(group[key]) != len(order):
                raise ValueError("a parameter group has another size than its list of names")
            group[key] = [group[key][position] for position in order]


def by_index(state_dict: dict[str, Any], optimizer: Optimizer) -> dict[Any, Tensor]:
    indices = (index for group in state_dict.get("param_groups", ()) for index in group["params"])
    return dict(zip(indices, all_parameters(optimizer), strict=False))


def install(optimizer: Optimizer, state_dict: dict[str, Any], record: OptimizerRecord) -> None:
    """Hands over the state's tensors themselves, unrounded and without a copy."""
    if isinstance(optimizer, Joined):
        for member, part in optimizer.parts_of(state_dict):
            install(member, part, record)
        return
    states = state_dict.get("state", {})
    if isinstance(optimizer, RuleOptimizer):
        donated = {i: Donated(states[i]) for i in by_index(state_dict, optimizer) if i in states}
        for state in donated.values():
            # The weights are in place, and it would hide an edit that keeps their norm.
            state.pop(FINGERPRINT, None)
        optimizer.load_state_dict(state_dict | {"state": states | donated})
        optimizer.skipped_steps = record.skipped_steps
        return
    for index, parameter in by_index(state_dict, optimizer).items():
        if type(states.get(index)) is dict and reads_our_state(optimizer):
            _widen_compact(parameter, states[index], optimizer)
    # torch's own cannot use our fp32 moments with 16-bit weights, so there its cast has to stay.
    ours = any(MASTER_NAMES & set(s) for s in states.values() if type(s) is dict)
    optimizer.load_state_dict(state_dict)
    for index, parameter in by_index(state_dict, optimizer).items():
        if index in states and not (
            ours and isinstance(optimizer, torch.optim.Adam | torch.optim.SGD)
        ):
            _undo_casts(optimizer.state.get(parameter), states[index])


def _widen_compact(parameter: Tensor, state: dict[str, Any], optimizer: Optimizer) -> None:
    recode(parameter, state, [moment.plain("float32") for moment in MOMENTS])
    # A subclass that keeps torch's step needs what torch does. One with its own may want bf16.
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    if is_torchs and parameter.dtype == torch.float32:
        for name in state.keys() & {moment.name for moment in MOMENTS}:
            if getattr(state[name], "dtype", None) == torch.bfloat16:
                state[name] = widened(state[name], name)


def _undo_casts(loaded: Any, saved: Any) -> None:
    """torch casts all state to its parameter's dtype as it loads it, and mangles strings."""
    if not (isinstance(loaded, dict) and isinstance(saved, dict)):
        return
    for key in loaded.keys() & saved.keys():
        value, original = loaded[key], saved[key]
        if isinstance(value, Tensor) and isinstance(original, Tensor):
            if value.dtype != original.dtype and key != "step":
                loaded[key] = original.to(value.device)
        elif isinstance(original, str):
            loaded[key] = original
        else:
            _undo_casts(value, original)
