"""`swapstore.checkpointing`: DeepSpeed's calls for activation checkpointing."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import ReferenceType, ref

import torch.utils.checkpoint

from swapstore.engine.config import Source, load_config
from swapstore.paging import offload_activations
from swapstore.store import Store, blocks_of

__all__ = ["checkpoint", "configure", "is_configured", "non_reentrant_checkpoint", "reset"]


@dataclass
class _Settings:
    offloads: bool | None = None  # as `configure` has it, which wins over an engine's config
    configured: bool = False
    engine_offloads: bool = False
    store: ReferenceType[Store] | None = None  # the latest engine's


_settings = _Settings()


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls the function, and recomputes its activations in backward instead of keeping them.

    With `cpu_checkpointing`, its inputs wait for backward in the latest engine's store.
    """
    store = _settings.store and _settings.store()
    offloads = _settings.engine_offloads if _settings.offloads is None else _settings.offloads
    with contextlib.ExitStack() as stack:
        if offloads and store and not blocks_of(store).is_closed:
            stack.enter_context(offload_activations(store))
        return torch.utils.checkpoint.checkpoint(
            function, *args, **{"use_reentrant": False, **kwargs}
        )


non_reentrant_checkpoint = checkpoint


def configure(
    mpu_: object = None,
    deepspeed_config: Source | None = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Only `checkpoint_in_cpu`, or else the config's `cpu_checkpointing`, has an effect."""
    if checkpoint_in_cpu is None and deepspeed_config is not None:
        checkpoint_in_cpu = load_config(deepspeed_config).activation_checkpointing.cpu_checkpointing
    _settings.offloads, _settings.configured = checkpoint_in_cpu, True


def is_configured() -> bool:
    return _settings.configured


def reset() -> None:
    """There are no buffers to reset."""


def _follow(store: Store, offloads: bool) -> None:
    _settings.store, _settings.engine_offloads = ref(store), offloads
