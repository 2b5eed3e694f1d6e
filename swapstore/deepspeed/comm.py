"""What `deepspeed.comm` and `utils.groups` add to `torch.distributed`."""

from typing import Any

import torch.distributed as dist

from swapstore.distributed import launching


def get_rank(group: Any = None) -> int:
    return launching.global_rank() if group is None else dist.get_rank(group)


def get_world_size(group: Any = None) -> int:
    return launching.world_size() if group is None else dist.get_world_size(group)


def get_world_group() -> Any:
    return dist.group.WORLD


def _first() -> int:
    return 0


def _alone() -> int:
    return 1


get_local_rank = launching.local_rank
_get_data_parallel_group = get_world_group
_get_data_parallel_rank = get_rank
_get_data_parallel_world_size = get_world_size
_get_model_parallel_rank = _get_sequence_parallel_rank = _first
_get_model_parallel_world_size = _get_sequence_parallel_world_size = _alone
