"""The data loader that `initialize` makes from `training_data`."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from swapstore.distributed.launching import global_rank, world_size
from swapstore.errors import ConfigError


class _Share(IterableDataset[Any]):
    """One rank's items of a stream. A last round that would leave a rank out is dropped."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._rank, self._ranks = stream, global_rank(), world_size()

    def __iter__(self) -> Iterator[Any]:
        items = iter(self._stream)
        while len(turn := list(itertools.islice(items, self._ranks))) == self._ranks:
            yield turn[self._rank]


def make_loader(
    dataset: Any, batch_size: int, shuffle: bool, sampler: Any = None, **options: Any
) -> DataLoader[Any]:
    """It gives this rank's share in DeepSpeed's order, which `data_sampler.set_epoch` changes."""
    if isinstance(dataset, IterableDataset):
        dataset = _Share(dataset) if world_size() > 1 else dataset
    elif not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise ConfigError(f"training_data must be a torch Dataset, not {type(dataset).__name__}.")
    elif sampler is None:
        sampler = DistributedSampler(dataset, world_size(), global_rank(), shuffle)
    loader = DataLoader(dataset, batch_size, sampler=sampler, **options)
    vars(loader)["data_sampler"] = sampler
    return loader
