"""Writes a model's weights alone, for use without swapstore. Every export runs in `exporting`."""

import contextlib
import errno
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.optim import Optimizer

from swapstore import paths
from swapstore.checkpoint import folder, names, optimizers, pickles
from swapstore.checkpoint.manifest import name_of_dtype
from swapstore.checkpoint.spans import require_plain_values
from swapstore.checkpoint.workers import needing_memory
from swapstore.distributed.gathering import gathered
from swapstore.distributed.ranks import Ranks
from swapstore.errors import ConfigError, StorageError
from swapstore.optim.base import RuleOptimizer, standalone_state
from swapstore.optim.compact import master_of
from swapstore.optim.in_backward import check_between_steps
from swapstore.paging import identity_of, is_paged, paged_zeros
from swapstore.paging.files import tensorfile
from swapstore.paging.layouts import tiles_of
from swapstore.paging.shards import is_sharded, local_of, sharded_like

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def export_weights(
    path: folder.Location,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Writes the weights to a folder, in `dtype` or else as they are. The model does not change.

    A Hugging Face model's folder opens with `from_pretrained`; any other gets `model.safetensors`.
    Given our optimizer, 16-bit weights are converted from their fp32 masters.
    """
    target = folder.resolve(path)
    optimizers.check_arguments(model, optimizer)
    model = names.unwrapped(model)
    if dtype is not None and dtype not in _DTYPES:
        raise ConfigError(f"dtype={dtype!r} is not one of {', '.join(map(str, _DTYPES))}.")
    if folder.is_checkpoint(target) or target.is_file():
        what = "a file" if target.is_file() else "a checkpoint"
        raise ConfigError(f"Will not export to {str(target)!r}, which is {what}.")
    with exporting(target, model, _converted(exportable(model), dtype, optimizer)) as weights:
        if weights is not None:
            _write_folder(target, model, weights, dtype)


def export_file(path: Path, model: nn.Module, with_frozen: bool) -> None:
    """Writes the weights as they are to one file: safetensors by its suffix, else `torch.save`."""
    state = names.state_of(names.unwrapped(model), with_frozen)
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    with exporting(path, model, tensors) as weights:
        if weights is None:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            packed = {name: _convert(tensor, None, {}) for name, tensor in weights.items()}
            tensorfile.write_file(packed, path, {"format": "pt"})
        else:
            pickles.write_file(weights, path)


@contextlib.contextmanager
def exporting(
    target: folder.Location, model: nn.Module, tensors: Mapping[str, Tensor]
) -> Iterator[dict[str, Tensor] | None]:
    """Yields the model's `tensors`, whole, to the rank that writes `target`, and None to the rest.

    All ranks enter it. A failure to write is a `StorageError` on every one of them.
    """
    check_between_steps(model.parameters())
    ranks, weights = Ranks.of(model), gathered(tensors)
    with ranks.fail_together(), needing_memory("export the weights"):
        try:
            yield weights if ranks.rank == 0 else None
        except (OSError, SafetensorError) as error:  # the library writes a model that is not paged
            message = f"Cannot export to {str(target)!r}: {error}.{_advice_for(error)}"
            raise StorageError(message) from error


def _advice_for(error: OSError | SafetensorError) -> str:
    if isinstance(error, OSError):
        return paths.advice_for(error)
    return f" {paths.file_size_advice()}." * (os.strerror(errno.EFBIG) in str(error))


def _converted(
    tensors: Mapping[str, Tensor], dtype: torch.dtype | None, optimizer: Optimizer | None
) -> dict[str, Tensor]:
    """The tensors in `dtype`, from their masters if they have any. Ties and shards are kept."""
    results: dict[object, Tensor] = {}
    weights = {}
    with torch.no_grad(), needing_memory("export the weights"):
        for name, tensor in tensors.items():
            require_plain_values(tensor, name)
            if (identity := identity_of(tensor)) not in results:
                kept = tensor.dtype in (dtype, tensorfile.PAIRED)  # torch cannot convert float4
                converts = dtype and tensor.is_floating_point() and not kept
                masters = _masters(optimizer, tensor) if converts else {}
                local = _convert(local_of(tensor), dtype if converts else None, masters)
                results[identity] = sharded_like(local, tensor)
            weights[name] = results[identity]
    return weights


def _write_safetensors(weights: Mapping[str, Tensor], path: Path) -> None:
    """Writes each tied tensor under its first name alone, as safetensors' `load_model` demands."""
    first_names: dict[object, str] = {}
    tensors, aliases = {}, {}
    for name, tensor in weights.items():
        if (first := first_names.setdefault(identity_of(tensor), name)) == name:
            tensors[name] = _convert(tensor, None, {})
        else:
            aliases[name] = first
    tensorfile.write_file(tensors, path, aliases | {"format": "pt"})


def _write_folder(
    target: Path, model: nn.Module, weights: dict[str, Tensor], dtype: torch.dtype | None
) -> None:
    save_pretrained: Any = getattr(model, "save_pretrained", None)
    target.mkdir(parents=True, exist_ok=True)
    if save_pretrained is None:
        _write_safetensors(weights, target / "model.safetensors")
        return
    save_pretrained(target, state_dict=weights)
    if dtype and (config := target / "config.json").exists():
        settings = _with_dtype(json.loads(config.read_bytes()), name_of_dtype(dtype))
        with paths.replacing(config) as file:
            file.write(json.dumps(settings, indent=2, sort_keys=True).encode() + b"\n")


def _masters(optimizer: Optimizer | None, tensor: Tensor) -> Mapping[str, Any]:
    if isinstance(optimizer, RuleOptimizer) and tensor in optimizer.state:
        return {name: local_of(v) for name, v in standalone_state(optimizer, tensor).items()}
    return {}


def _convert(tensor: Tensor, dtype: torch.dtype | None, state: Mapping[str, Any]) -> Tensor:
    """The tensor in `dtype`: contiguous, and in the store if the original is."""
    tensor = tensor.detach()
    if dtype is None and tensor.is_contiguous():
        return tensor
    layout = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta")
    result = (
        paged_zeros(tensor, layout) if is_paged(tensor) else torch.empty_like(layout, device="cpu")
    )
    for tile in tiles_of(result):
        result[tile] = master_of(tensor, state, tile)
    return result


def _with_dtype(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """Sets a config's dtype, which a composite model repeats in the config of each part."""
    for key, value in settings.items():
        if key == "dtype":
            settings[key] = name
        elif isinstance(value, dict) and key.endswith("config"):
            _with_dtype(value, name)
    return settings


def exportable(model: nn.Module, with_frozen: bool = True) -> dict[str, Tensor]:
    """The tensors of its state. Of a PEFT model's base, only what an adapter's files may hold."""
    state = names.state_of(model, with_frozen)
    adapters = set(getattr(model, "peft_config", ())) if hasattr(model, "get_base_model") else set()

    def is_wanted(name: str, tensor: Tensor) -> bool:
        if not (adapters and is_sharded(tensor) and names.is_frozen(tensor)):
            return True
        return bool(adapters & {*name.split(".")}) or "embed" in name or "lm_head" in name

    return {n: t for n, t in state.items() if isinstance(t, Tensor) and is_wanted(n, t)}
