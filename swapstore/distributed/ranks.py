"""The ranks that save or load one checkpoint together. A model with no shards needs only one."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self, TypeVar

import torch.distributed as dist
from torch import nn

from swapstore import errors
from swapstore.errors import SwapError
from swapstore.paging.patches.fsdp import has_shards
from swapstore.store import signals

Value = TypeVar("Value")


class Ranks:
    def __init__(self, together: bool) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if together else (0, 1)

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        ranks = cls(isinstance(model, nn.Module) and has_shards(model))
        if ranks.size > 1 and signals.in_handler():
            raise SwapError(
                "A sharded model cannot be saved or loaded in a signal handler, or after its "
                "exception: a signal finds each rank at another point, so they would wait for each "
                "other for ever. Set a flag in the handler, and all_reduce it after each step."
            )
        return ranks

    def exchange(self, value: Value) -> list[Value]:
        """Each rank's value."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    @contextlib.contextmanager
    def fail_together(self) -> Iterator[None]:
        """Waits for all ranks, and raises on each if one has. There must be no exchange inside."""
        try:
            yield
        except Exception as error:
            message = str(error) if isinstance(error, SwapError) else repr(error)
            self.exchange((errors.kind_of(error), message))
            raise
        for rank, failure in enumerate(self.exchange(())):
            if failure:
                raise errors.of_kind(failure[0], f"On rank {rank}: {failure[1]}")
