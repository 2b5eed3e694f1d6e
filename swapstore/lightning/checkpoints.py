"""Lightning's checkpoint as one of ours. What is not weights or optimizer state is in `extra`."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from swapstore.checkpoint import folder, names
from swapstore.checkpoint.joined import Joined
from swapstore.checkpoint.loading import load
from swapstore.checkpoint.saving import save
from swapstore.checkpoint.targets import Mismatch
from swapstore.errors import ConfigError
from swapstore.paging import identity_of
from swapstore.paging.shards import local_of

_KEY = "lightning"


def write(
    path: Path, checkpoint: dict[str, Any], model: nn.Module, optimizers: Sequence[Optimizer]
) -> None:
    rest = dict(checkpoint)
    given = rest.pop("state_dict", None) or names.state_of(model)
    kept = set(map(names.bare, given))
    for name, parameter in model.named_parameters():
        if identity_of(local_of(given.get(name, parameter))) != identity_of(local_of(parameter)):
            raise ConfigError(
                f"An on_save_checkpoint has replaced {name} in state_dict, and SwapStoreStrategy "
                "saves only the module's own weights. Put other tensors under another key."
            )
    optimizer = _as_one(optimizers) if rest.pop("optimizer_states", None) else None
    # An `on_save_checkpoint` that drops the frozen weights is how adapters are saved alone.
    with_frozen = bool(kept - names.state_of(model, with_frozen=False).keys())
    torch.save(rest, pickled := io.BytesIO())  # hyperparameters may be any object
    extra = {_KEY: torch.frombuffer(pickled.getbuffer(), dtype=torch.uint8)}
    save(path, model, optimizer, extra, with_frozen=with_frozen)


def read(
    path: Path,
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    strict: bool,
    weights_only: bool | None,
) -> dict[str, Any]:
    """Loads the weights and the optimizers, and returns the rest."""
    with folder.opened(path) as (manifest, _):
        optimizer = _as_one(optimizers) if manifest.optimizer else None
    rest: dict[str, Any] = {}

    def unpickle(extra: Any) -> None:
        if not (isinstance(extra, dict) and _KEY in extra):
            raise Mismatch("Lightning did not save it. Load it with swapstore.load_checkpoint")
        pickled = io.BytesIO(extra[_KEY].numpy().tobytes())
        rest.update(torch.load(pickled, map_location="cpu", weights_only=weights_only))

    load(path, model, optimizer, "frozen" if strict else "any", bool(optimizer), unpickle)
    return rest | {"state_dict": {}} | ({"optimizer_states": []} if optimizer else {})


def _as_one(optimizers: Sequence[Optimizer]) -> Optimizer | None:
    return Joined(optimizers) if len(optimizers) > 1 else next(iter(optimizers), None)
