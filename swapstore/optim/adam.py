"""Adam and AdamW whose step only queues the work.

`step` works out everything that the update depends on (the norm, the clipping, the settings) and
returns. The store then runs the updates in the order of the next forward pass, overlapped with it.
Any access to a weight or its state waits for its own update, so the delay cannot be observed.
"""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from swapstore import internals
from swapstore.errors import ConfigError, SwapError
from swapstore.kernels import AdamArguments, AdamSettings
from swapstore.optim.clipping import clip_factor, global_norm
from swapstore.optim.remainders import FINGERPRINT, Remainders
from swapstore.optim.state import (
    MASTERS,
    Donated,
    complete_state,
    new_state,
    state_dtypes,
)
from swapstore.optim.updates import can_defer, deferred_update, update_now, update_with_torch
from swapstore.paging import (
    TensorUpdate,
    can_be_paged,
    is_paged,
    memory_of,
    queue_updates,
    store_of,
)
from swapstore.paging.gradients import paged_gradient, scale_gradient, split_factors
from swapstore.paging.norms import FORMATS
from swapstore.paging.patches.unfinished import unfinished_steps
from swapstore.paging.shards import local_of, own_part, with_padding
from swapstore.store import blocks_of


class Adam(torch.optim.Adam):
    """`torch.optim.Adam`, with `max_grad_norm` to clip by the global norm in the same pass.

    Moments are fp32 and 16-bit weights get an fp32 master. A step whose gradients are not finite
    is skipped, with a warning. `foreach` and `fused` are accepted and change nothing.
    """

    _pages_own_state = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> None:
        for name in ("capturable", "differentiable"):
            if options.get(name):
                raise ConfigError(f"{name}=True is not supported; use torch.optim.Adam for it.")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ConfigError(f"max_grad_norm={max_grad_norm!r} must be positive, or None.")
        betas = (float(betas[0]), float(betas[1]))
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)
        self._start(max_grad_norm)

    @classmethod
    def _take_over(cls, optimizer: Any) -> None:
        """Makes torch's Adam one of ours, unless somebody but a scheduler has patched its step."""
        patched = vars(optimizer).get("step")
        if patched and not hasattr(patched, "_wrapped_by_lr_sched"):
            return
        optimizer.__class__ = cls
        optimizer._patch_step_function()
        optimizer._start(None)
        vars(optimizer).pop("step", None)  # it calls the old class's; `Updater` replaces it

    def _start(self, max_grad_norm: float | None) -> None:
        self._step_supports_amp_scaling = False  # `fused` would have GradScaler skip unscaling
        self.max_grad_norm = max_grad_norm
        self.grad_norm: float | None = None  # at the last step, before clipping
        self.skipped_steps = 0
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

    def _step(self) -> None:
        work = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        gradients = [parameter.grad for parameter, _ in work]
        if any(gradient.layout != torch.strided for gradient in gradients):
            raise RuntimeError(
                "Adam does not support sparse gradients. Use torch.optim.SparseAdam or SGD for "
                "them, or make the embedding with sparse=False."
            )
        self.grad_norm = norm = global_norm(gradients)
        if not math.isfinite(norm):
            skip_step(self, norm)
            return
        factor = clip_factor(norm, self.max_grad_norm) if self.max_grad_norm else 1.0
        with split_factors(gradients) as pairs:
            self._update(work, [(values, pending * factor) for values, pending in pairs])
        if factor != 1.0:
            for gradient in gradients:
                scale_gradient(gradient, factor)

    def _update(
        self, work: list[tuple[Tensor, dict[str, Any]]], gradients: list[tuple[Tensor, float]]
    ) -> None:
        if not work:
            return
        # Parameters that share memory have to be updated one after the other.
        used = (local_of(t) for p, _ in work for t in (p, p.grad) if t is not None)
        users = Counter(map(memory_of, filter(is_paged, used)))
        times: Counter[int] = Counter()  # torch steps a parameter once for each time it is listed
        arguments: dict[AdamSettings, AdamArguments] = {}
        deferred: dict[object, list[TensorUpdate]] = {}
        immediate: list[tuple[list[Tensor], AdamSettings]] = []
        for (parameter, group), (gradient, factor) in zip(work, gradients, strict=True):
            state = self.state[parameter]
            self._remainders.void_edited(parameter, state)
            operands: list[Any] = [local_of(parameter), _gradient_for(parameter, gradient)]
            operands += complete_state(parameter, state, group["amsgrad"])
            if not operands[0].numel():
                continue
            if len({tensor.shape for tensor in map(with_padding, operands)}) == 1:
                operands = list(map(with_padding, operands))
            times[id(parameter)] += 1
            step = state["step"].item() + times[id(parameter)]
            settings = _settings(parameter, group, step, factor)
            alone = all(is_paged(t) and users[memory_of(t)] <= 1 for t in operands[:2])
            if alone and parameter.dtype in FORMATS and can_defer(operands):
                if settings not in arguments:
                    arguments[settings] = AdamArguments(settings)
                update = deferred_update(operands, arguments[settings])
                deferred.setdefault(store_of(operands), []).append(update)
            else:
                immediate.append((operands, settings))

        untouched = self not in unfinished_steps
        unfinished_steps.add(self)
        for updates in deferred.values():
            try:
                queue_updates(updates, key=id(self))
            except SwapError:
                if untouched:  # a store takes all of its updates or none
                    unfinished_steps.discard(self)
                raise
            untouched = False
        for operands, settings in immediate:
            if operands[0].dtype in FORMATS:
                update_now(operands, AdamArguments(settings))
            else:
                update_with_torch(operands, settings)
        parameters = [parameter for parameter, _ in work]
        torch.autograd.graph.increment_version(parameters)
        for parameter in parameters:
            state = self.state[parameter]
            state["step"] += 1
            self._remainders.watch(parameter, state)
        unfinished_steps.discard(self)

    def _expect_new_weights(self) -> None:
        """They are about to be loaded with their state, so the old ones need not be kept."""
        self._remainders = Remainders()

    def _standalone_state(self, parameter: Tensor) -> dict[str, Any]:
        return self._remainders.standalone(parameter, self.state[parameter])

    def state_dict(self) -> dict[str, Any]:
        def settle(_: object, packed: dict[str, Any]) -> None:
            for packed_group, group in zip(packed["param_groups"], self.param_groups, strict=True):
                for index, parameter in zip(packed_group["params"], group["params"], strict=True):
                    if index in packed["state"]:
                        packed["state"][index] = self._standalone_state(parameter)

        with self.register_state_dict_post_hook(settle, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, which would however round the moments to the parameters' dtype."""
        loaded: dict[Tensor, dict[str, Tensor]] = {}

        def take_tensors(_: object, given: dict[str, Any]) -> dict[str, Any]:
            ids = [index for group in given["param_groups"] for index in group["params"]]
            parameters = all_parameters(self)
            rest = dict(given["state"])
            for index, parameter in zip(ids, parameters, strict=False):
                if index in rest and len(ids) == len(parameters):
                    loaded[parameter], rest[index] = _adopt(parameter, rest[index], index)
            return given | {"state": rest}

        def put_tensors(_: object) -> None:
            self._remainders = Remainders()
            for parameter, tensors in loaded.items():
                state = self.state[parameter]
                state.update(tensors)
                if "step" in state:
                    state["step"] = state["step"].to("cpu", torch.float32, copy=True)
                self._remainders.watch(parameter, state)

        with (
            self.register_load_state_dict_pre_hook(take_tensors),
            self.register_load_state_dict_post_hook(put_tensors, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: vars(self)[name] for name in ("max_grad_norm", "grad_norm", "skipped_steps")}
        state = defaultdict(dict, {p: self._standalone_state(p) for p in self.state})
        return super().__getstate__() | own | {"state": state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._remainders = Remainders()
        for parameter, own in self.state.items():
            if isinstance(parameter, Tensor):
                self._remainders.watch(parameter, own)


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with the additions of `swapstore.Adam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


def all_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def skip_step(optimizer: torch.optim.Optimizer, norm: float, expected: bool = False) -> None:
    """Counts a step whose gradients are not finite. A dynamic loss scale has `expected` ones."""
    if isinstance(optimizer, Adam):
        optimizer.skipped_steps += 1
    if store := store_of(all_parameters(optimizer)):
        blocks_of(store).note_skipped_step()
    if not expected:
        message = f"Skipping an optimizer step, because the gradients' norm is {norm}."
        warnings.warn(message, RuntimeWarning, stacklevel=5)


def _settings(parameter: Tensor, group: dict[str, Any], step: float, factor: float) -> AdamSettings:
    beta1, beta2 = group["betas"]
    return AdamSettings(
        FORMATS.get(parameter.dtype, -1),
        step,
        float(group["lr"]),
        float(beta1),
        float(beta2),
        float(group["eps"]),
        float(group["weight_decay"]),
        bool(group["decoupled_weight_decay"]),
        bool(group["amsgrad"]),
        -factor if group["maximize"] else factor,
    )


def _gradient_for(parameter: Tensor, gradient: Tensor) -> Tensor:
    if gradient.dtype != parameter.dtype:
        raise ConfigError(
            f"A {parameter.dtype} parameter has a {gradient.dtype} gradient, which swapstore's "
            "Adam does not support. Leave `grad_dtype` unset."
        )
    weight = local_of(parameter)
    if is_paged(weight) and can_be_paged(gradient):
        return paged_gradient(weight, gradient)
    return gradient


def _adopt(
    parameter: Tensor, state: dict[str, Any], index: object
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Splits a loaded state into our own copies of its tensors, and the rest."""
    rest = dict(state)
    tensors = {FINGERPRINT: rest.pop(FINGERPRINT)} if FINGERPRINT in rest else {}
    masters = {name: rest.pop(name) for name, _ in MASTERS.values() if name in rest}
    for name, dtype in state_dtypes(parameter, amsgrad=True).items():
        value = rest.pop(name, masters.get(name))
        if value is None or (name in masters and value.dtype != dtype):
            continue
        if value.shape != parameter.shape:
            raise ValueError(
                f"The loaded {name} of parameter {index} has shape {tuple(value.shape)}, "
                f"and the parameter {tuple(parameter.shape)}."
            )
        if isinstance(state, Donated) and value.dtype == dtype and value.device == parameter.device:
            tensors[name] = value
            continue
        with torch.no_grad():
            tensors[name] = new_state(parameter, name, dtype).copy_(own_part(value, parameter))
    return tensors, rest
