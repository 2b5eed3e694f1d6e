"""Shards a model across the ranks with FSDP2, starting from rank 0's weights.

The parameters first give way to stand-ins on the meta device, so that casting, moving and sharding
cost nothing. Each rank's blank shards are then filled with only their own rows. Quantized
weights are frozen and cannot be cut by rows, so each rank keeps those that it has loaded.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_any_only, tree_map_only

from swapstore import internals
from swapstore.distributed import lockstep
from swapstore.distributed.ranks import Ranks
from swapstore.distributed.units import NOT_CALLED, units_of
from swapstore.errors import ConfigError
from swapstore.optim.state import SCALE_NAMES, new_state
from swapstore.paging import identity_of, is_in_file, load_part, user_attributes
from swapstore.paging.gradients import gradient_dtype
from swapstore.paging.layouts import TILE_BYTES
from swapstore.paging.models import retire
from swapstore.paging.patches.fsdp import set_gradient_dtype
from swapstore.paging.patches.quantized import is_quantized
from swapstore.paging.shards import is_sharded, local_of, own_part, rows_of

_SUCCESSOR = "_sharded_successor"


@contextlib.contextmanager
def standing_in(model: nn.Module) -> Iterator[None]:
    """Inside this context, cast the model, call `shard`, and page it."""
    in_files = _compare_ranks(model, dict(model.named_parameters()))
    originals = {name: p for name, p in model.named_parameters() if not is_quantized(p)}
    _replace(model, {id(p): _parameter_like(p, torch.device("meta")) for p in originals.values()})
    yield
    with torch.no_grad():
        for name, successor in list(model.named_parameters()):
            if (original := originals.get(name)) is not None:
                _fill(successor, original.detach(), name, name in in_files)
                _hand_over(original, successor)


def shard(model: nn.Module, device: torch.device) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    whole = {id(p): _parameter_like(p, device) for p in _unshardable(model)}
    whole |= {id(p): p for p in model.parameters() if is_quantized(p)}
    _replace(model, whole)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    model.register_load_state_dict_pre_hook(_load_own_rows)
    for number, unit in enumerate(units_of(model)):
        lockstep.watch_order(unit, number)
        unit.register_forward_hook(_without_views)
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params={*whole.values()})
        # Or else ranks that used different experts would reduce different gradients as one.
        if reduce_unused := getattr(unit, "set_reduce_scatter_unused_params", None):
            reduce_unused(True, recurse=False)
    for module in model.modules() if vars(model).get(NOT_CALLED) else [model]:
        if hasattr(module, "generate"):
            register_fsdp_forward_method(module, "generate")


def successor_of(item: Any) -> Any:
    """For a parameter from before sharding, or whatever an optimizer takes that holds some."""
    if isinstance(item, dict):
        return item | {"params": successor_of(item["params"])}
    if isinstance(item, list | tuple):
        return type(item)(map(successor_of, item))
    return getattr(item, _SUCCESSOR, item)


def rebind(optimizer: Optimizer) -> None:
    """Moves an optimizer from before sharding, with its state, to the sharded parameters."""
    for group in optimizer.param_groups:
        group["params"][:] = successor_of(group["params"])
        lockstep.start_from_rank_0(group["params"])  # some may be from outside the model
    for original in [p for p in optimizer.state if hasattr(p, _SUCCESSOR)]:
        successor = successor_of(original)
        state = optimizer.state[successor] = optimizer.state.pop(original)
        for name, value in state.items():
            if isinstance(value, Tensor) and value.dim() and value.shape == successor.shape:
                with torch.no_grad():
                    state[name] = new_state(successor, name, value.dtype)
                    _fill(state[name], value, name, from_own=False)
            elif name in SCALE_NAMES:  # of rank 0's codes. The next update shards them.
                lockstep.broadcast(value, value)


def _compare_ranks(model: nn.Module, parameters: dict[str, nn.Parameter]) -> set[str]:
    """Returns the names of those that every rank can read from their files."""
    tensors = (*parameters.items(), *model.named_buffers())
    outline = [(name, tuple(t.shape), t.dtype, t.requires_grad) for name, t in tensors]
    unread = {name for name, p in parameters.items() if is_in_file(p)}
    ranks = Ranks(together=True)
    answers = ranks.exchange((outline, unread))
    with ranks.fail_together():
        if strays := set(outline) ^ set(answers[0][0]):
            raise ConfigError(f"The ranks' models differ, as in {min(n for n, *_ in strays)}.")
        _refuse_unshardable_habits(model, parameters)
        needed = tensors if ranks.rank == 0 else model.named_buffers()
        if meta := next((name for name, tensor in needed if tensor.is_meta), None):
            raise ConfigError(f"{meta} is on the meta device. Build the model under zero.Init.")
    return set.intersection(*(names for _, names in answers))


def _parameter_like(parameter: Tensor, device: torch.device) -> nn.Parameter:
    blank = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
    return nn.Parameter(blank, parameter.requires_grad)


def _replace(model: nn.Module, replacements: dict[int, nn.Parameter]) -> None:
    places = [
        (module, name, replacements[id(parameter)])
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if id(parameter) in replacements
    ]
    for module, name, replacement in places:
        setattr(module, name, replacement)


def _unshardable(model: nn.Module) -> list[nn.Parameter]:
    """FSDP takes no scalars, one trainable dtype, and only what some forward pass encloses."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        sizes[parameter.dtype] += parameter.numel() * parameter.requires_grad
    usual = max(sizes, key=sizes.__getitem__, default=None)
    enclosed = {id(p) for unit in units_of(model) for p in unit.parameters()}
    return [
        p
        for p in model.parameters()
        if not (p.dim() and p.numel() and id(p) in enclosed)
        or (p.requires_grad and p.dtype != usual)
    ]


def _refuse_unshardable_habits(model: nn.Module, parameters: dict[str, nn.Parameter]) -> None:
    owners: dict[object, str] = {}
    for name, parameter in parameters.items():
        if internals.has_gradient_hooks(parameter):
            raise ConfigError(
                f"{name} has a hook from register_hook, which FSDP would never call. "
                "Use register_post_accumulate_grad_hook."
            )
        if not parameter.is_meta and owners.setdefault(identity_of(parameter), name) != name:
            raise ConfigError(
                f"{name} shares its data with {owners[identity_of(parameter)]}, which sharding "
                "would undo. Tie them by giving both modules the same Parameter."
            )
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ConfigError(
                f"{name} has a max_norm, and FSDP would lose its edits to the weight."
            )


def _load_own_rows(model: nn.Module, state: dict[str, Any], prefix: str, *rest: object) -> None:
    """Lets `load_state_dict` take whole tensors."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if isinstance(value := state.get(prefix + name), Tensor):
            state[prefix + name] = own_part(value, parameter)


def _without_views(module: nn.Module, inputs: object, output: Any) -> Any:
    """An in-place edit of a view would drop the hook that gathers the weights for backward."""

    def is_view(tensor: Tensor) -> bool:
        return tensor.requires_grad and internals.base_of(tensor) is not tensor

    if not tree_any_only(Tensor, is_view, output):
        return output
    return tree_map_only(Tensor, lambda t: t.clone() if is_view(t) else t, output)


def _fill(target: Tensor, source: Tensor, name: str, from_own: bool) -> None:
    """With this rank's rows of rank 0's `source`, or of its own."""
    if not is_sharded(target):
        lockstep.broadcast(target, source)
        return
    local = local_of(target).detach()
    if from_own:
        first, end, _ = rows_of(target, name)
        load_part(local, source[first:end])
        return
    ranks, leading = dist.get_world_size(), dist.get_rank() == 0
    mine, share = local.view(-1), -(-len(target) // ranks) * (target.numel() // len(target))
    flat = source.reshape(-1) if leading else source
    step = max(TILE_BYTES // ranks, TILE_BYTES // 8) // target.itemsize
    for first in range(0, share, step):
        count = min(step, share - first)
        tiles = torch.empty(ranks if leading else 1, count, dtype=local.dtype, device=local.device)
        for rank in range(ranks if leading else 0):
            values = flat[rank * share + first :][:count]
            tiles[rank, : len(values)] = values
        received = torch.empty_like(tiles[0])
        dist.scatter(received.view(torch.uint8), list(tiles.view(torch.uint8)) if leading else None)
        part = mine[first : first + count]
        part.copy_(received[: len(part)])


def _hand_over(original: Tensor, successor: Tensor) -> None:
    vars(successor).update(user_attributes(original))
    if gradient_dtype(original) != original.dtype:
        set_gradient_dtype(successor, gradient_dtype(original))
    for hook in retire(original):
        successor.register_post_accumulate_grad_hook(hook)
    setattr(original, _SUCCESSOR, successor)
