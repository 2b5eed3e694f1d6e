"""`save_checkpoint`."""

import contextlib
import errno
import functools
import itertools
import os
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from swapstore import paths
from swapstore.checkpoint import commit, folder, names, optimizers, randomness, writer
from swapstore.checkpoint.manifest import (
    DataFile,
    Manifest,
    OptimizerRecord,
    Stored,
    Tree,
    serialize,
    version_for,
)
from swapstore.checkpoint.values import Path, encode
from swapstore.checkpoint.workers import needing_memory, working
from swapstore.checkpoint.writer import FileWriter, Section
from swapstore.distributed.ranks import Ranks
from swapstore.errors import ConfigError, StorageError, SwapError
from swapstore.optim.base import all_parameters
from swapstore.optim.in_backward import check_between_steps
from swapstore.paging import finish_updates
from swapstore.paging.patches.unfinished import unfinished_steps
from swapstore.sizes import format_size
from swapstore.store import signals

_FULL = (errno.ENOSPC, errno.EDQUOT)
_UNUSABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT)

# What one rank wrote: its files, the places of its tensors, and its random generators.
_Share = tuple[dict[str, DataFile], list[tuple[str, Stored]], Tree]


def save_checkpoint(
    path: folder.Location,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    compress: bool = False,
) -> None:
    """Saves the model's state, the optimizer's, the random generators' and `extra` to a folder.

    A checkpoint that is there already stays whole until the new one is. Any other folder with
    something in it is refused. Gradients are not saved, so call this between optimizer steps.
    All ranks call it for a sharded model.
    """
    save(path, model, optimizer, extra, compress)


@signals.postponing
def save(
    location: folder.Location,
    model: nn.Module,
    optimizer: Optimizer | None,
    extra: Any,
    compress: bool = False,
    with_gradients: bool = False,
    with_frozen: bool = True,
) -> None:
    ranks = Ranks.of(model)
    with ranks.fail_together(), needing_memory("save a checkpoint"):
        path = folder.resolve(location)
        sections, fields = _collect(
            model, optimizer, extra, with_gradients, with_frozen, ranks.rank
        )
        files = [FileWriter(section, bool(compress), ranks) for section in sections]
        files = [file for file in files if file.index or file is files[0]]
    explaining = functools.partial(_explaining, path, sum(f.size for f in files), bool(compress))

    with explaining(), contextlib.ExitStack() as publishing:
        with ranks.fail_together(), explaining():
            opened = None if ranks.rank else publishing.enter_context(commit.drafting(path))
        draft = ranks.exchange(opened)[0]
        assert draft
        with ranks.fail_together(), explaining():
            written = _write(draft, files, f"Saving {path.name}")
        index = [pair for file in files for pair in file.index.items()]
        shares = ranks.exchange((written, index, fields.pop("random")))
        with ranks.fail_together(), explaining():
            if ranks.rank == 0:
                with publishing:
                    draft.commit(serialize(_manifest_of(draft, shares, fields)))
                with folder.opened(path):
                    pass  # where renames are not atomic, a save at the same time can break it


def _collect(
    model: nn.Module,
    optimizer: Optimizer | None,
    extra: Any,
    with_gradients: bool,
    with_frozen: bool,
    rank: int,
) -> tuple[list[Section], dict[str, Any]]:
    """The tensors, and the manifest's fields that refer to them."""
    optimizers.check_arguments(model, optimizer)
    model = names.unwrapped(model)
    state = names.state_of(model, with_frozen)
    finish_updates(model.parameters())
    check_between_steps(model.parameters())
    if optimizer in unfinished_steps:
        raise SwapError(
            "Nothing was saved: the optimizer's last step was cut short, and may have changed "
            "only some of the state. Resume from an earlier checkpoint."
        )
    weights, gradients, extras = (
        Section(name, _dotted) for name in ("model", "gradients", "extra")
    )
    sections = [weights, gradients, extras]
    random = encode(
        randomness.capture(), ("random", f"random{f'-{rank}' * bool(rank)}"), extras.keep
    )
    extras.private.update(extras.tensors)
    return sections, {
        "model": {name: encode(state[name], ("model", name), weights.keep) for name in state},
        "optimizer": None if optimizer is None else _describe(optimizer, model, sections),
        "gradients": _gradients_of(model, gradients) if with_gradients else None,
        "random": random,
        "extra": encode(extra, ("extra",), extras.keep),
    }


def _write(draft: commit.Draft, files: list[FileWriter], label: str) -> dict[str, DataFile]:
    with contextlib.ExitStack() as stack:
        descriptors = {}
        for file in files:
            descriptors[file] = fd = draft.create(file.name)
            stack.callback(os.close, fd)
            file.reserve(fd)
        total = sum(file.size for file in files)
        copying = not all(file.is_reserved for file in files)
        with working(label, total, writer.CHUNK_BYTES, copying) as workers:
            return {file.name: file.write(fd, workers) for file, fd in descriptors.items()}


def _manifest_of(draft: commit.Draft, shares: list[_Share], fields: dict[str, Any]) -> Manifest:
    files: dict[str, DataFile] = {}
    tensors: dict[str, Stored] = {}
    for rank, (written, index, _) in enumerate(shares):
        if not all(map(draft.holds, written)):
            raise ConfigError(
                f"Rank 0 cannot see what rank {rank} wrote to {str(draft.folder)!r}. "
                "Save to a folder that all nodes share."
            )
        files |= written
        for key, stored in index:
            if tensors.setdefault(key, stored) is not stored:
                tensors[key].parts += stored.parts
    for stored in tensors.values():
        stored.parts.sort(key=lambda part: part.rows)
    randoms = [random for _, _, random in shares]
    return Manifest(
        version=version_for(tensors),
        id=draft.id,
        chunk_bytes=writer.CHUNK_BYTES,
        files=files,
        tensors=tensors,
        random=randoms,
        **fields,
    )


def _dotted(path: Path) -> str:
    return ".".join(map(str, path[1:])) or str(path[0])


def _gradients_of(model: nn.Module, section: Section) -> dict[str, Tree]:
    gradients = {name: p.grad for name, p in names.parameters(model).items() if p.grad is not None}
    return {name: encode(g, ("gradients", name), section.keep) for name, g in gradients.items()}


def _describe(optimizer: Optimizer, model: nn.Module, sections: list[Section]) -> OptimizerRecord:
    state_dict = optimizer.state_dict()
    groups = optimizers.names_by_group(model, optimizer)
    named = list(zip(all_parameters(optimizer), itertools.chain(*groups), strict=True))
    known = {id(parameter): name for parameter, name in named if name}
    parameters = optimizers.by_index(state_dict, optimizer)

    def name_for(path: Path) -> str:
        if len(path) > 3 and path[1] == "state" and id(parameters.get(path[2])) in known:
            return _dotted((None, known[id(parameters[path[2]])], *path[3:]))
        return _dotted(path)

    sections.append(section := Section("optimizer", name_for))
    outside = [parameter for parameter, name in named if name is None]
    return OptimizerRecord(
        kind=optimizers.kind_of(optimizer),
        parameters=groups,
        outside=[section.keep(p, ("optimizer", "parameter", i)) for i, p in enumerate(outside)],
        state_dict=encode(state_dict, ("optimizer",), section.keep),
        skipped_steps=getattr(optimizer, "skipped_steps", 0),
    )


@contextlib.contextmanager
def _explaining(path: pathlib.Path, needed: int, compress: bool) -> Iterator[None]:
    try:
        with needing_memory("save a checkpoint"):
            yield
    except OSError as error:
        message = f"Cannot save the checkpoint {str(path)!r}: {error.strerror or error}."
        if error.errno in _UNUSABLE or error.errno == errno.ENAMETOOLONG:
            advice = "Give a folder that this user, on every node, can write to."
            raise ConfigError(f"{message} {advice}") from error
        if error.errno in _FULL:
            free = shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
            amount = f"{'up to ' * compress}{format_size(needed)}"
            message += f" It needs {amount}, with {format_size(free)} free."
        message += f"{paths.advice_for(error)} No earlier checkpoint has been harmed."
        raise StorageError(message) from error
