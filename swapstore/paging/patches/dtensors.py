"""Makes `.data` and pickling safe for sharded parameters, which scripts take for ordinary ones."""

import sys
from typing import Any

import torch
from torch import Tensor

from swapstore import running
from swapstore.errors import ConfigError
from swapstore.log import warn_once
from swapstore.paging.patches.fsdp import is_paged_shard, shown_whole
from swapstore.paging.shards import is_sharded, local_of, own_part
from swapstore.paging.tensor import is_paged
from swapstore.patching import Function, Patch

_DATA: Any = Tensor.data


def _get_data(tensor: Tensor) -> Any:
    whole = shown_whole(tensor)
    return _DATA.__get__(tensor if whole is None else whole)


def _set_data(tensor: Any, value: Any) -> None:
    """torch's would swap the wrapper's attributes, and leave the shard that FSDP uses as it was."""
    if not is_paged_shard(tensor):
        return _DATA.__set__(tensor, value)  # type: ignore[no-any-return]
    if (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
        raise ConfigError(
            f"A sharded parameter is {tensor.dtype} {tuple(tensor.shape)}, and its `.data` cannot "
            f"become {value.dtype} {tuple(value.shape)}. Change it before the model is sharded."
        )
    with torch.no_grad():
        if is_sharded(value) and value.placements != tensor.placements:
            value = value.redistribute(placements=tensor.placements)
        local_of(tensor).copy_(local_of(own_part(value, tensor)))
    torch.autograd.graph.increment_version(tensor)


def _replace_data() -> None:
    sys.modules["torch.distributed.tensor"].DTensor.data = property(_get_data, _set_data)


def _warning(their_reduce: Function) -> Function:
    def reduce(tensor: Tensor, protocol: int) -> Any:
        local = local_of(tensor)
        if local.shape != tensor.shape and (is_paged(local) or running.is_standing_in):
            warn_once(
                "A sharded tensor is being pickled, as by torch.save, and that saves only this "
                "rank's rows. For whole weights, all ranks have to call engine.save_16bit_model "
                "or swapstore.export_weights."
            )
        return their_reduce(tensor, protocol)

    return reduce


SHARDS = Patch(
    "`.data` and pickles of sharded parameters",
    "A property and a wrapper on `DTensor`",
    "An assignment would be lost, and a saved shard could pass for the whole weight.",
    module="torch.distributed.tensor",
    action=_replace_data,
    wraps={"DTensor.__reduce_ex__": _warning},
)
