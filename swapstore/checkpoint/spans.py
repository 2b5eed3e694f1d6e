"""Copies a stretch of a tensor's row-major bytes, wherever the tensor lives and however it is laid
out. Several threads may work on different stretches of one tensor."""

import ctypes
import threading
from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from swapstore import internals
from swapstore.errors import ConfigError
from swapstore.paging import is_paged, memory_of, read_bytes, write_bytes
from swapstore.paging.layouts import is_flat
from swapstore.paging.shards import Rows, is_sharded, local_of, rows_of

# Operations on paged tensors change their bookkeeping, which plain transfers do not.
_operations = threading.Lock()


class Span(NamedTuple):
    """A tensor's place in a file. Without a tensor, it only serves to name what is damaged."""

    offset: int
    nbytes: int
    name: str
    tensor: Tensor | None


class Spans:
    """The spans of one file. Only one thread at a time goes to the `exclusive` memories."""

    def __init__(self, spans: Iterable[Span], exclusive: Container[object] = ()) -> None:
        self._exclusive = exclusive
        self._spans = sorted((span for span in spans if span.nbytes), key=lambda span: span.offset)
        self._ends = [span.offset + span.nbytes for span in self._spans]

    def within(self, first: int, end: int) -> Iterator[Span]:
        for index in range(bisect_right(self._ends, first), len(self._spans)):
            if self._spans[index].offset >= end:
                return
            yield self._spans[index]

    def transfer(self, first: int, chunk: Tensor, loading: bool) -> None:
        """Copies between the tensors and `chunk`, which is the file from `first` on."""
        for offset, nbytes, _, tensor in self.within(first, first + len(chunk)):
            if tensor is not None:
                start, stop = max(first, offset), min(first + len(chunk), offset + nbytes)
                direct = is_flat(tensor) and memory_of(tensor) not in self._exclusive
                raw = chunk[start - first : stop - first]
                _transfer(tensor, start - offset, raw, loading, direct)


def require_plain_values(tensor: Tensor, name: str) -> None:
    if is_sharded(tensor):
        rows_of(tensor, name)
        tensor = local_of(tensor)
    dispatches = type(tensor).__torch_dispatch__ is not internals.no_torch_dispatch
    problems = {
        "a lazy parameter; run one forward pass first": torch.nn.parameter.is_lazy(tensor),
        "on the meta device, and has no values": tensor.is_meta,
        "quantized": tensor.is_quantized,
        "nested": tensor.is_nested,
        f"of layout {tensor.layout}": tensor.layout != torch.strided,
        f"a {type(tensor).__name__}": dispatches and not is_paged(tensor),
    }
    for problem, applies in problems.items():
        if applies:
            raise ConfigError(f"A checkpoint cannot hold {name}: it is {problem}.")


def own_rows(tensor: Tensor, name: str) -> Rows:
    """The rows of the tensor that this rank has."""
    if is_sharded(tensor):
        return rows_of(tensor, name)
    return Rows(0, len(tensor) if tensor.dim() else 1, is_replica=False)


def _transfer(tensor: Tensor, first: int, raw: Tensor, loading: bool, direct: bool) -> None:
    if direct and is_paged(tensor):
        (write_bytes if loading else read_bytes)(tensor, first, raw)
    elif direct and tensor.is_cpu:
        ends = tensor.data_ptr() + first, raw.data_ptr()
        ctypes.memmove(ends[not loading], ends[loading], len(raw))
    else:
        with _operations, torch.inference_mode(tensor.is_inference()), torch.no_grad():
            values, start = raw.view(tensor.dtype), first // tensor.itemsize
            for view in _stretches(tensor.data, start, start + len(values)):
                part, values = values[: view.numel()].view(view.shape), values[view.numel() :]
                view.copy_(part) if loading else part.copy_(view)


def _stretches(tensor: Tensor, first: int, end: int) -> Iterator[Tensor]:
    """Views that together are elements [first, end), in row-major order."""
    if end - first == tensor.numel():
        yield tensor
        return
    row = tensor.numel() // len(tensor)
    head, tail = -(-first // row), end // row
    if head > tail:
        yield from _stretches(tensor[tail], first - tail * row, end - tail * row)
        return
    if first < head * row:
        yield from _stretches(tensor[head - 1], first - (head - 1) * row, row)
    if head < tail:
        yield tensor[head:tail]
    if end > tail * row:
        yield from _stretches(tensor[tail], 0, end - tail * row)
