"""`save_checkpoint`."""

import contextlib
import errno
import itertools
import os
import pathlib
import shutil
from typing import Any

from torch import nn
from torch.optim import Optimizer

from swapstore.checkpoint import folder, names, optimizers, randomness, writer
from swapstore.checkpoint.crew import working
from swapstore.checkpoint.manifest import Manifest, OptimizerRecord, Tree, serialize
from swapstore.checkpoint.values import Path, encode
from swapstore.checkpoint.writer import FileWriter, Section
from swapstore.errors import ConfigError, StorageError, SwapError
from swapstore.paging import is_paged
from swapstore.paging.optimizer_state import unfinished_steps
from swapstore.sizes import format_size

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_UNUSABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT)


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
    """
    save(path, model, optimizer, extra, compress)


def save(
    location: folder.Location,
    model: nn.Module,
    optimizer: Optimizer | None,
    extra: Any,
    compress: bool = False,
    with_gradients: bool = False,
    with_frozen: bool = True,
) -> None:
    path = folder.resolve(location)
    optimizers.check_arguments(model, optimizer)
    model = names.unwrapped(model)
    for blocks in {p._backing.blocks for p in model.parameters() if is_paged(p)}:
        blocks.finish_updates()
    if optimizer in unfinished_steps:
        raise SwapError(
            "Nothing was saved: the optimizer's last step was cut short, and may have changed "
            "only some of the state. Resume from an earlier checkpoint."
        )

    weights, gradients, extras = (
        Section(name, _dotted) for name in ("model", "gradients", "extra")
    )
    sections = [weights, gradients, extras]
    state = names.state_of(model, with_frozen)
    fields: dict[str, Any] = {
        "model": {name: encode(state[name], ("model", name), weights.keep) for name in state},
        "optimizer": None if optimizer is None else _describe(optimizer, model, sections),
        "gradients": _gradients_of(model, gradients) if with_gradients else None,
        "random": [encode(randomness.capture(), ("random", "random"), extras.keep)],
        "extra": encode(extra, ("extra",), extras.keep),
    }
    files = [FileWriter(s, bool(compress)) for s in sections if s.tensors or s is weights]
    try:
        with folder.drafting(path) as draft:
            draft.commit(serialize(_write(draft, files, fields, f"Saving {path.name}", compress)))
    except OSError as error:
        raise _explain(error, path, sum(file.size for file in files), compress) from error


def _write(
    draft: folder.Draft, files: list[FileWriter], fields: dict[str, Any], label: str, compress: bool
) -> Manifest:
    with contextlib.ExitStack() as stack:
        descriptors = {}
        for file in files:
            descriptors[file] = fd = draft.create(file.name)
            stack.callback(os.close, fd)
            file.reserve(fd)
        total = sum(file.size for file in files)
        crew = stack.enter_context(working(label, total, writer.CHUNK_BYTES, compress))
        return Manifest(
            id=draft.id,
            chunk_bytes=writer.CHUNK_BYTES,
            files={file.name: file.write(fd, crew) for file, fd in descriptors.items()},
            tensors={key: stored for file in files for key, stored in file.index.items()},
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
    named = list(zip(optimizers.parameters_of(optimizer), itertools.chain(*groups), strict=True))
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


def _explain(error: OSError, path: pathlib.Path, needed: int, compress: bool) -> Exception:
    message = f"Cannot save the checkpoint {str(path)!r}: {error.strerror or error}."
    if error.errno in _UNUSABLE or error.errno == errno.ENAMETOOLONG:
        return ConfigError(f"{message} Give a folder that this user can write to.")
    if error.errno in _FULL:
        free = shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free
        amount = f"{'up to ' * compress}{format_size(needed)}"
        message += f" It needs {amount}, with {format_size(free)} free."
    return StorageError(f"{message} No earlier checkpoint has been harmed.")
