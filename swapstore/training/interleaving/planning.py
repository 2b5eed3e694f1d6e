"""`interleave`: decides which calls go together, and installs the hooks that they switch in.

A function's first call runs alone, to be measured and watched. So does each call that follows one
which met an obstacle. Only after a call without any do the others take turns.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from swapstore import internals
from swapstore.distributed.launching import world_size
from swapstore.errors import ConfigError
from swapstore.log import announce
from swapstore.optim.passes import micro_batch
from swapstore.paging import cache_bytes, store_of
from swapstore.paging.gradients import gradient_dtype, watching_gradients
from swapstore.paging.patches import heap
from swapstore.paging.shards import local_of
from swapstore.patching import Patch, install
from swapstore.sizes import MIB, format_size
from swapstore.store.budget import MOST_INTERLEAVED
from swapstore.training.interleaving.generators import Generators
from swapstore.training.interleaving.group import Call, Group, current_call
from swapstore.training.interleaving.stages import layers_of, stages_of
from swapstore.training.interleaving.state import ModelState
from swapstore.training.interleaving.turns import spare_threads

Batch = TypeVar("Batch")
Result = TypeVar("Result")

_SPARE_BYTES = 128 * MIB  # that waiting calls may hold, however small a micro-batch is
_STAGES_IN_CACHE = 16

_running = threading.Lock()  # the hooks and the random generators are the whole process's


@dataclass
class _History:
    """Of one function on one model."""

    calls: int = 0
    is_trusted: bool = False
    steps_engine: bool = True
    saved_bytes: int = 0  # that a call saves for backward
    held_bytes: int = 0  # that it keeps in RAM while it waits


@dataclass
class _Record:
    histories: dict[object, _History] = field(default_factory=dict)
    said: set[str] = field(default_factory=set)


_records: WeakKeyDictionary[nn.Module, _Record] = WeakKeyDictionary()


def interleave(
    model: nn.Module, function: Callable[[Batch], Result], batches: Iterable[Batch]
) -> list[Result]:
    """Returns `[function(batch) for batch in batches]`, with the calls taking turns layer by layer.

    `function` runs one micro-batch's forward and backward passes. Each weight is then fetched once
    for all of them. With an engine it also calls `step`, and `batches` may span several updates.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"interleave takes a model or an engine, not {type(model).__name__}.")
    if not callable(function):
        raise ConfigError(f"interleave takes a function of a batch, not {type(function).__name__}.")
    remaining = iter(batches)
    results: list[Result] = []
    count_to_update = getattr(type(model), "_micro_batches_to_update", None)
    module: Any = model.module if count_to_update else model
    while True:
        # Where an engine's script decides on the updates, a whole data loader must not be read.
        count = count_to_update and (count_to_update(model) or MOST_INTERLEAVED)
        if not (part := list(itertools.islice(remaining, count))):
            return results
        results += interleave_one_update(module, function, part)


def interleave_one_update(
    model: nn.Module,
    function: Callable[[Batch], Result],
    batches: Sequence[Batch],
    trainer: object = None,
    ignored: Collection[str] = (),
    on_resume: Callable[[int], None] | None = None,
) -> list[Result]:
    """A `trainer`'s attributes are watched as the model's are, but for the `ignored` ones.
    `on_resume` gets the index of the call that is about to go on."""

    def call(index: int) -> Result:
        with micro_batch(is_last=index == len(batches) - 1):
            return function(batches[index])

    def call_plainly(index: int) -> Result:
        if on_resume:
            on_resume(index)
        return call(index)

    layers, indices = list(layers_of(model)), range(len(batches))
    if world_size() > 1:
        _say_once(model, "ranks", "on several ranks, micro-batches run in sequence")
    if not (layers and world_size() == 1 and torch.is_grad_enabled()):
        return list(map(call_plainly, indices))
    if not _running.acquire(blocking=False):
        raise ConfigError("interleave is running already, and cannot be nested or run twice.")
    try:
        generators = Generators(len(batches))
        if len(batches) > 1 and refetched_bytes(model) and not internals.in_dispatch_mode():
            with _hooks_on(model, layers):
                state = ModelState(model, trainer, ignored)
                histories = _records.setdefault(model, _Record()).histories
                history = histories.setdefault(_code_of(function), _History())
                calls = [functools.partial(call, index) for index in indices]
                return _in_groups(model, layers, calls, history, state, generators, on_resume)
        results = []
        for index in indices:
            with generators.of_call(index):
                results.append(call_plainly(index))
        return results
    finally:
        _running.release()


def refetched_bytes(model: nn.Module) -> int:
    """About what each further micro-batch of a plain loop moves: the weights twice, and the
    gradients out and in, but for what stays cached."""
    parameters = list(model.parameters())
    if (cached := cache_bytes(parameters)) is None:
        return 0
    sizes = (
        local_of(p).numel() * (p.itemsize + p.requires_grad * gradient_dtype(p).itemsize)
        for p in parameters
    )
    return max(0, 2 * (sum(sizes) - cached))


def advise(model: nn.Module, micro_batches: int, remedy: str) -> None:
    """Tells a job that accumulates in a plain loop, once, what interleaving would save it."""
    record = _records.setdefault(model, _Record())
    if micro_batches < 2 or record.histories or "advice" in record.said or world_size() > 1:
        return
    if (saving := (micro_batches - 1) * refetched_bytes(model)) and any(layers_of(model)):
        _say_once(
            model,
            "advice",
            f"each of the {micro_batches} micro-batches fetches the weights again. Interleaving "
            f"them would move up to {format_size(saving)} less a step: {remedy}",
        )
    record.said.add("advice")


def _in_groups(
    model: nn.Module,
    layers: list[nn.Module],
    batches: Sequence[Callable[[], Result]],
    history: _History,
    state: ModelState,
    generators: Generators,
    on_resume: Callable[[int], None] | None,
) -> list[Result]:
    parameters = list(model.parameters())
    store, cached, refetched = store_of(parameters), cache_bytes(parameters), refetched_bytes(model)
    assert store and cached
    stages = enumerate(stages_of(layers, cached // _STAGES_IN_CACHE))
    stage_of: dict[object, int] = {
        member: number
        for number, stage in stages
        for layer in stage
        for member in (layer, *layer.parameters())
    }
    results: list[Result] = []
    while (first := len(results)) < len(batches):
        size = _group_size(history, len(batches) - first, refetched)
        offloads = size > 1 or not history.calls
        group = Group(store, state, generators, stage_of, on_resume, offloads)
        group.steps_engine, group.last_index = history.steps_engine, len(batches) - 1
        indices = range(first, first + size)
        try:
            calls = group.run([(i, batches[i]) for i in indices])
        except BaseException:
            history.is_trusted = False
            raise
        results += [call.result for call in calls]
        _learn(model, history, calls, len(batches) - 1)
    return results


def _group_size(history: _History, remaining: int, refetched: int) -> int:
    if not history.is_trusted:
        return 1
    # Together, the calls that wait may hold what one call would in the plain loop.
    most = 1 + max(history.saved_bytes, _SPARE_BYTES) // max(1, history.held_bytes)
    groups = -(-remaining // min(most, MOST_INTERLEAVED))
    size = -(-remaining // groups)
    # Each call's activations go out and come back, which may cost more than its weights would.
    if 2 * history.saved_bytes * size >= refetched * (size - 1):
        return 1
    return max(1, spare_threads(size))


def _learn(model: nn.Module, history: _History, calls: list[Call], last_index: int) -> None:
    history.saved_bytes = sum(call.waiting.saved_bytes for call in calls) // len(calls)
    if calls[0].group.offloads:
        history.held_bytes = max(call.waiting.held_bytes for call in calls)
    history.steps_engine = calls[0].has_stepped
    # What a batch's last call does after backward, such as the update, hinders no other.
    obstacles = [
        call.obstacle
        for call in calls
        if call.obstacle
        and not (call.is_obstacle_late and (call.ends_update or call.index == last_index))
    ]
    if obstacles and history.calls:  # a first call may well set things up
        _say_once(model, "obstacle", f"micro-batches run in sequence while {obstacles[0]}")
    if obstacles or not any(call.obstacle for call in calls):
        history.is_trusted = not obstacles
    history.calls += len(calls)


def _code_of(function: Any) -> object:
    """Stays the same for a lambda or a closure that is made again for each step."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", type(function))


def _say_once(model: nn.Module, topic: str, message: str) -> None:
    if topic not in (said := _records.setdefault(model, _Record()).said):
        said.add(topic)
        announce(f"swapstore: {message}")


@contextlib.contextmanager
def _hooks_on(model: nn.Module, layers: list[nn.Module]) -> Iterator[None]:
    install(BACKWARD)
    BACKWARD.require()
    with contextlib.ExitStack() as stack:
        stack.enter_context(register_module_forward_pre_hook(_on_module))
        for layer in dict.fromkeys(layers):
            hook = layer.register_forward_pre_hook(_on_layer, prepend=True, with_kwargs=True)
            stack.enter_context(hook)
        stack.enter_context(model.register_forward_hook(_on_outputs))
        stack.enter_context(watching_gradients(_on_gradient_access))
        yield


@internals.never_compiled
def _on_module(module: nn.Module, inputs: object) -> None:
    if call := current_call():
        call.on_module(module)


@internals.never_compiled
def _on_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if call := current_call():
        call.on_layer(layer, [v for v in (*args, *kwargs.values()) if isinstance(v, Tensor)])


@internals.never_compiled
def _on_outputs(model: nn.Module, inputs: object, outputs: object) -> None:
    if call := current_call():
        call.waiting.note_outputs(outputs)


def _on_gradient_access() -> None:
    if call := current_call():
        call.on_gradient_access()


def _telling_the_call(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    def run(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(run_backward, roots, *args, **kwargs)
        call = current_call()
        return call.backward(proceed, roots) if call and kwargs["accumulate_grad"] else proceed()

    return run


BACKWARD = Patch(
    "`interleave`",
    "A wrapper on the entry to autograd's engine; no more `malloc` arenas; and only during the "
    "call, hooks on modules and on parameters' `grad`",
    "Micro-batches switch there, and must add their gradients in order and share memory.",
    when="From its first call",
    module="torch.autograd",
    action=heap.share_arenas,
    wraps={"_engine_run_backward": _telling_the_call},
)
