"""Writes one of a checkpoint's data files, a chunk at a time."""

import fcntl
import os
from collections.abc import Callable

import torch
from torch import Tensor

from swapstore import paths
from swapstore.aio.files import bypass_page_cache, preallocate
from swapstore.checkpoint import planes
from swapstore.checkpoint.manifest import DataFile, Part, Stored, checksum, name_of_dtype
from swapstore.checkpoint.spans import Span, Spans, own_rows, require_plain_values
from swapstore.checkpoint.values import Path, describe
from swapstore.checkpoint.workers import ChunkWorkers
from swapstore.distributed.ranks import Ranks
from swapstore.paging import identity_of
from swapstore.paging.files import tensorfile
from swapstore.paging.shards import is_sharded, local_of
from swapstore.sizes import MIB

CHUNK_BYTES = 4 * MIB

_WIDEST = 16  # a header of a multiple of this keeps every element inside one chunk


class Section:
    """Collects the tensors that go into one file."""

    def __init__(self, name: str, name_for: Callable[[Path], str]) -> None:
        self.name = name
        self.tensors: dict[str, Tensor] = {}
        self.aliases: dict[str, str] = {}
        self.private: set[str] = set()  # this rank's own, which rank 0 does not have
        self._name_for = name_for
        self._names: dict[object, str] = {}

    def keep(self, tensor: Tensor, path: Path) -> str:
        require_plain_values(tensor, describe(path))
        name = self._name_for(path).encode(errors="replace").decode()
        while name in self.tensors or name == "__metadata__":
            name += "'"
        kept = self._names.setdefault(identity_of(tensor), name)
        if kept == name:
            self.tensors[name] = tensor
        else:
            self.aliases[name] = kept
        return f"{self.name}/{kept}"


class FileWriter:
    """Writes a section: this rank's rows of each sharded tensor, and on rank 0 the others."""

    def __init__(self, section: Section, compress: bool, ranks: Ranks) -> None:
        suffix = f"-{ranks.rank}" * (ranks.size > 1)
        self.name = f"{section.name}{suffix}.safetensors{'.zplanes' * compress}"
        self.is_reserved = False
        self._compress = compress
        tensors = {
            name: local_of(tensor)
            for name, tensor in sorted(section.tensors.items(), key=lambda item: -item[1].itemsize)
            if not own_rows(tensor, name).is_replica
            if is_sharded(tensor) or ranks.rank == 0 or name in section.private
        }
        described = {name: _as_safetensors_sees(tensor) for name, tensor in tensors.items()}
        header = tensorfile.header(described, section.aliases | {"format": "pt"}, _WIDEST)
        spans = [Span(0, len(header), "", torch.frombuffer(bytearray(header), dtype=torch.uint8))]
        self.size = len(header)
        self.index: dict[str, Stored] = {}
        for name, tensor in tensors.items():
            whole = section.tensors[name]
            rows = own_rows(whole, name)[:2]
            self.index[f"{section.name}/{name}"] = Stored(
                dtype=name_of_dtype(tensor.dtype),
                shape=list(whole.shape),
                parts=[Part(file=self.name, offset=self.size, rows=rows)],
            )
            spans.append(Span(self.size, tensor.nbytes, name, tensor))
            self.size += tensor.nbytes
        self._spans = Spans(spans)

    def reserve(self, fd: int) -> None:
        """Preallocates the file, which finds a full disk early and lets direct writes overlap."""
        self.is_reserved = not self._compress and preallocate(fd, 0, self.size)

    def write(self, fd: int, workers: ChunkWorkers) -> DataFile:
        """Writes and syncs the file. Unless reserved, it only appends, as bucket mounts require."""
        record = self._write_direct(fd, workers) if self.is_reserved else self._append(fd, workers)
        paths.sync(fd)
        return record

    def _gather(self, first: int, buffer: Tensor) -> Tensor:
        chunk = buffer[: min(CHUNK_BYTES, self.size - first)]
        self._spans.transfer(first, chunk, loading=False)
        return chunk

    def _write_direct(self, fd: int, workers: ChunkWorkers) -> DataFile:
        def write(first: int, buffer: Tensor) -> str:
            data = self._gather(first, buffer).numpy().data
            digest = checksum(data)
            _write_all(fd, data, first)
            workers.advance(len(data))
            return digest

        starts, flags = range(0, self.size, CHUNK_BYTES), fcntl.fcntl(fd, fcntl.F_GETFL)
        bypass_page_cache(fd)
        checksums = list(workers.map(write, starts[:-1]))
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)  # the last chunk's length need not suit direct I/O
        checksums += workers.map(write, starts[-1:])
        return DataFile(size=self.size, checksums=checksums)

    def _append(self, fd: int, workers: ChunkWorkers) -> DataFile:
        def pack(first: int, buffer: Tensor) -> tuple[bytes, int, str]:
            chunk = self._gather(first, buffer).numpy()
            width = self._commonest_width(first, first + len(chunk))
            frame = planes.pack(chunk, width) if self._compress else chunk.tobytes()
            workers.advance(len(chunk))
            return frame, width, checksum(frame)

        checksums, frames, offset = [], [], 0
        for frame, width, digest in workers.map(pack, range(0, self.size, CHUNK_BYTES)):
            _write_all(fd, memoryview(frame), offset)
            offset += len(frame)
            checksums.append(digest)
            frames.append((len(frame), width))
        return DataFile(self.size, checksums, frames if self._compress else None)

    def _commonest_width(self, first: int, end: int) -> int:
        shares: dict[int, int] = {}
        for offset, nbytes, _, tensor in self._spans.within(first, end):
            assert tensor is not None
            share = min(end, offset + nbytes) - max(first, offset)
            shares[tensor.itemsize] = shares.get(tensor.itemsize, 0) + share
        width = max(shares, key=shares.__getitem__)
        while (end - first) % width:
            width //= 2
        return width


def _as_safetensors_sees(tensor: Tensor) -> Tensor:
    """The tensor as the header describes it: as bytes, if safetensors lacks its dtype."""
    if tensorfile.can_hold(tensor):
        return tensor
    return torch.empty((*tensor.shape, tensor.itemsize), dtype=torch.uint8, device="meta")


def _write_all(fd: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(fd, data, offset)
        data, offset = data[count:], offset + count
