"""One group of calls: where they switch, and what keeps their results those of the plain loop.

In the plain loop a call sees all that earlier calls did, and nothing of later ones. Gradients and
running statistics are kept in that order by *claims*. Anything else that calls could share ends
the taking of turns: the call waits for the earlier ones to finish, and the rest run in sequence.
If a later call has already gone past what changed, there is no remedy, and a `SwapError`.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, SupportsFloat

import torch
from torch import Tensor, nn

from swapstore import internals
from swapstore.errors import SwapError
from swapstore.paging import WaitingTensors, gradients
from swapstore.store import Store
from swapstore.training.interleaving.generators import Generators
from swapstore.training.interleaving.graphs import Graph, Node
from swapstore.training.interleaving.state import Change, ModelState
from swapstore.training.interleaving.turns import Task, take_turns


class _Local(threading.local):
    call: Call | None = None


_local = _Local()


def current_call() -> Call | None:
    """The call that this thread is making, if `interleave` is watching it."""
    return _local.call


class Group:
    def __init__(
        self,
        store: Store,
        state: ModelState,
        generators: Generators,
        stage_of: dict[object, int],
        on_resume: Callable[[int], None] | None,
        offloads: bool,
    ) -> None:
        """`stage_of` has the stages' layers and parameters. `on_resume` gets a call's index."""
        self.store, self.state, self.generators = store, state, generators
        self.stage_of, self.on_resume, self.offloads = stage_of, on_resume, offloads
        self.calls: list[Call] = []
        self.tasks: list[Task] = []  # theirs
        self.in_sequence = False
        self.steps_engine = True  # whether each call is expected to
        self.last_index = -1  # of the batch
        self.comparisons: list[tuple[str, SupportsFloat]] = []  # of buffers, not yet looked at
        self.claims: dict[object, Call] = {}  # the latest to claim each
        self.gated: set[Node] = set()
        self.cleanup = contextlib.ExitStack()

    def run(self, functions: Sequence[tuple[int, Callable[[], Any]]]) -> list[Call]:
        """Returns the calls that it made, which may be only the first few."""
        self.calls = [Call(self, *pair) for pair in functions]
        self.tasks = [call.task for call in self.calls]
        try:
            with self.cleanup:
                if len(self.calls) == 1:
                    self.in_sequence = True
                    self.calls[0].run()
                else:
                    torch.clear_autocast_cache()
                    take_turns(self.tasks, lambda: self.in_sequence)
            return [call for call in self.calls if call.is_done]
        finally:
            self.calls, self.tasks, self.claims, self.gated = [], [], {}, set()


class Call:
    def __init__(self, group: Group, index: int, function: Callable[[], Any]) -> None:
        self.group, self.index, self.function = group, index, function
        self.task = Task(self.run)
        self.result: Any = None
        self.is_done = self.has_stepped = False
        self.ends_update = False  # it has said that it will update the weights
        self.obstacle: str | None = None  # why it could not take turns
        self.is_obstacle_late = False  # it came after backward, and so hinders only later calls
        self.notes: dict[str, Any] = {}  # the engine's
        self.waiting = WaitingTensors(group.store, group.offloads)
        self._entered: set[nn.Module] = set()
        self._claimed: set[object] = set()
        self._stage: int | None = None
        self._is_watching = True
        self._was_cast = False  # it has switched under autocast
        # Of the pass that accumulates gradients:
        self._leaves: set[Tensor] | None = None
        self._has_hidden_passes = False
        self._stages_done: set[int] = set()
        self._passes_done = 0

    def run(self) -> None:
        group, outer = self.group, _local.call
        try:
            _local.call = self
            self._resume()
            with group.generators.of_call(self.index), self.waiting:
                self.result = self.function()
                self._finish()
        finally:
            _local.call = outer

    def earlier(self) -> list[Call]:
        """Those that the plain loop would have finished by now, and that have not."""
        return [c for c in self.group.calls if c.index < self.index and not c.is_done]

    def clock(self) -> float:
        """Seconds, not counting the other calls' turns."""
        return time.perf_counter() - self.task.paused_seconds

    def wait_for_earlier(self) -> None:
        self._wait(lambda: not self.earlier())
        while self.group.comparisons and not self._later():
            name, differs = self.group.comparisons.pop(0)
            if float(differs):
                self._fail(f"the function changes {name}")

    def end_update(self) -> None:
        """Leaves the later calls to the next group, unless they have started."""
        if not self._later():
            self.ends_update, end = True, self.group.calls.index(self) + 1
            del self.group.calls[end:], self.group.tasks[end:]

    def run_alone(self, reason: str) -> None:
        """Returns once the gradients are as the plain loop has them here. No more turns follow."""
        self._stop_turns(reason)
        self.wait_for_earlier()
        if any(call._claimed for call in self._later()):
            self._fail(reason)

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """For code that uses `p.grad` and allows for the other calls."""
        before, self._is_watching = self._is_watching, False
        try:
            yield
        finally:
            self._is_watching = before

    def steps_owed(self) -> int:
        """The engine's micro-steps that the plain loop would have counted by now."""
        return sum(not call.has_stepped for call in self.earlier()) * self.group.steps_engine

    # The hooks that `planning` installs.

    def on_module(self, module: nn.Module) -> None:
        self._entered.add(module)
        if internals.has_running_statistics(module) and (
            module.training or module in self.group.claims
        ):
            self._claim(module, f"a {type(module).__name__} runs twice in one micro-batch")

    def on_layer(self, layer: nn.Module, inputs: list[Tensor]) -> None:
        stage = self.group.stage_of.get(layer)
        if stage is None or stage == self._stage or internals.in_backward():
            return
        hidden = next((tensor for tensor in inputs if tensor.grad_fn), None)
        # A re-entrant checkpoint runs its layer under `no_grad`, on inputs that have a history.
        if torch.is_grad_enabled() or hidden is not None:
            self._stage = stage
            if hidden is not None:
                hidden.grad_fn.register_prehook(functools.partial(_leave_stage, stage))  # type: ignore[union-attr]
            self._switch(sum(tensor.numel() * tensor.itemsize for tensor in inputs[:1]))

    def on_gradient_access(self) -> None:
        if internals.in_backward() or not self._is_watching:
            return
        # Before anything has happened, the first call has the gradients to itself.
        if self._claimed or self.earlier() or any(call._claimed for call in self._later()):
            self.run_alone("the function uses the gradients")

    def backward(self, run: Callable[[], Any], roots: Sequence[Any]) -> Any:
        """Runs a pass that accumulates gradients."""
        graph, is_outermost = Graph(roots), not internals.in_backward()
        for node in graph.senders.keys() - self.group.gated:
            if is_outermost or isinstance(node.variable, nn.Parameter):
                self.group.gated.add(node)
                hook = functools.partial(_accumulate, node.variable)
                self.group.cleanup.callback(node.register_prehook(hook).remove)
        if not is_outermost:
            return run()
        if self._passes_done:  # later calls take the first pass for the only one
            self._stop_turns("the function runs backward twice")
        if graph.reuses_a_cast:
            self._stop_turns(reason := "a weight is used twice under autocast")
            if self._was_cast:
                self._fail(reason)
        self._leaves = {node.variable for node in graph.senders}
        self._has_hidden_passes = graph.has_hidden_passes
        shared = [senders for senders in graph.senders.values() if len(senders) > 1]
        try:
            with self.waiting.in_backward(shared), gradients.with_more_to_come(self._has_later):
                return run()
        finally:
            self._passes_done += 1

    def _has_later(self) -> bool:
        return self is not self.group.calls[-1] and not self.group.in_sequence

    def _later(self) -> list[Call]:
        return [c for c in self.group.calls if c.index > self.index and c.task.is_started]

    def _switch(self, carried_bytes: int) -> None:
        """Lets the next call have its turn."""
        if not self.obstacle:
            self._check_state()
            self.waiting.set_aside(carried_bytes)
        if not self.group.in_sequence:
            self._pause(None)

    def _wait(self, until: Callable[[], bool]) -> None:
        if not until():
            self._check_state()
        while not until():
            self._pause(until)

    def _pause(self, until: Callable[[], bool] | None) -> None:
        if internals.in_autocast():
            self._was_cast = True
            torch.clear_autocast_cache()  # all threads share it, and so would share graphs
        states = self.group.generators.capture()
        try:
            self.task.pause(until)
        finally:
            self.group.generators.restore(states)
            self._resume()

    def _resume(self) -> None:
        if self.group.on_resume:
            self.group.on_resume(self.index)
        calls = [call for call in self.group.calls if not call.is_done]
        following = calls[(calls.index(self) + 1) % len(calls)]
        if following is not self and following._leaves is not None:
            following.waiting.prefetch()

    def _claim(self, shared: object, reason_if_twice: str) -> None:
        """Returns once each earlier call has had its turn at it, or will have none."""
        if shared in self._claimed:
            self._stop_turns(reason_if_twice)
        self._wait(lambda: all(call._is_done_with(shared) for call in self.earlier()))
        if self.group.claims.get(shared, self).index > self.index:
            self._fail(reason_if_twice)
        self.group.claims[shared] = self
        self._claimed.add(shared)

    def _is_done_with(self, shared: object) -> bool:
        if self.group.in_sequence:
            return False
        if shared in self._claimed or self._passes_done:
            return True
        if self._leaves is None or shared in self._leaves:
            return False
        return not self._has_hidden_passes or self.group.stage_of.get(shared) in self._stages_done

    def _check_state(self, thorough: bool = False) -> list[Change]:
        """If this call has changed the model, hides that from the earlier ones until they end."""
        changes = self.group.state.changes(thorough)
        if changes:
            self._stop_turns(reason := f"the function changes {changes[0].name}")
            if self.earlier():
                undoable = [change.apply for change in changes if change.apply]
                if len(undoable) < len(changes):
                    self._fail(reason)
                for apply in undoable:
                    apply(False)
                try:
                    while self.earlier():
                        self._pause(None)
                finally:
                    for apply in undoable:
                        apply(True)
        return changes

    def _finish(self) -> None:
        self.wait_for_earlier()
        group, has_later = self.group, bool(self._later())
        if has_later:  # the last to finish looks, so that a GPU is waited for only once
            group.comparisons += group.state.compare_buffers()
        is_last = self.index == group.last_index and len(group.calls) > 1
        for change in (changes := self._check_state(thorough=not (has_later or is_last))):
            for later in self._later():
                if change.owner in later._entered or change.owner not in self._entered:
                    self._fail(f"the function changes {change.name}")
        if changes:
            self.group.state.accept()
        self.is_done = True

    def _stop_turns(self, reason: str) -> None:
        self.group.in_sequence = True
        if not self.obstacle:
            self.obstacle, self.is_obstacle_late = reason, self._passes_done > 0

    def _fail(self, reason: str) -> NoReturn:
        self._stop_turns(reason)
        raise SwapError(
            f"interleave cannot give the plain loop's results, because {reason}, which it did not "
            "do in earlier micro-batches. Do that outside `interleave`, or give this step to a "
            "plain loop. The gradients are partly accumulated: zero them before you go on."
        )


@internals.never_compiled
def _leave_stage(stage: int, incoming: Sequence[Tensor | None]) -> None:
    if call := _local.call:
        call._stage = None
        if call._leaves is not None:
            call._stages_done.add(stage)
        call._switch(sum(t.numel() * t.itemsize for t in incoming if t is not None))


@internals.never_compiled
def _accumulate(leaf: Tensor, incoming: object) -> None:
    if call := _local.call:
        call._claim(leaf, "a gradient is accumulated twice in one micro-batch")
