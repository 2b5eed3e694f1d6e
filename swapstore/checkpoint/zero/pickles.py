"""Opens a file of `torch.save` without running code from it, and without reading its tensors."""

import argparse
import collections
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from swapstore import internals
from swapstore.errors import ConfigError, CorruptionError, StorageError
from swapstore.paging.files.saved import SavedTensor
from swapstore.store.sources import OpenFile, Span

_HARMLESS = [argparse.Namespace, collections.defaultdict, dict, list, int, float]


class Inert:
    """Takes the place of each of DeepSpeed's classes, and only keeps what it is given."""

    def __init__(self, *values: object) -> None:
        self.values = values


class Pickle:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.file = OpenFile(os.open(path, os.O_RDONLY), str(path))
            if not zipfile.is_zipfile(path):
                raise ValueError("it is not a whole file of torch.save")
            named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            theirs = [(Inert, name) for name in named if name.startswith("deepspeed.")]
            allowed = torch.serialization.get_safe_globals()  # which must still be, afterwards
            added = [item for item in (*theirs, *_HARMLESS) if item not in allowed]
            with torch.serialization.safe_globals(added):  # type: ignore[arg-type]
                self.content = torch.load(path, map_location="meta", weights_only=True)
        except OSError as error:
            raise StorageError(f"Cannot read {str(path)!r}: {error}.") from error
        except pickle.UnpicklingError as error:
            others = [name for name in named if not name.startswith("deepspeed.")]
            raise ConfigError(
                f"{str(path)!r} holds more than data ({', '.join(others) or error}), and loading "
                "that could run code. If you trust it, call torch.serialization.add_safe_globals."
            ) from error
        except (RuntimeError, ValueError, EOFError) as error:
            raise CorruptionError(f"{str(path)!r} is damaged: {error}") from error

    def verify(self) -> None:
        try:
            with zipfile.ZipFile(self.path) as archive:
                damaged = archive.testzip()
        except zipfile.BadZipFile as error:
            damaged = str(error)
        if damaged:
            raise CorruptionError(f"{str(self.path)!r} is damaged in {damaged}. Copy it again.")

    def saved(self, tensor: Tensor, name: str) -> SavedTensor:
        """A tensor of `content`. One that is not contiguous becomes its flat memory."""
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        count = 1 + sum((size - 1) * stride for size, stride in pairs) if tensor.numel() else 0
        offset = internals.offset_in_file(tensor) if count else 0
        span = Span(self.file, offset, count * tensor.itemsize)
        shape = tuple(tensor.shape) if tensor.is_contiguous() else (count,)
        return SavedTensor(name, (span,), shape, tensor.dtype, tensor.dtype, in_place=False)

    def read(self, value: Any) -> Any:
        """A part of `content`, with the values of its tensors."""

        def fill(tensor: Tensor) -> Tensor:
            return self.saved(tensor, "a tensor").read().as_strided(tensor.shape, tensor.stride())

        return tree_map_only(Tensor, fill, value)
