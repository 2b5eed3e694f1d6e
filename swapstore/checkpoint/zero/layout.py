"""Where each parameter's values are in a ZeRO checkpoint.

Stages 1 and 2 join a group's parameters and cut the result among the ranks. Stage 3 cuts each
parameter, padded to equal parts, and a rank joins its parts of a *sub-group*. With NVMe offload
those flat tensors are files of their own.
"""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from swapstore.checkpoint.zero.pickles import Pickle
from swapstore.errors import ConfigError, CorruptionError, StorageError
from swapstore.paging.files.saved import SavedTensor
from swapstore.store.sources import OpenFile, Span

# The keys beside which a run's `client_state` is saved.
_THEIRS = re.compile(
    r"module|buffer_names|optimizer|(frozen_)?param_shapes|shared_params|frozen_param_fragments"
    r"|lr_scheduler|data_sampler|random_ltd|sparse_tensor_module_names|(skipped|global)_steps"
    r"|global_samples|[dm]p_world_size|ds_(config|version)|universal_checkpoint_info"
    r"|checkpoint_parallel_dimensions"
)
_MASTER = ""  # among the names of state


@dataclass
class Trained:
    group: int
    master: SavedTensor
    arrays: dict[str, SavedTensor]  # state with a value for each element
    numbers: dict[str, Any]  # the rest, such as `step`


def is_zero(path: Path) -> bool:
    return any(path.glob("*model_states.pt"))


class ZeroCheckpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._models = self._open("*model_states.pt")
        self._optimizers = self._open("*optim_states.pt")
        self.trained: dict[str, Trained] = {}
        with self._interpreting():
            first = self._models[0]
            self._check_kind(state := first.content)
            self.run = first.read({k: v for k, v in state.items() if not _is_bulky(k)})
            self.client_state = {k: v for k, v in self.run.items() if not _THEIRS.fullmatch(k)}
            self._ranks = [each.content["optimizer_state_dict"] for each in self._optimizers]
            self._is_stage_3 = "fp32_flat_groups" in self._ranks[0]
            self.groups = self._optimizers[0].read(self._base(0)["param_groups"])
            self.loss_scaler = getattr(self._ranks[0].get("loss_scaler"), "__dict__", {})
            self._find_trained(state["param_shapes"])
            self.weights = self._find_weights(state)

    @property
    def files(self) -> list[Pickle]:
        return [*self._models, *self._optimizers]

    def _open(self, pattern: str) -> list[Pickle]:
        def numbers_in(path: Path) -> list[int]:
            return list(map(int, re.findall(r"\d+", path.name)))

        return [Pickle(path) for path in sorted(self.path.glob(pattern), key=numbers_in)]

    @contextlib.contextmanager
    def _interpreting(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ConfigError(
                f"{str(self.path)!r} is not a ZeRO checkpoint that swapstore can read ({error!r}). "
                "Convert its weights with the zero_to_fp32.py beside it."
            ) from error

    def _check_kind(self, state: dict[str, Any]) -> None:
        where, count = repr(str(self.path)), state["dp_world_size"]
        if state["mp_world_size"] != 1 or any(self.path.glob("*expert*")):
            raise ConfigError(f"{where} is from model or expert parallelism, which is not read.")
        if state.get("param_shapes") is None:
            raise ConfigError(
                f"{where} is DeepSpeed's, but not of a ZeRO optimizer at stage 1, 2 or 3. Its "
                'weights are under "module" in the file of model states.'
            )
        is_split = self._models[0].path.name.startswith("zero_pp")
        if (len(self._optimizers), len(self._models)) != (count, count if is_split else 1):
            raise CorruptionError(
                f"{where} is from {count} ranks, and lacks the files of some. If each node saved "
                "its own, copy them all into one folder."
            )

    def _base(self, rank: int) -> Any:
        """The state of the optimizer that ZeRO wraps."""
        base = self._ranks[rank][
            "optimizer_state_dict" if self._is_stage_3 else "base_optimizer_state"
        ]
        if not isinstance(base, dict):
            raise ConfigError(f"{str(self.path)!r} is an elastic_checkpoint, which is not read.")
        return base

    def _find_trained(self, all_shapes: Sequence[dict[str, Any]]) -> None:
        indices = [(g, index) for g, group in enumerate(self.groups) for index in group["params"]]
        paddings = self._ranks[0].get("param_alignment_paddings")
        ranks = range(len(self._ranks))
        for flat, (shapes, (group, index)) in enumerate(zip(all_shapes, indices, strict=True)):
            counts = [math.prod(shape) for shape in shapes.values()]
            if self._is_stage_3:
                counts = [-(-count // len(ranks)) for count in counts]
            elif paddings:
                counts = list(map(sum, zip(counts, paddings[flat], strict=True)))
            partitions = [self._partition(rank, flat, index, sum(counts)) for rank in ranks]
            state = self._base(0)["state"].get(index, {})
            numbers = self._optimizers[0].read(
                {k: state[k] for k in state if k not in partitions[0]}
            )
            if "step" in self.groups[group]:
                numbers["step"] = self.groups[group]["step"]
            start = 0
            for (name, shape), count in zip(shapes.items(), counts, strict=True):
                arrays = {
                    role: self._cut([each[role] for each in partitions], name, shape, start, count)
                    for role in partitions[0]
                }
                self.trained[name] = Trained(group, arrays.pop(_MASTER), arrays, numbers)
                start += count

    def _partition(self, rank: int, flat: int, index: int, count: int) -> dict[str, SavedTensor]:
        """A rank's flat tensors, by their names in the state."""
        key = "fp32_flat_groups" if self._is_stage_3 else "single_partition_of_fp32_groups"
        master, state = self._ranks[rank][key][flat], self._base(rank)["state"].get(index, {})
        tensors = {k: v for k, v in state.items() if isinstance(v, Tensor) and v.dim()}
        found = {}
        for role, tensor in (tensors | {_MASTER: master}).items():
            if self._is_stage_3 and count and not tensor.numel():
                found[role] = self._swapped(rank, tensor, count)
            elif self._is_stage_3 and tensor.numel() != count:
                raise ValueError(f"a sub-group has {tensor.numel()} values, and not {count}")
            else:
                found[role] = self._optimizers[rank].saved(tensor, role)
        return found

    def _swapped(self, rank: int, blank: Any, count: int) -> SavedTensor:
        folders = (self.path / "offloaded_tensors").glob("rank*")
        folder = {int(f.name.removeprefix("rank")): f for f in folders}.get(rank)
        path = (folder or self.path / "offloaded_tensors") / Path(f"{blank.ds_id}.tensor.swp").name
        try:
            span = Span(OpenFile(os.open(path, os.O_RDONLY), str(path)), 0, count * blank.itemsize)
        except OSError as error:
            raise StorageError(f"Cannot read rank {rank}'s {str(path)!r}: {error}.") from error
        if span.file.stamp[0] < span.nbytes:
            raise CorruptionError(f"{str(path)!r} has been cut short. Copy it again.")
        return SavedTensor(path.name, (span,), (count,), blank.dtype, blank.dtype, in_place=False)

    def _cut(
        self, parts: list[SavedTensor], name: str, shape: Sequence[int], start: int, count: int
    ) -> SavedTensor:
        """One parameter, from the ranks' partitions."""
        size = parts[0].dtype.itemsize
        if self._is_stage_3:
            spans = [
                s for part in parts for s in part.spans_of(start * size, (start + count) * size)
            ]
        else:
            spans = [span for part in parts for span in part.spans]
        first, nbytes = 0 if self._is_stage_3 else start * size, math.prod(shape) * size
        spans = replace(parts[0], spans=tuple(spans)).spans_of(first, first + nbytes)
        if sum(span.nbytes for span in spans) != nbytes:
            raise ValueError(f"it lacks some of the values of {name}")
        return replace(parts[0], name=name, spans=tuple(spans), shape=tuple(shape))

    def _find_weights(self, state: dict[str, Any]) -> dict[str, Any]:
        """The model's state, with the masters in their weights' places."""
        first, weights = self._models[0], {}
        for name, value in state["module"].items():
            is_dense = isinstance(value, Tensor) and value.is_contiguous()
            if is_dense and self._is_stage_3 and value.shape == torch.Size([0]):
                continue  # a parameter, whose parts are elsewhere
            is_plain = is_dense and not name.endswith("_extra_state")
            weights[name] = first.saved(value, name) if is_plain else first.read(value)
        for name, shape in (state.get("frozen_param_shapes") or {}).items():
            if self._is_stage_3 and name not in weights:
                parts = [
                    m.saved(m.content["frozen_param_fragments"][name], name) for m in self._models
                ]
                weights[name] = self._cut(parts, name, shape, 0, math.prod(parts[0].shape))
        weights |= {name: trained.master for name, trained in self.trained.items()}
        tied = dict(state.get("shared_params") or {})
        return weights | {name: weights[tied[name]] for name in tied if tied[name] in weights}


def _is_bulky(key: str) -> bool:
    return key in ("module", "frozen_param_fragments", "optimizer")
