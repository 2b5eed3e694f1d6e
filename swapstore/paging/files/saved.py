"""Tensors in safetensors files, read with `pread`: a mapped file's pages would count as our RAM."""

import json
import math
import os
import weakref
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Self

import safetensors
import torch
from torch import Tensor

from swapstore.errors import ConfigError, CorruptionError, StorageError
from swapstore.paging.files.tensorfile import DTYPES, LENGTH_BYTES, PAIRED
from swapstore.paging.layouts import new_bytes
from swapstore.paging.locations import InFile
from swapstore.paging.storage import PagedStorage
from swapstore.paging.tensor import alias_like
from swapstore.store import Store


class _OpenFile:
    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.fd)


@dataclass(frozen=True)
class SavedTensor:
    """Stands in for a tensor that is still in its file. `[...]` and `to` read nothing."""

    path: str
    file: _OpenFile  # kept open, since a save may replace the path before the tensor is read
    name: str
    offset: int
    shape: tuple[int, ...]
    saved_dtype: torch.dtype
    dtype: torch.dtype

    def __getitem__(self, index: EllipsisType) -> Self:
        assert index is ...
        return self

    def to(self, device: object = None, dtype: torch.dtype | None = None) -> Self:
        return replace(self, dtype=dtype or self.dtype)

    def read(self) -> Tensor:
        return self._elements(0, math.prod(self.shape)).view(self.shape)

    def stream(self, store: Store, lazily: bool) -> Tensor:
        """A paged tensor, filled a tile at a time: now, or `lazily` when it is first used."""
        layout = torch.empty(self.shape, dtype=self.dtype, device="meta")
        storage = PagedStorage(
            store, layout.nbytes, self.name, "weights", None, InFile(self._bytes)
        )
        if not lazily:
            storage.prepare()
        return alias_like(storage, layout)

    def _bytes(self, first: int, end: int) -> Tensor:
        size = self.dtype.itemsize
        covering = self._elements(first // size, -(-end // size)).view(torch.uint8)
        return covering[first % size :][: end - first]

    def _elements(self, first: int, end: int) -> Tensor:
        if first == end:
            return torch.empty(0, dtype=self.dtype, device="cpu")
        size = self.saved_dtype.itemsize
        memory = new_bytes((end - first) * size)
        unfilled, offset = memory.numpy().data, self.offset + first * size
        try:
            while unfilled:
                count = os.preadv(self.file.fd, [unfilled], offset)
                if not count:
                    raise CorruptionError(f"{self.path} ends in the middle of {self.name}.")
                unfilled, offset = unfilled[count:], offset + count
        except OSError as error:
            raise StorageError(f"Cannot read {self.name} from {self.path}: {error}") from error
        return memory.view(self.saved_dtype).to(self.dtype)


def tensors_in(path: str) -> dict[str, SavedTensor]:
    try:
        # safetensors checks the header against the file's size, but does not tell the offsets.
        with safetensors.safe_open(path, framework="numpy"), open(path, "rb") as file:
            length = int.from_bytes(file.read(LENGTH_BYTES), "little")
            header = json.loads(file.read(length))
    except safetensors.SafetensorError as error:
        raise CorruptionError(
            f"{path} is not a whole safetensors file ({error}). Download or save it again."
        ) from error
    header.pop("__metadata__", None)
    tensors, opened = {}, _OpenFile(path)
    for name, entry in header.items():
        if (dtype := DTYPES.get(entry["dtype"])) is None:
            raise ConfigError(f"{name} in {path} has dtype {entry['dtype']}, which is unsupported.")
        offset = LENGTH_BYTES + length + entry["data_offsets"][0]
        shape = entry["shape"]
        if dtype == PAIRED:
            shape[-1], odd = divmod(shape[-1], 2)
            if odd:
                raise ConfigError(f"{name} in {path} has rows of odd length, unlike torch's F4.")
        tensors[name] = SavedTensor(path, opened, name, offset, tuple(shape), dtype, dtype)
    return tensors
