"""`utils.zero_to_fp32`: a checkpoint's master weights, whoever saved it, without a model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from swapstore.checkpoint import folder, reader
from swapstore.checkpoint.manifest import Manifest
from swapstore.checkpoint.targets import Targets
from swapstore.checkpoint.values import decode
from swapstore.checkpoint.zero import ZeroCheckpoint, is_zero
from swapstore.engine import saving
from swapstore.errors import ConfigError
from swapstore.optim.exact import master_in
from swapstore.optim.state import FULL_MASTER, MASTER_NAMES
from swapstore.paging.files import tensorfile
from swapstore.paging.files.saved import SavedTensor
from swapstore.paths import replacing


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: folder.Location,
    tag: object = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    """The result is in RAM. To stay within a budget, use `swapstore.export_weights`."""
    if (path := saving.find(checkpoint_dir, tag)) is None:
        raise ConfigError(f"{str(checkpoint_dir)!r} has no file `latest`. Pass a tag.")
    weights, trained = _read_theirs(path) if is_zero(path) else _read_ours(path)
    kept = {id(weights[name]) for name in trained if name in weights}
    wide: dict[int, Any] = {}  # so that tied ones stay tied
    for value in weights.values():
        if id(value) not in wide and (id(value) in kept or not exclude_frozen_parameters):
            read = value.read() if isinstance(value, SavedTensor) else value
            is_narrow = isinstance(read, Tensor) and read.is_floating_point() and read.itemsize == 2
            wide[id(value)] = read.float() if is_narrow else read
    return {name: wide[id(value)] for name, value in weights.items() if id(value) in wide}


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: folder.Location, tag: object = None
) -> nn.Module:
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    model.load_state_dict(state, strict=False)
    return model


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: folder.Location,
    output_dir: folder.Location,
    max_shard_size: object = None,
    safe_serialization: bool = False,
    tag: object = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes one file, whatever `max_shard_size` is."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
    (target := folder.resolve(output_dir)).mkdir(parents=True, exist_ok=True)
    if safe_serialization:
        tensorfile.write_file(state, target / "model.safetensors", {"format": "pt"})
        return
    with replacing(target / "pytorch_model.bin") as file:
        torch.save(state, file)


def _read_theirs(path: Path) -> tuple[dict[str, Any], list[str]]:
    saved = ZeroCheckpoint(path)
    for file in saved.files:
        file.verify()
    return saved.weights, list(saved.trained)


def _read_ours(path: Path) -> tuple[dict[str, Any], list[str]]:
    with reader.reading(path) as source, reader.interpreting(path):
        manifest, targets = source.manifest, Targets(source.manifest.tensors)
        trees = manifest.model.items()
        weights = {
            n: decode(t, (n,), lambda key, _: targets.ordinary(key), False) for n, t in trees
        }
        masters = _masters_in(manifest, targets)
        chunks = source.chunks_of(targets.fresh)
        with source.working("Loading", chunks) as workers:
            source.read(chunks, targets.fresh, workers)
    exact = {id(weights[n]): master_in(weights[n], s) for n, s in masters.items() if n in weights}
    return {name: exact.get(id(value), value) for name, value in weights.items()}, list(masters)


def _masters_in(manifest: Manifest, targets: Targets) -> dict[str, dict[str, Any]]:
    """The state of each parameter that was trained, with targets for its master alone."""
    if not (record := manifest.optimizer):
        return {}

    def fetch(key: str, place: tuple[Any, ...]) -> Any:
        return targets.ordinary(key) if place[-1] in (*MASTER_NAMES, FULL_MASTER) else None

    saved = decode(record.state_dict, ("optimizer",), fetch, filled=False)
    return {
        name: saved["state"].get(index, {})
        for names, group in zip(record.parameters, saved["param_groups"], strict=True)
        for name, index in zip(names, group["params"], strict=True)
        if name is not None
    }
