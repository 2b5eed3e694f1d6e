"""`swapstore.zero`: DeepSpeed's contexts for building a model and for touching its weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from swapstore.engine.config import Source, load_config
from swapstore.engine.stores import store_for
from swapstore.errors import ConfigError
from swapstore.log import logger
from swapstore.paging import building, offload

__all__ = ["GatheredParameters", "Init"]

_REFUSED = ("mpu", "zero_quantized_weights", "zero_quantized_nontrainable_weights")


class Init(contextlib.ExitStack):
    """A context in which parameters go to the config's store as they are made.

    Given a `module`, it pages that at once. `dtype` is torch's default dtype inside it.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        *,
        config_dict_or_path: Source | None = None,
        config: Source | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        **not_needed: Any,
    ) -> None:
        super().__init__()
        source = config if config_dict_or_path is None else config_dict_or_path
        if refused := [name for name in _REFUSED if enabled and not_needed.get(name)]:
            raise ConfigError(f"zero.Init does not support {', '.join(refused)}.")
        if enabled and source is None:
            logger.warning(
                "zero.Init has no config, so the model stays in RAM until initialize pages it. "
                "Pass config_dict_or_path= to build one that is larger."
            )
        self._config = load_config(source) if enabled and source is not None else None
        self._dtype = dtype if enabled else None
        if self._config and module is not None:
            offload(module, store_for(self._config))

    def __enter__(self) -> "Init":
        if self._config:
            self.enter_context(building(store_for(self._config)))
        if self._dtype:
            self.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)
        return self


@contextlib.contextmanager
def GatheredParameters(
    params: Any,
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """Paged weights can always be read and edited, so there is nothing to gather."""
    yield
