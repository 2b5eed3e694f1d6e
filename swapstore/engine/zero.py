"""`swapstore.zero`: DeepSpeed's contexts for building a model and for touching its weights."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from swapstore import running
from swapstore.distributed.launching import export_any_place, global_rank, init_distributed
from swapstore.engine.config import Source, load_config
from swapstore.engine.placing import precision_of
from swapstore.engine.stores import store_for
from swapstore.errors import ConfigError
from swapstore.log import logger
from swapstore.paging import offload
from swapstore.paging.models import building_with
from swapstore.paging.patches.fsdp import showing_whole
from swapstore.paging.shards import is_sharded, local_of, rows_of, sharded_like
from swapstore.training.precision import building_in_precision

__all__ = ["GatheredParameters", "Init"]

_REFUSED = ("mpu", "zero_quantized_weights", "zero_quantized_nontrainable_weights")


class Init(contextlib.ExitStack):
    """A context in which parameters go to the config's store as they are made.

    Only rank 0 keeps their values, which `initialize` then shares out. Given a `module`, it pages
    that at once. New parameters have the config's precision, unless there is a `dtype`, which is
    torch's default dtype inside it.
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
        if enabled and running.is_standing_in:
            export_any_place()
            init_distributed()
        if source is None and "zero_optimization.offload_param" in running.overrides():
            source = {}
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
        if self._config and self._config.precision != "fp32" and not self._dtype:
            self.enter_context(building_in_precision(precision_of(self._config)))
        if self._config:
            self.enter_context(
                building_with(store_for(self._config), keeps_values=not global_rank())
            )
        if self._dtype:
            self.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)
        return self


@contextlib.contextmanager
def GatheredParameters(
    params: Tensor | Iterable[Tensor] | None,
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """A context, for all ranks, in which sharded parameters are whole, in RAM.

    The edits of `modifier_rank` are kept. Parameters that are not sharded need no gathering.
    """
    listed = [params] if isinstance(params, Tensor) else params or ()
    sharded: list[Any] = list({id(p): p for p in listed if enabled and is_sharded(p)}.values())
    if not sharded:
        yield
        return
    from torch.distributed.tensor.experimental import implicit_replication

    with torch.no_grad():
        parts = (sharded_like(local_of(p).clone(), p) for p in sharded)  # whatever the pool's size
        wholes = [part.full_tensor().contiguous() for part in parts]  # type: ignore[attr-defined]
    with contextlib.ExitStack() as stack:
        stack.enter_context(implicit_replication())
        pairs = zip(sharded, wholes, strict=True)
        shown = [stack.enter_context(showing_whole(*pair)) for pair in pairs]
        yield
    with torch.no_grad():
        for parameter, whole, edited in zip(sharded, wholes, shown, strict=True):
            whole.copy_(edited)  # whose `.data` may have been replaced
            if modifier_rank is not None:
                torch.distributed.broadcast(whole, modifier_rank)
            first, end, _ = rows_of(parameter, "A gathered parameter")
            if not torch.equal(local := local_of(parameter), whole[first:end]):
                local.copy_(whole[first:end])
