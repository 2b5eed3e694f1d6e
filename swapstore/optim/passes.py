"""Follows each backward pass for `update_in_backward`, and hands over gradients as they are done.

A weight's turn comes when its gradient has arrived, and the pass has gone by the weight's first
read. By then no node and no recomputation needs it, nor adds to its gradient. A weight whose reads
are not known waits for the end of the pass. If anything does use one too late, that raises.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from swapstore import internals
from swapstore.errors import ConfigError, SwapError
from swapstore.optim.in_backward import (
    EarlyStep,
    Group,
    check_no_clipping,
    check_other_step,
    newest_first,
    second_backward,
)
from swapstore.paging import cache_bytes, memory_of, reads, watch_of
from swapstore.paging.patches.unfinished import unfinished_steps
from swapstore.paging.shards import is_sharded, local_of
from swapstore.patching import Function, Patch
from swapstore.sizes import MIB

if TYPE_CHECKING:
    from swapstore.optim.base import RuleOptimizer

Node = Any  # autograd's

_BATCH_BYTES = MIB  # smaller gradients wait for others, since each call to the store has a cost
_LEAD_SHARE = 8  # of the cache


class _Local(threading.local):
    graph: _Graph | None = None  # of the pass that this thread has started
    is_last: bool | None = None  # within `micro_batch`


_local = _Local()
_open: set[_Pass] = set()


@contextlib.contextmanager
def micro_batch(is_last: bool) -> Iterator[None]:
    """For one of several that make a batch, which may run beside the others."""
    before = _local.is_last, reads.local.is_behind
    _local.is_last, reads.local.is_behind = is_last, not is_last
    try:
        yield
    finally:
        _local.is_last, reads.local.is_behind = before


class _Graph:
    """The nodes of a pass, in the order in which they were made, and its leaves."""

    def __init__(self, roots: Sequence[Any]) -> None:
        starts = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
        self.starts: list[Node] = [node for node in starts if node is not None]
        found, waiting = set(self.starts), list(self.starts)
        while waiting:
            for node, _ in waiting.pop().next_functions:
                if node is not None and node not in found:
                    found.add(node)
                    waiting.append(node)
        leaves = {node for node in found if type(node) is internals.AccumulateGrad}
        self.leaves: set[Tensor] = {node.variable for node in leaves}
        self._nodes = sorted(found - leaves, key=internals.node_number)
        self._numbers = list(map(internals.node_number, self._nodes))

    def last_to_need(self, watch: reads.Watch) -> Node | None:
        time = watch.first_read_after(self._numbers[0]) if self._nodes else None
        return None if time is None else self._nodes[bisect_left(self._numbers, time) - 1]


class _Pass:
    """One optimizer's share of a backward pass."""

    def __init__(self, optimizer: RuleOptimizer, groups: dict[Tensor, list[Group]], graph: _Graph):
        self.has_loss_scale = False
        self._optimizer, self._groups, self._graph = optimizer, groups, graph
        self._step: EarlyStep | None = None
        self._task: int | None = None  # a re-entrant checkpoint runs passes of its own inside
        self._arrived: dict[Tensor, None] = {}
        self._taken: set[Tensor] = set()
        self._passed: set[Tensor] = set()  # the pass has gone by their first read
        self._to_come = graph.leaves & groups.keys()
        self._batch: list[tuple[Tensor, Group, Tensor]] = []
        self._downloading: deque[tuple[list[tuple[Tensor, Group, Tensor]], int]] = deque()
        self._batch_bytes = 0
        self._lock = threading.RLock()  # each device has a thread in autograd

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        handles = self._add_hooks()
        _open.add(self)
        try:
            yield
            self._finish()
        except BaseException:
            if self._step and self._optimizer in unfinished_steps:
                self._step.fail(self._groups)
            elif self._step:
                self._optimizer._in_backward.reset()
            raise
        finally:
            _open.discard(self)
            for handle in handles:
                handle.remove()

    def _add_hooks(self) -> list[Any]:
        watches = {p: watch for p in self._groups if (watch := watch_of(p, start=True))}
        sharers = Counter(map(memory_of, watches))
        passed_by: dict[Node, list[Tensor]] = {}
        for parameter in self._groups:
            alone = parameter in watches and sharers[memory_of(parameter)] == 1
            if alone and (node := self._graph.last_to_need(watches[parameter])) is not None:
                passed_by.setdefault(node, []).append(parameter)
        return [
            *(node.register_prehook(self._on_start) for node in self._graph.starts),
            *(n.register_hook(functools.partial(self._on_node, p)) for n, p in passed_by.items()),
            *(p.register_post_accumulate_grad_hook(self._on_gradient) for p in self._groups),
        ]

    def _on_start(self, gradients: object) -> None:
        self._task = internals.backward_task()

    @internals.never_compiled
    def _on_node(self, parameters: list[Tensor], *gradients: object) -> None:
        with self._lock:
            for parameter in parameters:
                self._passed.add(parameter)
                self._take_if_due(parameter)

    @internals.never_compiled
    def _on_gradient(self, parameter: Tensor) -> None:
        if _local.graph not in (None, self._graph):  # an earlier micro-batch's
            return
        with self._lock:
            if parameter in self._taken:
                raise SwapError(
                    "A weight got a further gradient after update_in_backward had taken it as "
                    "complete. Turn the setting off for this model."
                )
            if not self._step and (earlier := self._optimizer._in_backward.step):
                if parameter in earlier.applied:
                    parameter.grad = None
                raise second_backward()
            if not (self._step or self._begin()):
                return
            self._arrived[parameter] = None
            if internals.backward_task() == self._task:
                self._to_come.discard(parameter)
            self._take_if_due(parameter)

    def _begin(self) -> bool:
        state = self._optimizer._in_backward
        check_no_clipping(self._optimizer.max_grad_norm, "max_grad_norm")
        if self.has_loss_scale:
            raise ConfigError(
                "update_in_backward cannot go with a GradScaler's loss scale, which has to see "
                "all gradients before any is applied. Train in bf16, or turn the setting off."
            )
        if not state.is_last_pass():  # only now may an engine know whose pass this is
            return False
        self._step = state.step = EarlyStep(self._optimizer)
        return True

    def _take_if_due(self, parameter: Tensor) -> None:
        is_due = parameter in self._passed and parameter in self._arrived
        if not is_due or parameter in self._to_come:
            return
        self._take(parameter)
        if self._batch_bytes < _BATCH_BYTES:
            return
        waiting = self._downloading
        waiting.append((self._batch, self._batch_bytes))
        self._batch, self._batch_bytes = [], 0
        # A GPU's gradients wait until it has so much other work that it will not run dry meanwhile.
        lead = 0 if parameter.is_cpu else max(1, (cache_bytes([parameter]) or 0) // _LEAD_SHARE)
        while waiting and sum(nbytes for _, nbytes in waiting) - waiting[0][1] >= lead:
            self._apply(waiting.popleft()[0])

    def _take(self, parameter: Tensor) -> None:
        del self._arrived[parameter]
        gradient = parameter.grad
        if gradient is not None and gradient.layout == torch.strided:
            self._taken.add(parameter)
            self._batch += [(parameter, group, gradient) for group in self._groups[parameter]]
            self._batch_bytes += local_of(gradient).nbytes
            parameter.grad = None

    def _finish(self) -> None:
        # Earlier micro-batches may still be using what is left.
        for parameter in list(self._arrived) if _local.is_last is None else ():
            self._take(parameter)
        batch = [work for earlier, _ in self._downloading for work in earlier] + self._batch
        self._downloading, self._batch = deque(), []
        self._apply(batch)
        if self._step:
            self._step.end_backward()

    def _apply(self, batch: list[tuple[Tensor, Group, Tensor]]) -> None:
        if batch and self._step:
            self._step.apply(self._optimizer, batch, now=True)


def _passes_for(graph: _Graph) -> Iterator[_Pass]:
    """A parameter of several optimizers is the newest one's: the others may just be garbage."""
    on_ranks = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
    seen: set[Tensor] = set()
    for optimizer in newest_first():
        groups: dict[Tensor, list[Group]] = {}
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                # A whole parameter's gradient has yet to be averaged over the ranks.
                is_final = is_sharded(parameter) or not on_ranks
                if parameter.requires_grad and parameter.is_leaf and is_final:
                    groups.setdefault(parameter, []).append(group)
        groups = {parameter: own for parameter, own in groups.items() if parameter not in seen}
        seen.update(groups)
        state = optimizer._in_backward
        if state.step and not graph.leaves.isdisjoint(groups):
            state.step.raise_if_failed()
            raise second_backward()
        if optimizer.update_in_backward and _local.is_last is not False and state.is_last_pass():
            yield _Pass(optimizer, groups, graph)


def _check_none_applied(roots: Sequence[Any]) -> None:
    """An unpaged weight has no watch, and a recomputation would use its new values."""
    for step in (optimizer._in_backward.step for optimizer in newest_first()):
        if step and not _Graph(roots).leaves.isdisjoint(step.applied):
            raise second_backward()


def _updating(run_backward: Function) -> Function:
    def run(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        is_wanted = any(optimizer.update_in_backward for optimizer in newest_first())
        if not is_wanted or internals.in_backward():
            return run_backward(roots, *args, **kwargs)
        if not kwargs["accumulate_grad"]:
            _check_none_applied(roots)
            return run_backward(roots, *args, **kwargs)
        _local.graph = graph = _Graph(roots)
        _, _, create_graph, *_ = args
        try:
            with contextlib.ExitStack() as stack:
                passes = list(_passes_for(graph))
                for each in () if create_graph else passes:
                    stack.enter_context(each.running())
                return run_backward(roots, *args, **kwargs)
        finally:
            _local.graph = None
            reads.forget_reads()

    return run


def _noting_scale(scale: Function) -> Function:
    def note(gradient: Tensor) -> None:
        for each in list(_open):
            each.has_loss_scale = True

    def scaled(scaler: Any, outputs: Any) -> Any:
        result = scale(scaler, outputs)
        for loss in result if isinstance(result, list | tuple) else [result]:
            if scaler.is_enabled() and isinstance(loss, Tensor) and loss.requires_grad:
                loss.register_hook(note)
        return result

    return scaled


def watch_weights(optimizer: RuleOptimizer) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if watch := watch_of(parameter, start=True):
                watch.is_updated = False  # whatever an earlier optimizer has left undone


PATCH = Patch(
    "`update_in_backward`",
    "Wrappers on the entry to autograd's engine and on `GradScaler.scale`; a global hook before "
    "`step`; and only during a pass, hooks on its nodes and parameters",
    "They find when each gradient is complete, and refuse a loss scale or a second optimizer.",
    when="From the first optimizer with that setting",
    wraps={"autograd._engine_run_backward": _updating, "amp.GradScaler.scale": _noting_scale},
    action=lambda: register_optimizer_step_pre_hook(check_other_step),
    needs=["_C._autograd._get_sequence_nr"],
)
