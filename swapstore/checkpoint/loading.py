"""`load_checkpoint`: match, verify, and only then change the model."""

import contextlib
import itertools
import pathlib
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swapstore.checkpoint import folder, names, optimizer_checks, optimizers, randomness
from swapstore.checkpoint.joined import members_of
from swapstore.checkpoint.manifest import Manifest, OptimizerRecord, Tree
from swapstore.checkpoint.reader import interpreting, reading
from swapstore.checkpoint.spans import require_plain_values
from swapstore.checkpoint.targets import Mismatch, Targets
from swapstore.checkpoint.values import Path, decode, tensor_key
from swapstore.checkpoint.workers import needing_memory
from swapstore.distributed.ranks import Ranks
from swapstore.errors import ConfigError, SwapError, first_few
from swapstore.optim.base import RuleOptimizer, all_parameters, expect_new_weights
from swapstore.optim.in_backward import drop_steps
from swapstore.optim.state import widened
from swapstore.paging import identity_of
from swapstore.paging.gradients import gradient_dtype
from swapstore.paging.patches import quantized
from swapstore.paging.patches.unfinished import unfinished_steps
from swapstore.store import signals

# Which of the model's tensors a checkpoint may lack. With "any" it may also have more.
Missing = Literal["none", "frozen", "any"]


def load_checkpoint(
    path: folder.Location, model: nn.Module, optimizer: Optimizer | None = None
) -> Any:
    """Restores the model, the optimizer and the random generators in place, and returns `extra`.

    The whole checkpoint is verified first. If it is damaged, or belongs to another model or
    optimizer, nothing changes.
    """
    return load(path, model, optimizer)


@signals.postponing
def load(
    path: folder.Location,
    model: nn.Module,
    optimizer: Optimizer | None,
    missing: Missing = "none",
    with_randomness: bool = True,
    check_extra: Callable[[Any], None] = lambda extra: None,
) -> Any:
    """Loads, and returns `extra`. If `check_extra` raises `Mismatch`, nothing has changed."""
    ranks = Ranks.of(model)
    with contextlib.ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
        with ranks.fail_together():
            optimizers.check_arguments(model, optimizer)
            reader = stack.enter_context(reading(path))
            with refusing(reader.path):
                plan = _Plan(
                    reader.manifest, names.unwrapped(model), optimizer, missing, ranks.rank
                )
        targets = plan.targets
        fresh, again = reader.chunks_of(targets.fresh), reader.chunks_of(targets.live)
        # Each rank checks what it needs, and its share of what no rank does.
        answers = ranks.exchange((reader.manifest.id, fresh + again))
        if len({checkpoint_id for checkpoint_id, _ in answers}) > 1:
            raise ConfigError(f"The ranks see different checkpoints at {str(reader.path)!r}.")
        unclaimed = set(reader.all_chunks()).difference(*(chunks for _, chunks in answers))
        checked = sorted({*fresh, *again, *sorted(unclaimed)[ranks.rank :: ranks.size]})
        # The threads have to end before a failure marks their targets as lost.
        overwriting = stack.enter_context(contextlib.ExitStack())
        workers = stack.enter_context(reader.working("Loading", checked + again))
        with ranks.fail_together():
            reader.read(checked, targets.fresh, workers)
            with refusing(reader.path):
                values = plan.decode()
                check_extra(values["extra"])
        with ranks.fail_together():
            drop_steps(model.parameters())
            for member in members_of(optimizer):
                if isinstance(member, RuleOptimizer):
                    expect_new_weights(member)
            overwriting.enter_context(targets.overwriting())
            reader.read(again, targets.live, workers)
            with _installing(reader.path):
                plan.install(values)
    if with_randomness and ranks.rank < len(reader.manifest.random):
        randomness.restore(values["random"])
    return values["extra"]


@contextlib.contextmanager
def refusing(path: pathlib.Path) -> Iterator[None]:
    try:
        with interpreting(path):
            yield
    except Mismatch as mismatch:
        raise ConfigError(
            f"The checkpoint {str(path)!r} does not match: {mismatch}. Nothing was loaded."
        ) from None


@contextlib.contextmanager
def _installing(path: pathlib.Path) -> Iterator[None]:
    """Explains a refusal by the user's own code, which alone can judge extra state and the like."""
    try:
        with needing_memory("load a checkpoint"):
            yield
    except SwapError:
        raise
    except Exception as error:
        raise ConfigError(
            f"The model's or the optimizer's load_state_dict refused {str(path)!r}: {error!r:.300}."
        ) from error


class _Plan:
    """Pairs a checkpoint's contents with a model and an optimizer, and changes neither."""

    def __init__(
        self,
        manifest: Manifest,
        model: nn.Module,
        optimizer: Optimizer | None,
        missing: Missing,
        rank: int,
    ) -> None:
        self.targets = Targets(manifest.tensors)
        self._manifest = manifest
        self._model = model
        self._optimizer = optimizer
        self._state = model.state_dict(keep_vars=True)
        self._keys = {names.bare(key): key for key in self._state}
        self._positions: list[list[int]] = []
        self._trees = {
            "random": manifest.random[rank % len(manifest.random)],
            "extra": manifest.extra,
        }
        self._trees["model"] = _as_tree(self._pair_model(missing))
        if optimizer is not None:
            if manifest.optimizer is None:
                raise Mismatch("it holds no optimizer state. To load weights alone, pass none")
            self._pair_optimizer(optimizer, manifest.optimizer)
            self._pair_gradients(manifest.gradients)
        for name, tree in self._trees.items():
            decode(tree, (name,), lambda key, _: self.targets.ordinary(key), filled=False)

    def decode(self) -> dict[str, Any]:
        """The values, checked for all that could make `install` fail."""
        trees = self._trees.items()
        values = {
            name: decode(tree, (name,), self.targets.get, filled=True) for name, tree in trees
        }
        randomness.check(values["random"])
        for name, value in values["model"].items():
            present = self._state[self._keys[name]]
            is_part = quantized.is_part(self._keys[name], self._state)  # as long as its JSON is
            if isinstance(present, Tensor) and not (name.endswith("_extra_state") or is_part):
                _require_shape(value, present, name)
                if value.layout != present.layout:
                    raise Mismatch(f"{name} is {present.layout}, and was saved as {value.layout}")
        parameters = names.parameters(self._model)
        for name, gradient in values.get("gradients", {}).items():
            if name in parameters:
                _require_shape(gradient, parameters[name], f"the gradient of {name}")
                if gradient.dtype not in _gradient_dtypes(parameters[name]):
                    raise Mismatch(f"the gradient of {name} was saved as {gradient.dtype}")
        if self._optimizer is not None:
            optimizers.reorder(values["optimizer"], self._positions)
            optimizer_checks.check(values["optimizer"], self._optimizer)
        return values

    def install(self, values: dict[str, Any]) -> None:
        if values["model"]:
            self._state.update({self._keys[name]: value for name, value in values["model"].items()})
            quantized.load_parts(self._state)
            self._model.load_state_dict(self._state)
        if self._optimizer is not None and self._manifest.optimizer:
            optimizers.install(self._optimizer, values["optimizer"], self._manifest.optimizer)
            for member in members_of(self._optimizer):
                unfinished_steps.discard(member)
        if "gradients" in values:
            for name, parameter in names.parameters(self._model).items():
                gradient = values["gradients"].get(name)
                if gradient is not None and gradient.dtype != gradient_dtype(parameter):
                    gradient = widened(gradient, "gradients")
                parameter.grad = gradient

    def _pair_model(self, missing: Missing) -> dict[str, Tree]:
        """Returns what only the model's own `load_state_dict` can take, such as extra state."""
        saved, model = self._manifest.model, self._model
        state = {name: self._state[key] for name, key in self._keys.items()}
        if missing == "any" and not state.keys().isdisjoint(saved):
            saved = {name: saved[name] for name in saved if name in state}
            state = {name: state[name] for name in saved}
        elif missing == "frozen":
            state = {n: v for n, v in state.items() if n in saved or not names.of_frozen(n, state)}
        for owner, has, lacks in (("model", state, saved), ("checkpoint", saved, state)):
            if strays := [name for name in has if name not in lacks]:
                raise Mismatch(f"only the {owner} has {first_few(strays)}")
        own = set()
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            if tensor.layout == torch.strided:
                if names.bare(name) in state:
                    require_plain_values(tensor, name)
                own.add(identity_of(tensor))
                own |= {identity_of(getattr(*part)) for part in quantized.parts_of(tensor)}
        others = {}
        for name, value in state.items():
            dense = isinstance(value, Tensor) and value.layout == torch.strided
            key = tensor_key(saved[name])
            if not (dense and identity_of(value) in own):
                is_free = name.endswith("_extra_state") or quantized.is_part(name, state)
                if dense and key and not is_free:
                    self.targets.require_like(key, value, name)
                others[name] = saved[name]
            elif key is None:
                raise Mismatch(f"{name} was not saved as a dense tensor")
            else:
                self.targets.overwrite(key, value, name)
        return others

    def _pair_optimizer(self, optimizer: Optimizer, record: OptimizerRecord) -> None:
        try:
            self._positions = optimizers.pair_up(record, self._model, optimizer)
        except ValueError as problem:
            raise Mismatch(problem) from None
        known = itertools.chain(*optimizers.names_by_group(self._model, optimizer))
        named = zip(all_parameters(optimizer), known, strict=True)
        outside = [parameter for parameter, name in named if name is None]
        for key, parameter in zip(record.outside, outside, strict=True):
            self.targets.overwrite(key, parameter, "a parameter from outside the model")

        wanted: list[tuple[str, Path]] = []

        def note(key: str, path: Path) -> Tensor:
            if len(path) == 4 and path[1] == "state":
                wanted.append((key, path))
                return torch.empty(0)
            return self.targets.ordinary(key)

        outline = decode(record.state_dict, ("optimizer",), note, filled=False)
        optimizers.reorder(outline, self._positions)
        parameters = optimizers.by_index(outline, optimizer)
        for key, (_, _, index, role) in wanted:
            if index in parameters:
                present = optimizer.state.get(parameters[index], {}).get(role)
                self.targets.state_of(parameters[index], key, str(role), present)
        self._trees["optimizer"] = record.state_dict

    def _pair_gradients(self, gradients: dict[str, Tree] | None) -> None:
        if gradients is None:
            return
        parameters = names.parameters(self._model)
        for name, tree in gradients.items():
            if key := tensor_key(tree):
                dtypes = _gradient_dtypes(parameters[name])
                self.targets.require_like(key, parameters[name], f"the gradient of {name}", dtypes)
                self.targets.state_of(parameters[name], key, "gradients", parameters[name].grad)
        self._trees["gradients"] = _as_tree(gradients)


def _gradient_dtypes(parameter: Tensor) -> tuple[torch.dtype, ...]:
    """Those that it loads, its own first. A 16-bit sum can go on in fp32, but not the reverse."""
    own = gradient_dtype(parameter)
    return (own, parameter.dtype) if own == torch.float32 and parameter.itemsize == 2 else (own,)


def _require_shape(value: object, like: Tensor, name: str) -> None:
    if not isinstance(value, Tensor) or value.shape != like.shape:
        raise Mismatch(f"{name} was not saved as a tensor of shape {tuple(like.shape)}")


def _as_tree(trees: dict[str, Tree]) -> Tree:
    return {"dict": [list(pair) for pair in trees.items()]}
