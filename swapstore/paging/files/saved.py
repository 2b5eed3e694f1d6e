"""Tensors in safetensors files, read with `pread`: a mapped file's pages would count as our RAM."""

import itertools
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, Self

import safetensors
import torch
from torch import Tensor

from swapstore.errors import ConfigError, CorruptionError, StorageError
from swapstore.paging.device import tier_for
from swapstore.paging.files.tensorfile import DTYPES, LENGTH_BYTES, NAMES, PAIRED
from swapstore.paging.layouts import CPU, new_bytes
from swapstore.paging.locations import InFile
from swapstore.paging.storage import PagedStorage
from swapstore.paging.tensor import alias_like
from swapstore.store import Store
from swapstore.store.sources import MAX_FILES, OpenFile, Span

_SHORTEST_RUN = 1024  # bytes; tensors that would be joined in shorter ones are read first


@dataclass(frozen=True)
class SavedTensor:
    """Stands in for a tensor that is still in its files. `[...]` and `to` read nothing, and nor do
    `torch.stack` and `torch.cat`."""

    name: str
    spans: tuple[Span, ...]  # its bytes, in row-major order
    shape: tuple[int, ...]
    saved_dtype: torch.dtype
    dtype: torch.dtype
    in_place: bool  # a paged tensor may go on reading it there

    def __getitem__(self, index: EllipsisType) -> Self:
        assert index is ...
        return self

    def to(self, device: object = None, dtype: torch.dtype | None = None) -> Self:
        return replace(self, dtype=dtype or self.dtype)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def get_dtype(self) -> str:
        """As a safetensors slice names it. transformers 5.3 asks that of a quantized model."""
        return NAMES[self.saved_dtype]

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any, kwargs: Any = None) -> Any:
        parts, *rest = args
        if function in (torch.stack, torch.cat) and set(map(type, parts)) == {cls}:
            joined = _join(function, parts, *rest, **kwargs or {})
            if joined is not None:
                return joined
        parts = [part.read() if isinstance(part, cls) else part for part in parts]
        return function(parts, *rest, **kwargs or {})

    def read(self) -> Tensor:
        return self.elements(0, math.prod(self.shape)).view(self.shape)

    def location(self) -> InFile:
        """For a storage that is to have its bytes."""
        stays = self.in_place and self.dtype == self.saved_dtype and 0 not in self.shape
        stays = stays and len({span.file for span in self.spans}) <= MAX_FILES
        return InFile(self._bytes, self.spans_of if stays else None)

    def stream(self, store: Store, lazily: bool) -> Tensor:
        """A paged tensor, filled a tile at a time: now, or `lazily` when it is first used."""
        layout, tier = self.layout(), tier_for(store, CPU)
        storage = PagedStorage(store, layout.nbytes, self.name, "weights", tier, self.location())
        if not lazily:
            storage.prepare()
        return alias_like(storage, layout)

    def layout(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def spans_of(self, first: int, end: int) -> list[Span]:
        """Where bytes [first, end) are, as they were saved."""
        found = []
        for file, offset, nbytes in self.spans:
            if max(first, 0) < min(end, nbytes):
                found.append(Span(file, offset + max(first, 0), min(end, nbytes) - max(first, 0)))
            first, end = first - nbytes, end - nbytes
        return found

    def _bytes(self, first: int, end: int) -> Tensor:
        size = self.dtype.itemsize
        covering = self.elements(first // size, -(-end // size)).view(torch.uint8)
        return covering[first % size :][: end - first]

    def elements(self, first: int, end: int) -> Tensor:
        if first == end:
            return torch.empty(0, dtype=self.dtype, device="cpu")
        size = self.saved_dtype.itemsize
        memory = new_bytes((end - first) * size)
        unfilled = memory.numpy().data
        for span in self.spans_of(first * size, end * size):
            self._read_span(span, unfilled[: span.nbytes])
            unfilled = unfilled[span.nbytes :]
        return memory.view(self.saved_dtype).to(self.dtype)

    def _read_span(self, span: Span, unfilled: memoryview) -> None:
        file, offset, _ = span
        try:
            while unfilled:
                count = os.preadv(file.fd, [unfilled], offset)
                if not count:
                    raise CorruptionError(f"{file.path} ends in the middle of {self.name}.")
                unfilled, offset = unfilled[count:], offset + count
        except OSError as error:
            raise StorageError(f"Cannot read {self.name} from {file.path}: {error}") from error
        if file.has_changed():
            raise CorruptionError(f"{file.path} was changed while it was being loaded.")


def _join(function: Any, parts: Sequence[SavedTensor], dim: int = 0) -> SavedTensor | None:
    """`torch.stack` or `torch.cat`, as a new order of the spans."""
    shape = function([part.layout() for part in parts], dim).shape
    rounds = math.prod(shape[:dim])
    sizes = [sum(span.nbytes for span in part.spans) // max(1, rounds) for part in parts]
    if len({(p.saved_dtype, p.dtype) for p in parts}) > 1 or min(sizes) < _SHORTEST_RUN:
        return None
    runs = (
        part.spans_of(index * size, (index + 1) * size)
        for index in range(rounds)
        for part, size in zip(parts, sizes, strict=True)
    )
    spans, in_place = tuple(itertools.chain(*runs)), all(part.in_place for part in parts)
    return replace(parts[0], spans=spans, shape=tuple(shape), in_place=in_place)


def tensors_in(path: str, in_place: bool = False) -> dict[str, SavedTensor]:
    # Kept open, since a save may replace the path before a tensor is read.
    opened = OpenFile(os.open(path, os.O_RDONLY), path)
    try:
        # safetensors checks the header against the file's size, but does not tell the offsets.
        with safetensors.safe_open(path, "numpy"), open(opened.fd, "rb", closefd=False) as file:
            length = int.from_bytes(file.read(LENGTH_BYTES), "little")
            header = json.loads(file.read(length))
    except safetensors.SafetensorError as error:
        raise CorruptionError(
            f"{path} is not a whole safetensors file ({error}). Download or save it again."
        ) from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if (dtype := DTYPES.get(entry["dtype"])) is None:
            raise ConfigError(f"{name} in {path} has dtype {entry['dtype']}, which is unsupported.")
        first, end = entry["data_offsets"]
        span = Span(opened, LENGTH_BYTES + length + first, end - first)
        shape = entry["shape"]
        if dtype == PAIRED:
            shape[-1], odd = divmod(shape[-1], 2)
            if odd:
                raise ConfigError(f"{name} in {path} has rows of odd length, unlike torch's F4.")
        tensors[name] = SavedTensor(name, (span,), tuple(shape), dtype, dtype, in_place)
    return tensors
