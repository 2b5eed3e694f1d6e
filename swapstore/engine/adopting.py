"""Applies a config's `state_bits` and `update_in_backward` to an optimizer, whoever made it."""

import math
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from swapstore import running
from swapstore.distributed.launching import world_size
from swapstore.engine.config import Config
from swapstore.errors import ConfigError
from swapstore.log import announce
from swapstore.optim.base import RuleOptimizer, all_parameters, configure
from swapstore.paging.shards import is_sharded, local_of
from swapstore.sizes import format_size
from swapstore.training.fast_path import (
    is_from_bitsandbytes,
    move_to_fast_path,
    obstacle_to_fast_path,
    state_bits_of,
)

_IN_BACKWARD = "swapstore.update_in_backward"


class Caller(NamedTuple):
    """What differs between the engine and a trainer."""

    clipping: str  # its name for the setting
    no_clipping: str  # how to turn that off


ENGINE = Caller("gradient_clipping", 'set "gradient_clipping": 0')
TRAINER = Caller("max_grad_norm", "pass max_grad_norm=0 to the TrainingArguments")


def adopt(
    optimizer: Optimizer, config: Config, caller: Caller = ENGINE, is_configs: bool = False
) -> None:
    """Puts it on the fast path if it belongs there. `is_configs` says that the config made it."""
    cls = type(optimizer)
    name, is_foreign = f"{cls.__module__}.{cls.__name__}", is_from_bitsandbytes(cls)
    choice = config.state_choice(config.precision, with_optimizer=is_configs)
    asks_early = config.swapstore.update_in_backward
    # bitsandbytes' CPU code works on paged tensors. Its GPU kernels need raw pointers.
    must_move = is_foreign and not all(p.is_cpu for p in all_parameters(optimizer))
    if obstacle := obstacle_to_fast_path(optimizer):
        wishes = {
            _IN_BACKWARD: asks_early,
            choice.key if choice else "": choice and choice.bits != state_bits_of(optimizer),
            "paged weights on an accelerator": must_move,
        }
        if unmet := [wish for wish, applies in wishes.items() if applies]:
            raise ConfigError(
                f"The optimizer {name} does not support {' or '.join(unmet)}: {obstacle}. "
                "Use swapstore.Adam, AdamW, SGD or Lion."
            )
        return
    # Their numbers would change, so these two move only when they have to.
    if (is_foreign or cls is torch.optim.SGD) and not (choice or asks_early or must_move):
        return

    own_bits, own_early = state_bits_of(optimizer), getattr(optimizer, "update_in_backward", False)
    if choice and own_bits not in (32, choice.bits):
        raise ConfigError(
            f"The config's {choice.key} asks for {choice.bits}-bit state, but the optimizer {name} "
            f"was made with {own_bits} bits. Remove one of the two."
        )
    if own_early and asks_early is False:
        raise ConfigError(
            f"The config's {_IN_BACKWARD} is false, but the optimizer {name} was made with "
            "update_in_backward=True. Remove one of the two."
        )
    if early := bool(own_early or asks_early):
        check_update_in_backward(config, caller, getattr(optimizer, "max_grad_norm", None))
    ours, bits = move_to_fast_path(optimizer), choice.bits if choice else own_bits
    if (bits, early) != (ours.state_bits, ours.update_in_backward):
        configure(ours, bits, early)
        if choice and choice.key != "swapstore.state_bits":
            announce(
                f"swapstore: {choice.key} chooses state_bits={bits}, and the master stays fp32"
            )
    if is_foreign:
        announce(f"swapstore: {name} becomes swapstore.{type(ours).__name__}, state_bits={bits}")


def check_update_in_backward(config: Config, caller: Caller, own_norm: float | None = None) -> None:
    """Refuses what needs all of the gradients before the first weight may change."""
    conflicts: dict[str, str] = {}  # and the way out of each
    if 0 < config.gradient_clipping < math.inf:
        default = "" if "gradient_clipping" in config.model_fields_set else ", its default"
        way_out = "add --no-clip" if running.overrides() else caller.no_clipping
        conflicts[f"{caller.clipping} ({config.gradient_clipping}{default})"] = way_out
    if own_norm and own_norm < math.inf:
        conflicts[f"the optimizer's max_grad_norm ({own_norm})"] = "make the optimizer without it"
    if config.fp16.enabled and config.fp16.loss_scale != 1:
        conflicts["fp16's loss scale"] = "train in bf16"
    if conflicts:
        raise ConfigError(
            f"update_in_backward cannot go with {' or '.join(conflicts)}, since weights change "
            f"before all of the gradients are known. Either {' and '.join(conflicts.values())}, "
            "or turn update_in_backward off."
        )


def summarize(optimizer: Optimizer, config: Config) -> None:
    """Says what the state will take and a step will move, if a setting makes that less."""
    if not isinstance(optimizer, RuleOptimizer):
        return
    groups, early = optimizer.param_groups, optimizer.update_in_backward
    widths = {group.get("state_bits", optimizer.state_bits) for group in groups}
    if widths == {32} and not early:
        return
    count = weights = gradients = state = 0
    is_wide = config.data_types.grad_accum_dtype == "fp32"
    for group in groups:
        for parameter in (p for p in group["params"] if p.requires_grad):
            size, arrays = local_of(parameter).numel(), optimizer._rule_of(parameter, group).arrays
            count, weights = count + size, weights + size * parameter.itemsize
            gradients += size * max(parameter.itemsize, 4 * is_wide)
            state += sum(array.width * array.length(size) for array in arrays[2:])
    if not count:
        return

    def sized(nbytes: int) -> str:
        return f"{format_size(nbytes)} ({nbytes / count:.4g} bytes each)"

    def moved(passes: int) -> str:
        return sized((2 * passes + 1) * weights + 2 * (passes - early) * gradients + 2 * state)

    passes = config.batches(world_size()).accumulation
    stored = weights + state + gradients * (passes > early)
    share = "this rank's " if any(map(is_sharded, all_parameters(optimizer))) else ""
    can_interleave = passes > 1 and world_size() == 1
    announce(
        f"swapstore: {type(optimizer).__name__} with state_bits="
        f"{' and '.join(map(str, sorted(widths)))}{' and update_in_backward' * early}: "
        f"{share}{count:,} trained parameters take up to {sized(stored)}, "
        f"of which {format_size(state)} is optimizer state; a step moves up to {moved(passes)}"
        + f", or {moved(1)} and the activations if it is interleaved"
        * can_interleave
    )
