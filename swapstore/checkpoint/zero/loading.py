"""Loads a ZeRO checkpoint a tile at a time: match, verify, and only then change the model."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swapstore.checkpoint import names, optimizers
from swapstore.checkpoint.loading import Missing, refusing
from swapstore.checkpoint.optimizer_checks import STATE_NAMES
from swapstore.checkpoint.targets import PARTLY_LOADED, Mismatch
from swapstore.checkpoint.zero.layout import Trained, ZeroCheckpoint
from swapstore.distributed.ranks import Ranks
from swapstore.errors import first_few
from swapstore.optim import exact
from swapstore.optim.base import RuleOptimizer, expect_new_weights
from swapstore.optim.in_backward import drop_steps
from swapstore.optim.state import new_state
from swapstore.paging import overwriting
from swapstore.paging.files.saved import SavedTensor
from swapstore.paging.layouts import Tile, tiles_of
from swapstore.paging.patches.quantized import is_quantized
from swapstore.paging.patches.unfinished import unfinished_steps
from swapstore.paging.shards import is_sharded, local_of, rows_of
from swapstore.store import signals

_SETTINGS = ("lr", "initial_lr", "betas", "eps", "weight_decay", "momentum")


@signals.postponing
def load_zero(
    path: Path,
    model: nn.Module,
    optimizer: Optimizer | None,
    missing: Missing,
    describe_run: Callable[[ZeroCheckpoint, list[int]], Any],
) -> Any:
    """Returns what `describe_run` does, which gets the saved group for each of the optimizer's.
    If that raises `Mismatch`, nothing has changed."""
    ranks, model = Ranks.of(model), names.unwrapped(model)
    with ranks.fail_together():
        saved = ZeroCheckpoint(path)
        with refusing(path):
            weights, others = _pair_weights(saved, model, missing)
            trained, groups = _pair_state(saved, model, optimizer) if optimizer else ({}, [])
            run = describe_run(saved, groups)
        for file in saved.files[ranks.rank :: ranks.size]:
            file.verify()
    with ranks.fail_together(), torch.inference_mode(False), torch.no_grad():
        drop_steps(model.parameters())
        if optimizer is not None:
            _start_afresh(optimizer, [saved.groups[group] for group in groups])
        with overwriting(weights, PARTLY_LOADED):
            for tensor, values in weights.items():
                if optimizer is not None and tensor in trained:
                    optimizer.state[tensor] = _state_for(tensor, trained[tensor], optimizer)
                keeper = optimizer if tensor in trained else None
                exact.set_tiles(keeper, tensor, _tiles(values, tensor))
        if others:
            model.load_state_dict(others, strict=False)
        if optimizer is not None:
            unfinished_steps.discard(optimizer)
    return run


def _pair_weights(
    saved: ZeroCheckpoint, model: nn.Module, missing: Missing
) -> tuple[dict[Tensor, SavedTensor], dict[str, Any]]:
    """The second result is what only the model's own `load_state_dict` can take."""
    state = names.state_of(model)
    found = {names.bare(name): value for name, value in saved.weights.items()}
    covered = {id(value) for name, value in state.items() if name in found}
    absent = [
        name for name, value in state.items() if name not in found and id(value) not in covered
    ]
    if missing != "none":
        absent = [name for name in absent if not names.is_frozen(state[name])]
    if missing != "any" or not covered:
        for owner, strays in (("model", absent), ("checkpoint", sorted({*found} - {*state}))):
            if strays:
                raise Mismatch(f"only the {owner} has {first_few(strays)}")
    own = {id(t) for t in (*model.parameters(), *model.buffers()) if not is_quantized(t)}
    weights, others = {}, {}
    for name in (name for name in state if name in found):
        tensor, values = state[name], found[name]
        if id(tensor) in own and tuple(values.shape) != tuple(tensor.shape):
            raise Mismatch(f"{name} is {tuple(tensor.shape)}, and was saved as {values.shape}")
        if id(tensor) in own and isinstance(values, SavedTensor):
            weights[tensor] = values
        elif not any(map(is_quantized, _module_of(model, name).parameters(recurse=False))):
            others[name] = values.read() if isinstance(values, SavedTensor) else values
    return weights, others


def _module_of(model: nn.Module, name: str) -> nn.Module:
    for part in name.split("."):
        if not isinstance(child := getattr(model, part, None), nn.Module):
            break
        model = child
    return model


def _pair_state(
    saved: ZeroCheckpoint, model: nn.Module, optimizer: Optimizer
) -> tuple[dict[Tensor, Trained], list[int]]:
    by_name = {names.bare(name): value for name, value in saved.trained.items()}
    trained, groups = {}, []
    all_names = optimizers.names_by_group(model, optimizer)
    for group, own_names in zip(optimizer.param_groups, all_names, strict=True):
        sources = set()
        for parameter, name in zip(group["params"], own_names, strict=True):
            if name in by_name:
                trained[parameter] = found = by_name[name]
                _check_kind(found, optimizer, group)
                sources.add(found.group)
            elif parameter.requires_grad:
                raise Mismatch(f"only the optimizer has {name or 'a parameter outside the model'}")
        if len(sources) > 1:
            raise Mismatch("its optimizer has other parameter groups")
        groups.append(min(sources, default=0))
    if strays := sorted({*by_name}.difference(*all_names)):
        raise Mismatch(f"only the checkpoint's optimizer has {first_few(strays)}")
    return trained, groups


def _check_kind(saved: Trained, optimizer: Optimizer, group: Any) -> None:
    """The checkpoint does not name its optimizer, so the names of the state have to tell."""
    has, kind = {*saved.arrays, *saved.numbers} - {"step"}, optimizers.kind_of(optimizer)
    if isinstance(optimizer, RuleOptimizer):
        fits = has == {
            array.name for array in optimizer._rule_for("float32", group, 1, 1).arrays[2:]
        }
    else:
        fits = has <= {"momentum_buffer"} if kind == "SGD" else has >= {*STATE_NAMES.get(kind, ())}
    if saved.arrays and not fits:
        raise Mismatch(
            f"its optimizer keeps {', '.join(saved.arrays)}, unlike {type(optimizer).__name__}"
        )


def _start_afresh(optimizer: Optimizer, saved_groups: list[dict[str, Any]]) -> None:
    unfinished_steps.add(optimizer)
    if isinstance(optimizer, RuleOptimizer):
        expect_new_weights(optimizer)
    optimizer.state.clear()
    for group, saved in zip(optimizer.param_groups, saved_groups, strict=True):
        group.update({key: saved[key] for key in _SETTINGS if key in saved})
        for parameter in group["params"]:
            parameter.grad = None


def _state_for(parameter: Tensor, saved: Trained, optimizer: Optimizer) -> dict[str, Any]:
    state = {k: v.clone() if isinstance(v, Tensor) else v for k, v in saved.numbers.items()}
    if "step" in state or (saved.arrays and isinstance(optimizer, RuleOptimizer)):
        state["step"] = torch.tensor(float(state.get("step", 1)), dtype=torch.float32, device="cpu")
    for role, values in saved.arrays.items():
        state[role] = new_state(parameter, role, torch.promote_types(values.dtype, torch.float32))
        for tile, part in _tiles(values, parameter):
            local_of(state[role])[tile] = part
    return state


def _tiles(values: SavedTensor, like: Tensor) -> Iterator[tuple[Tile, Tensor]]:
    """This rank's rows."""
    row = math.prod(like.shape[1:])
    place = rows_of(like, values.name).first * row if is_sharded(like) else 0
    layout = torch.empty(local_of(like).shape, dtype=values.dtype, device="meta")
    for tile in tiles_of(layout) if layout.numel() else ():
        part = layout[tile]
        first = place + int(part.storage_offset())
        yield tile, values.elements(first, first + part.numel()).view(part.shape)
