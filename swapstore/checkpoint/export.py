"""`export_weights`: weights alone, in one dtype, for use without swapstore."""

import errno
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.optim import Optimizer

from swapstore import paths
from swapstore.checkpoint import folder, names, optimizers
from swapstore.checkpoint.manifest import name_of_dtype
from swapstore.checkpoint.spans import require_plain_values
from swapstore.checkpoint.workers import needing_memory
from swapstore.distributed.gathering import gathered
from swapstore.distributed.ranks import Ranks
from swapstore.errors import ConfigError, StorageError
from swapstore.optim import Adam
from swapstore.optim.state import master_of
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
    Given our Adam, 16-bit weights are converted from their fp32 masters.
    """
    target = folder.resolve(path)
    optimizers.check_arguments(model, optimizer)
    model = names.unwrapped(model)
    if dtype is not None and dtype not in _DTYPES:
        raise ConfigError(f"dtype={dtype!r} is not one of {', '.join(map(str, _DTYPES))}.")
    if folder.is_checkpoint(target) or target.is_file():
        what = "a file" if target.is_file() else "a checkpoint"
        raise ConfigError(f"Will not export to {str(target)!r}, which is {what}.")

    exported: dict[object, Tensor] = {}
    weights = {}
    with torch.no_grad(), needing_memory("export the weights"):
        for name, tensor in exportable(model).items():
            require_plain_values(tensor, name)
            identity = identity_of(tensor)
            if identity not in exported:
                kept = tensor.dtype in (dtype, tensorfile.PAIRED)  # torch cannot convert float4
                converts = dtype and tensor.is_floating_point() and not kept
                masters = _masters(optimizer, tensor) if converts else {}
                local = _convert(local_of(tensor), dtype if converts else None, masters)
                exported[identity] = sharded_like(local, tensor)
            weights[name] = exported[identity]
    ranks, weights = Ranks.of(model), gathered(weights)
    with ranks.fail_together(), needing_memory("export the weights"):
        if ranks.rank == 0:
            _write(target, model, weights, dtype)


def _write_safetensors(weights: Mapping[str, Tensor], path: Path) -> None:
    """A tied tensor is written under its first name alone, as safetensors' `load_model` demands."""
    first_names: dict[object, str] = {}
    tensors, aliases = {}, {}
    for name, tensor in weights.items():
        if (first := first_names.setdefault(identity_of(tensor), name)) == name:
            tensors[name] = _convert(tensor, None, {})
        else:
            aliases[name] = first
    tensorfile.write_file(tensors, path, aliases | {"format": "pt"})


def _write(
    target: Path, model: nn.Module, weights: dict[str, Tensor], dtype: torch.dtype | None
) -> None:
    save_pretrained: Any = getattr(model, "save_pretrained", None)
    try:
        target.mkdir(parents=True, exist_ok=True)
        if save_pretrained is None:
            _write_safetensors(weights, target / "model.safetensors")
            return
        save_pretrained(target, state_dict=weights)
        if dtype and (config := target / "config.json").exists():
            settings = _with_dtype(json.loads(config.read_bytes()), name_of_dtype(dtype))
            with paths.replacing(config) as file:
                file.write(json.dumps(settings, indent=2, sort_keys=True).encode() + b"\n")
    except OSError as error:
        message = f"Cannot export to {str(target)!r}: {error}.{paths.advice_for(error)}"
        raise StorageError(message) from error
    except SafetensorError as error:  # the library writes a model that is not paged
        advice = f" {paths.file_size_advice()}." * (f"(os error {errno.EFBIG})" in str(error))
        raise StorageError(f"Cannot export to {str(target)!r}: {error}.{advice}") from error


def _masters(optimizer: Optimizer | None, tensor: Tensor) -> Mapping[str, Any]:
    if isinstance(optimizer, Adam) and tensor in optimizer.state:
        return {name: local_of(v) for name, v in optimizer._standalone_state(tensor).items()}
    return {}


def _convert(tensor: Tensor, dtype: torch.dtype | None, state: Mapping[str, Any]) -> Tensor:
    """Contiguous, and in the store if the tensor is."""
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
    """Composite models repeat the dtype in the config of each part."""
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
