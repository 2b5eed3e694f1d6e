"""Runs backward passes, and keeps their gradients right while they add up over micro-batches.

Between backward passes every `p.grad` is the batch's true sum so far. A pass makes gradients that
are too large by some factor: the loss scale, or the number of micro-batches if the loop calls the
loss's own `backward`. So the sum is multiplied by that factor as the pass *opens*, and divided as
it *closes*, for all engines alike, since one's loss may reach another's model. On a paged gradient
that is only a pending factor, so nothing moves and nothing underflows.

From an engine's `step` to the next pass the sum is *held* away from `p.grad`, as in DeepSpeed,
whose scripts may call `zero_grad` before each micro-batch.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar
from weakref import ReferenceType, WeakSet, ref

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from swapstore import internals
from swapstore.paging.gradients import scale_gradient
from swapstore.paging.norms import square_sum
from swapstore.paging.patches.fsdp import has_shards
from swapstore.paging.shards import is_sharded, local_of, with_padding
from swapstore.store import signals
from swapstore.training.interleaving.group import Call, current_call
from swapstore.training.scaling import LossScaler


class Accumulator:
    _all: ClassVar[WeakSet["Accumulator"]] = WeakSet()
    _pass: ClassVar["_Pass | None"] = None  # the one that is open

    def __init__(
        self,
        parameters: Callable[[], list[Tensor]],
        scaler: LossScaler,
        micro_batches: int = 1,
        model: nn.Module | None = None,
    ) -> None:
        """The last two are for a loop that may call a whole loss's own `backward`."""
        self._parameters = parameters
        self.scaler = scaler
        self.micro_batches = micro_batches
        self.is_boundary: Callable[[], bool] = bool  # whether an update follows this micro-batch
        self.passes = 0  # by `backward`, since the last update
        self._held: dict[Tensor, Tensor] = {}
        self._shown: set[Tensor] = set()  # those whose `grad` includes what is held
        self._is_sum = False  # or else the loop has assigned gradients of a whole loss
        self._nodes: dict[Tensor, tuple[object, Any]] = {}
        self._unwatched = model if model is not None and has_shards(model) else None
        self._all.add(self)
        self.watch()

    @property
    def is_holding(self) -> bool:
        return bool(self._held) and not self._shown

    @property
    def has_unheld(self) -> bool:
        """Whether a micro-batch has begun to make gradients, and `hold` has not ended it."""
        return bool(self._pass) or any(p.grad is not None for p in self._parameters())

    def is_last_pass(self) -> bool:
        """Whether the running pass leaves the batch's whole sum in `p.grad`, with no factor."""
        current = Accumulator._pass
        is_plain = self.micro_batches == 1 and not self._held
        is_whole = current.owner is self if current and current.owner else is_plain
        return is_whole and self.scaler.scale == 1 and self.is_boundary()

    def watch(self) -> None:
        """Has a loss's own `backward` open a pass. Repeat it to cover newly trained parameters."""
        if self.micro_batches == 1 or torch.is_inference_mode_enabled():
            return
        for parameter in self._parameters():
            kind = parameter.dtype, parameter.device  # torch makes a new node if these change
            known = parameter in self._nodes and self._nodes[parameter][0] == kind
            if parameter.requires_grad and not (known or is_sharded(parameter)):
                node = torch.autograd.graph.get_gradient_edge(parameter).node
                node.register_prehook(_open_unscaled)
                self._nodes[parameter] = kind, node
        # Autograd never sees a shard, so there the pass shows at the outputs of FSDP's units.
        model, self._unwatched = self._unwatched, None
        for module in model.modules() if model is not None else ():
            if hasattr(type(module), "unshard"):
                module.register_forward_hook(_watch_outputs)

    def backward(self, share: Tensor, **options: Any) -> None:
        """Adds the gradients of a micro-batch's share of the loss."""
        call, current = current_call(), Accumulator._pass
        try:
            if not (call and current and current.calls - {call} and current.owner is self):
                self._open(dict.fromkeys(self._all, self.scaler.scale), owner=self)
            if call and (current := Accumulator._pass):
                current.calls.add(call)
            self.scaler.apply(share).backward(**options)
        finally:
            self.passes += 1
            self.close()

    def scale(self, share: Tensor) -> Tensor:
        """The loss whose own `backward` does the same."""
        reference, scale, loss = ref(self), self.scaler.scale, self.scaler.apply(share)

        def begin(gradient: Tensor) -> None:
            if (owner := reference()) and not _is_running():
                _run_alone()
                owner._open(dict.fromkeys(owner._all, scale), owner)
                _close_with_backward()

        if loss.requires_grad:
            loss.register_hook(begin)
        return loss

    @classmethod
    def close(cls) -> None:
        if cls._pass:
            cls._pass.calls.discard(current_call())
            if cls._pass.calls:
                return
        with _bookkeeping():
            current, Accumulator._pass = cls._pass, None
            for parameter, factor in _by_parameter(current.factors if current else {}).items():
                scale_gradients([parameter], 1 / factor)
            for each in current.factors if current else ():
                if current and any(p.grad is not None for p in each._parameters()):
                    each._is_sum = True
                    if current.owner is None:
                        each._show_held()

    def restore(self) -> None:
        """Leaves all of the batch's gradients so far in `p.grad`, and nothing held."""
        self.close()
        with _bookkeeping():
            self._take_share()
            self._show_held()
            self._held, self._shown, self._is_sum = {}, set(), True

    def hold(self) -> None:
        self.close()
        if self._pass:  # later micro-batches are still in it, and the last of them will hold
            return
        with _bookkeeping():
            self.restore()
            for parameter in self._parameters():
                if parameter.grad is not None:
                    self._held[parameter], parameter.grad = parameter.grad, None
            self._is_sum = False

    def adopt(self, scale: float) -> None:
        """Makes the loaded gradients, which are `scale` times too large, the batch's so far."""
        self._held, self._shown, self._is_sum = {}, set(), True
        scale_gradients(self._parameters(), 1 / scale)
        self.hold()

    @contextlib.contextmanager
    def scaled(self) -> Iterator[float]:
        """Gives the loss scale. The whole batch's gradients are in `p.grad`, times that."""
        self.restore()
        scale_gradients(self._parameters(), scale := self.scaler.scale)
        try:
            yield scale
        finally:
            scale_gradients(self._parameters(), 1 / scale)

    @classmethod
    def _open(cls, factors: dict["Accumulator", float], owner: "Accumulator | None") -> None:
        if (call := current_call()) and cls._pass and cls._pass.calls - {call}:
            call.run_alone("the function runs backward on several engines")
        with _bookkeeping():
            cls.close()
            for each in factors:
                each._take_share()
                each._notice_zero_grad()
            if owner:
                owner.restore()
            for parameter, factor in _by_parameter(factors).items():
                scale_gradients([parameter], factor)
            Accumulator._pass = _Pass(factors, owner)

    def _take_share(self) -> None:
        if not self._is_sum:
            scale_gradients(self._parameters(), 1 / self.micro_batches)

    def _show_held(self) -> None:
        """It stays held too. The pass may have been for another engine, and be thrown away."""
        for parameter, held in self._held.items():
            if parameter not in self._shown:
                fresh = parameter.grad
                if fresh is not None and fresh.is_sparse and not held.is_sparse:
                    fresh, held = held, fresh
                parameter.grad = held if fresh is None else fresh.add_(held)
                self._shown.add(parameter)

    def _notice_zero_grad(self) -> None:
        """Before a backward pass, `zero_grad` spares what is held."""
        for parameter in list(self._shown):
            gradient = parameter.grad
            untouched = gradient is None or gradient is self._held[parameter]
            if untouched or not square_sum(with_padding(local_of(gradient))):  # type: ignore[arg-type]
                parameter.grad = None
                self._shown.remove(parameter)


class _Pass:
    def __init__(self, factors: dict[Accumulator, float], owner: Accumulator | None) -> None:
        self.factors = factors
        self.owner = owner  # the engine that made its loss
        self.calls: set[Call] = set()  # interleaved micro-batches share one pass
        # What autograd calls as the pass ends, if it is to. A pass that fails drops it.
        self.callback: ReferenceType[Callable[[], None]] | None = None


def _by_parameter(factors: dict[Accumulator, float]) -> dict[Tensor, float]:
    """One factor for each, though an earlier Trainer or engine may have the same parameters."""
    ascending = sorted(factors.items(), key=lambda pair: pair[1])
    return {p: factor for each, factor in ascending if factor != 1 for p in each._parameters()}


def _is_running() -> bool:
    current = Accumulator._pass
    if current is None or (current.calls and current_call() not in current.calls):
        return False
    return current.callback is None or current.callback() is not None


def _run_alone() -> None:
    """Such a pass scales its own gradients before they join the sum, so it needs them apart."""
    if call := current_call():
        call.run_alone("the function calls a loss's own backward in place of engine.backward")


@contextlib.contextmanager
def _bookkeeping() -> Iterator[None]:
    call = current_call()
    with signals.atomic, torch.no_grad(), call.unwatched() if call else contextlib.nullcontext():
        yield


@internals.never_compiled
def _open_unscaled(gradients: object) -> None:
    if not _is_running():
        _run_alone()
        Accumulator._open({each: each.micro_batches for each in Accumulator._all}, owner=None)
        _close_with_backward()


def _close_with_backward() -> None:
    def close_last() -> None:
        internals.after_backward(Accumulator.close)  # after FSDP's own, which reduces gradients

    assert Accumulator._pass
    Accumulator._pass.callback = ref(close_last)
    internals.after_backward(close_last)


def _watch_outputs(module: nn.Module, inputs: object, outputs: object) -> None:
    for output in tree_leaves(outputs):
        if isinstance(output, Tensor) and output.grad_fn:
            output.register_hook(_open_unscaled)


def gradient_so_far(parameter: Tensor) -> Tensor | None:
    """The batch's sum, whether or not it is being held."""
    held = (each._held.get(parameter) for each in Accumulator._all)
    return next((g for g in (parameter.grad, *held) if g is not None), None)


def scale_gradients(parameters: Iterable[Tensor], factor: float) -> None:
    for parameter in dict.fromkeys(parameters) if factor != 1 else ():
        if parameter.grad is not None:
            scale_gradient(parameter.grad, factor, exactly=True)
