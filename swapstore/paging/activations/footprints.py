"""The bytes of a storage that some views need, taken out flat and put back where they were.

Kernels choose their paths, and so their rounding, by strides and alignment. So a view is never made
contiguous: it comes back at its old offset in a new storage, whose other bytes are left untouched.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage


class Layout(NamedTuple):
    """Where a view's elements are in its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    @classmethod
    def of_bytes(cls, first: int, end: int) -> Layout:
        return cls(torch.uint8, first, (end - first,), (1,))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def byte_range(self) -> tuple[int, int]:
        steps = zip(self.shape, self.strides, strict=True)
        last = self.offset + sum((size - 1) * stride for size, stride in steps)
        return self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize

    def on(self, storage: UntypedStorage) -> Tensor:
        view = torch.empty(0, dtype=self.dtype, device=storage.device)
        return view.set_(storage, self.offset, self.shape, self.strides)

    def simplified(self) -> Layout:
        """The same elements, in the order of memory, and without those that `expand` repeats."""
        shape: list[int] = []
        strides: list[int] = []
        for stride, size in sorted(zip(self.strides, self.shape, strict=True), reverse=True):
            if stride and size > 1:
                outer = 1
                if strides and strides[-1] == size * stride:
                    outer, _ = shape.pop(), strides.pop()
                shape.append(outer * size)
                strides.append(stride)
        return Layout(self.dtype, self.offset, tuple(shape), tuple(strides))


class Footprint:
    def __init__(self, views: Iterable[Layout]) -> None:
        """Takes at least one view, none of them empty."""
        stretches: list[tuple[int, int]] = []
        scattered = []
        for view in sorted({view.simplified() for view in views}, key=lambda v: v.byte_range):
            first, end = view.byte_range
            if not _nearly_all(view.nbytes, end - first):
                scattered.append(view)
            elif stretches and first <= stretches[-1][1]:
                stretches[-1] = stretches[-1][0], max(end, stretches[-1][1])
            else:
                stretches.append((first, end))
        parts = [view for view in scattered if not _within(view, stretches)]
        # Wider elements first, so that each part is aligned in the flat bytes.
        parts.sort(key=lambda part: -part.dtype.itemsize)
        parts += [Layout.of_bytes(*stretch) for stretch in stretches]
        self.end = max(part.byte_range[1] for part in parts)
        self.is_whole = _nearly_all(sum(part.nbytes for part in parts), self.end)
        self._parts = [Layout.of_bytes(0, self.end)] if self.is_whole else parts
        self.nbytes = sum(part.nbytes for part in self._parts)

    def gather(self, storage: UntypedStorage) -> Tensor:
        """Flat bytes, which share the storage if they can."""
        if len(self._parts) == 1 and self._parts[0].strides == (1,):
            return self._parts[0].on(storage).view(torch.uint8)
        flat = torch.empty(self.nbytes, dtype=torch.uint8, device=storage.device)
        for part, packed in self._places_in(flat):
            packed.copy_(part.on(storage))
        return flat

    def scatter(self, flat: Tensor) -> UntypedStorage:
        """The reverse of `gather`. `flat` must start its own storage."""
        if self.is_whole:
            return flat.untyped_storage()
        storage = flat.new_empty(self.end).untyped_storage()
        for part, packed in self._places_in(flat):
            part.on(storage).copy_(packed)
        return storage

    def _places_in(self, flat: Tensor) -> Iterable[tuple[Layout, Tensor]]:
        pieces = flat.split([part.nbytes for part in self._parts])
        for part, piece in zip(self._parts, pieces, strict=True):
            yield part, piece.view(part.dtype).view(part.shape)


def _nearly_all(part: int, whole: int) -> bool:
    return 4 * part >= 3 * whole


def _within(view: Layout, stretches: list[tuple[int, int]]) -> bool:
    first, end = view.byte_range
    return any(start <= first and end <= stop for start, stop in stretches)
