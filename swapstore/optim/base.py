"""What our optimizers share: a step that only queues the work, and state that a rule describes.

`step` works out everything that the update depends on (the norm, the clipping, the settings) and
returns. The store then runs the updates in the order of the next forward pass, overlapped with it.
Any access to a weight or its state waits for its own update, so the delay cannot be observed.
"""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from swapstore import internals
from swapstore.errors import ConfigError, SwapError
from swapstore.kernels import FORMATS
from swapstore.kernels.arrays import Array
from swapstore.kernels.rules import UpdateRule
from swapstore.optim import clipping, passes
from swapstore.optim.clipping import clip_factor, global_norm
from swapstore.optim.compact import bits_for, check_state_bits
from swapstore.optim.fitting import adopt_state, complete_state
from swapstore.optim.in_backward import EarlyStep, Group, InBackward, check_no_clipping
from swapstore.optim.remainders import Remainders
from swapstore.optim.state import dtype_name
from swapstore.optim.updates import can_defer, update_now
from swapstore.paging import (
    TensorUpdate,
    can_be_paged,
    is_paged,
    memory_of,
    queue_updates,
    store_of,
)
from swapstore.paging.gradients import paged_gradient, scale_gradient, split_factors
from swapstore.paging.patches.unfinished import unfinished_steps
from swapstore.paging.shards import local_of, with_padding
from swapstore.patching import install
from swapstore.store import blocks_of

# A parameter, its group, its gradient's local values if it is to be updated, and their factor.
Work = tuple[Tensor, Group, Tensor | None, float]


class RuleOptimizer(Optimizer):
    """An optimizer that runs an `UpdateRule`. A subclass gives `_rule_for`, and lists torch's
    optimizer of the same name, if there is one, as its second base."""

    _pages_own_state = True
    _may_lack_count = False  # loaded state without a `step` has had one
    state_bits = 32  # a group may have its own
    _updates_in_backward = False

    def __init__(
        self,
        *args: Any,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
        update_in_backward: bool = False,
        **options: Any,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ConfigError(f"max_grad_norm={max_grad_norm!r} must be positive, or None.")
        super().__init__(*args, **options)
        self._start(max_grad_norm)
        configure(self, state_bits, update_in_backward)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            check_state_bits(param_group.get("state_bits", 32))
        super().add_param_group(param_group)
        if self.update_in_backward:
            passes.watch_weights(self)

    @property
    def update_in_backward(self) -> bool:
        return self._updates_in_backward

    @update_in_backward.setter
    def update_in_backward(self, value: bool) -> None:
        if type(value) is not bool:
            raise ConfigError(f"update_in_backward={value!r} is not True or False.")
        if value:
            check_no_clipping(self.max_grad_norm, "max_grad_norm")
            for patch in (passes.PATCH, clipping.PATCH):
                install(patch)
                patch.require()
            passes.watch_weights(self)
        self._updates_in_backward = value

    def _rule_for(self, dtype: str, group: dict[str, Any], step: float, scale: float) -> UpdateRule:
        """The rule for a weight's `step`, counted from 1. It multiplies the gradient by `scale`."""
        raise NotImplementedError

    def _rule_of(
        self, parameter: Tensor, group: dict[str, Any], step: float = 1, scale: float = 1
    ) -> UpdateRule:
        rule = self._rule_for(dtype_name(parameter), group, step, scale)
        bits = bits_for(parameter, group.get("state_bits", self.state_bits))
        return rule if bits == 32 else rule.in_bits(bits)

    def _update_with_torch(self, operands: list[Tensor], rule: Any) -> None:
        """The rule in torch's operations, for weights that no kernel takes: fp64 and complex."""
        raise ConfigError(f"swapstore's {rule.name} does not support {rule.dtype} parameters.")

    def _start(self, max_grad_norm: float | None) -> None:
        self._step_supports_amp_scaling = False  # `fused` would have GradScaler skip unscaling
        self.max_grad_norm = max_grad_norm
        self.grad_norm: float | None = None  # at the last step, before clipping
        self.skipped_steps = 0
        self._in_backward = InBackward(self)
        self._remainders = Remainders()

    @internals.never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._in_backward.zero_grad(set_to_none)
        super().zero_grad(set_to_none)

    def _step(self) -> None:
        self._in_backward.restore_zeros()
        early, parameters = self._in_backward.step, all_parameters(self)
        work = [
            (p, g, p.grad) for g in self.param_groups for p in g["params"] if p.grad is not None
        ]
        gradients = [gradient for *_, gradient in work]
        if any(gradient.layout != torch.strided for gradient in gradients):
            raise RuntimeError(
                f"{type(self).__name__} does not support sparse gradients. Use "
                "torch's SparseAdam or SGD for them, or make the embedding with sparse=False."
            )
        if early:
            self._end_early_step(early, work)
            return
        self.grad_norm = norm = global_norm(parameters)
        if not math.isfinite(norm):
            skip_step(self, norm)
            return
        factor = clip_factor(norm, self.max_grad_norm) if self.max_grad_norm else 1.0
        with split_factors(gradients) as pairs:
            pending = zip(work, pairs, strict=True)
            self._update([(p, g, values, own * factor) for (p, g, _), (values, own) in pending])
        unfinished_steps.discard(self)
        if factor != 1.0:
            for gradient in gradients:
                scale_gradient(gradient, factor)

    def _end_early_step(self, early: EarlyStep, work: list[tuple[Tensor, Group, Tensor]]) -> None:
        """Applies the gradients that backward has left."""
        early.raise_if_failed()
        if any(parameter in early.applied for parameter, *_ in work):
            raise SwapError(
                "A parameter has a new gradient since update_in_backward applied its last one. "
                "Set it to None, or turn the setting off."
            )
        self.grad_norm = norm = global_norm(all_parameters(self))
        early.apply(self, work, now=False)
        self._in_backward.last_applied = set(early.applied)
        unfinished_steps.discard(self)
        self._in_backward.reset()
        if not math.isfinite(norm):
            skip_step(self, norm, expected=True)
        early.report(self)

    def _update(self, work: Sequence[Work], now: bool = False, is_first: bool = True) -> None:
        """Once anything has changed, it leaves the optimizer among the `unfinished_steps`."""
        if not work:
            return
        # Parameters that share memory have to be updated one after the other.
        used = (local_of(t) for p, _, gradient, _ in work for t in (p, gradient) if t is not None)
        users = Counter(map(memory_of, filter(is_paged, used)))
        times: Counter[int] = Counter()  # torch steps a parameter once for each time it is listed
        rules: dict[UpdateRule, UpdateRule] = {}  # equal ones share their packed settings
        deferred: dict[object, list[TensorUpdate]] = {}
        immediate: list[tuple[list[Tensor], UpdateRule]] = []
        for parameter, group, gradient, factor in work:
            state = self.state[parameter]
            self._remainders.void_edited(parameter, state)
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            times[id(parameter)] += 1
            step = state["step"].item() + times[id(parameter)]
            scale = -factor if group.get("maximize") else factor
            rule = self._rule_of(parameter, group, step, scale)
            if gradient is not None and gradient.dtype != parameter.dtype:
                rule = _rule_for_gradient(rule, gradient)
            rule = rules.setdefault(rule, rule)
            arrays = complete_state(parameter, state, rule.arrays[2:])
            if gradient is None or not gradient.numel():
                continue
            operands = [local_of(parameter), _gradient_for(parameter, gradient), *arrays]
            operands = _with_padding(operands, rule)
            alone = all(is_paged(t) and users[memory_of(t)] <= 1 for t in operands[:2])
            if alone and rule.dtype in FORMATS and can_defer(operands, rule):
                _ = rule.arguments  # impossible settings have to raise before anything changes
                update = TensorUpdate(operands, rule)  # type: ignore[arg-type]
                deferred.setdefault(store_of(operands), []).append(update)
            else:
                immediate.append((operands, rule))

        untouched = self not in unfinished_steps
        unfinished_steps.add(self)
        for updates in deferred.values():
            try:
                queue_updates(updates, id(self) if is_first else None, now)
            except SwapError:
                if untouched and not now:  # a store takes all of its updates or none
                    unfinished_steps.discard(self)
                raise
            untouched = False
        for operands, rule in immediate:
            (update_now if rule.dtype in FORMATS else self._update_with_torch)(operands, rule)
        parameters = [parameter for parameter, *_ in work]
        torch.autograd.graph.increment_version(parameters)
        for parameter in parameters:
            state = self.state[parameter]
            state["step"] += 1
            self._remainders.watch(parameter, state)

    def state_dict(self) -> dict[str, Any]:
        def make_standalone(_: object, packed: dict[str, Any]) -> None:
            for packed_group, group in zip(packed["param_groups"], self.param_groups, strict=True):
                for index, parameter in zip(packed_group["params"], group["params"], strict=True):
                    if index in packed["state"]:
                        packed["state"][index] = standalone_state(self, parameter)

        self._in_backward.raise_if_failed()
        with self.register_state_dict_post_hook(make_standalone, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but without rounding the state to the parameters' dtype."""
        loaded: dict[Tensor, dict[str, Tensor]] = {}

        def take_tensors(_: object, given: dict[str, Any]) -> dict[str, Any]:
            ids = [index for group in given["param_groups"] for index in group["params"]]
            parameters, arrays = all_parameters(self), state_arrays(self)
            rest = dict(given["state"])
            for index, parameter in zip(ids, parameters, strict=False):
                if index in rest and len(ids) == len(parameters):
                    split = adopt_state(parameter, rest[index], arrays[parameter], index)
                    loaded[parameter], rest[index] = split
            # The width is this optimizer's choice, like its store.
            groups = [dict(group) for group in given["param_groups"]]
            for group, own in zip(groups, self.param_groups, strict=False):
                group.pop("state_bits", None)
                group.update({key: own[key] for key in own.keys() & {"state_bits"}})
            return given | {"state": rest, "param_groups": groups}

        def put_tensors(_: object) -> None:
            self._remainders = Remainders()
            for parameter, tensors in loaded.items():
                state = self.state[parameter]
                state.update(tensors)
                if "step" in state or (tensors and self._may_lack_count):
                    step = torch.as_tensor(state.get("step", 1))
                    state["step"] = step.to("cpu", torch.float32, copy=True)
                self._remainders.watch(parameter, state)

        with (
            self.register_load_state_dict_pre_hook(take_tensors),
            self.register_load_state_dict_post_hook(put_tensors, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._in_backward.raise_if_failed()
        names = "max_grad_norm", "state_bits", "update_in_backward", "grad_norm", "skipped_steps"
        own = {name: getattr(self, name) for name in names}
        state = defaultdict(dict, {p: standalone_state(self, p) for p in self.state})
        return super().__getstate__() | own | {"state": state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_in_backward" not in vars(self):
            self._in_backward = InBackward(self)
        self._in_backward.reset()  # all state is new, and with it any failure is forgotten
        self.update_in_backward = vars(self).pop("update_in_backward", self.update_in_backward)
        self._remainders = Remainders()
        for parameter, own in self.state.items():
            if isinstance(parameter, Tensor):
                self._remainders.watch(parameter, own)


def take_over(optimizer: Any, cls: type[RuleOptimizer]) -> None:
    """Makes torch's optimizer one of ours, unless somebody but a scheduler has patched its step."""
    patched = vars(optimizer).get("step")
    if patched and not hasattr(patched, "_wrapped_by_lr_sched"):
        return
    optimizer.__class__ = cls
    optimizer._patch_step_function()
    optimizer._start(None)
    vars(optimizer).pop("step", None)  # it calls the old class's; `Updater` replaces it


def configure(optimizer: RuleOptimizer, state_bits: int, update_in_backward: bool) -> None:
    """Changes these two settings. State that exists is converted by its next update."""
    check_state_bits(state_bits)
    optimizer.state_bits, optimizer.update_in_backward = state_bits, update_in_backward


def state_arrays(optimizer: RuleOptimizer) -> dict[Tensor, tuple[Array, ...]]:
    """All the state that each parameter may have, beside `step`."""
    pairs = ((p, group) for group in optimizer.param_groups for p in group["params"])
    return {p: optimizer._rule_of(p, group).state for p, group in pairs}


def standalone_state(optimizer: RuleOptimizer, parameter: Tensor) -> dict[str, Any]:
    """A parameter's state as it is saved, with any edit of the weight taken into account."""
    return optimizer._remainders.standalone(parameter, optimizer.state[parameter])


def expect_new_weights(optimizer: RuleOptimizer) -> None:
    """Drops the snapshots of the weights, which are about to be loaded with their state."""
    optimizer._remainders = Remainders()


def all_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def skip_step(optimizer: Optimizer, norm: float, expected: bool = False) -> None:
    """Counts a step whose gradients are not finite. A dynamic loss scale has `expected` ones."""
    if isinstance(optimizer, RuleOptimizer):
        optimizer.skipped_steps += 1
    if store := store_of(all_parameters(optimizer)):
        blocks_of(store).note_skipped_step()
    if not expected:
        message = f"Skipping an optimizer step, because the gradients' norm is {norm}."
        warnings.warn(message, RuntimeWarning, stacklevel=5)


def _rule_for_gradient(rule: UpdateRule, gradient: Tensor) -> UpdateRule:
    if adapted := rule.for_gradient(dtype_name(gradient)):
        return adapted
    raise ConfigError(
        f"A torch.{rule.dtype} parameter has a {gradient.dtype} gradient, which swapstore's "
        f"{rule.name} does not support. Leave `grad_dtype` unset."
    )


def _with_padding(operands: list[Tensor], rule: UpdateRule) -> list[Any]:
    """A shard's operands with their padding, if all have it: only whole blocks can be queued."""
    if (weight := with_padding(operands[0])) is operands[0]:
        return operands
    padded = list(map(with_padding, operands))
    lengths = [(array.length(len(weight)),) for array in rule.arrays]
    return padded if [tensor.shape for tensor in padded] == lengths else operands


def _gradient_for(parameter: Tensor, gradient: Tensor) -> Tensor:
    weight = local_of(parameter)
    if is_paged(weight) and can_be_paged(gradient):
        return paged_gradient(weight, gradient)
    return gradient
