"""Reads a checkpoint's data files, checking every chunk before any of it is used."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from swapstore.aio.files import bypass_page_cache
from swapstore.checkpoint import folder, planes
from swapstore.checkpoint.manifest import ALIGNMENT, NAME, Manifest, Part, Stored, checksum
from swapstore.checkpoint.spans import Span, Spans, own_rows
from swapstore.checkpoint.values import MALFORMED, check_trees
from swapstore.checkpoint.workers import ChunkWorkers, needing_memory, working
from swapstore.errors import CorruptionError, StorageError, SwapError, first_few
from swapstore.paging import memory_of
from swapstore.paging.layouts import is_flat
from swapstore.paging.shards import local_of
from swapstore.sizes import round_up

Chunk = tuple[str, int]  # a file's name, and an index


class Reader:
    def __init__(self, path: Path, manifest: Manifest, files: dict[str, int]) -> None:
        self.path = path
        self.manifest = manifest
        self._files = files
        self._frame_offsets = {}
        for name, file in manifest.files.items():
            if file.frames is None:
                bypass_page_cache(files[name])
            else:
                lengths = (length for length, _ in file.frames)
                self._frame_offsets[name] = list(itertools.accumulate(lengths, initial=0))

    def working(
        self, verb: str, chunks: Sequence[Chunk]
    ) -> contextlib.AbstractContextManager[ChunkWorkers]:
        total = sum(map(self._length_of, chunks))
        label = f"{verb} {self.path.name}"
        return working(label, total, self.manifest.chunk_bytes, bool(self._frame_offsets))

    def all_chunks(self) -> list[Chunk]:
        files = self.manifest.files
        return [(name, index) for name in files for index in range(len(files[name].checksums))]

    def chunks_of(self, targets: Mapping[str, Sequence[Tensor]]) -> list[Chunk]:
        size, chunks = self.manifest.chunk_bytes, set()
        for key, tensors in targets.items():
            stored = self.manifest.tensors[key]
            for part in (part for tensor in tensors for part in _parts_for(stored, tensor, key)):
                if nbytes := stored.bytes_in(part):
                    indices = range(part.offset // size, -(-(part.offset + nbytes) // size))
                    chunks |= {(part.file, index) for index in indices}
        return sorted(chunks)

    def read(
        self,
        chunks: Sequence[Chunk],
        targets: Mapping[str, Sequence[Tensor]],
        workers: ChunkWorkers,
    ) -> None:
        """Checks the chunks, and copies each key's bytes in them to its targets."""
        # One key has several targets where weights that were tied no longer are.
        layers = max(map(len, targets.values()), default=1)
        spans = [self._spans(targets, layer) for layer in range(layers)]

        def read(chunk: Chunk, buffer: Tensor) -> None:
            name, first = chunk[0], chunk[1] * self.manifest.chunk_bytes
            length = self._length_of(chunk)
            try:
                self._fetch(chunk, buffer, length)
            except ValueError as problem:
                names = [span.name for span in spans[0][name].within(first, first + length)]
                raise CorruptionError(
                    f"{str(self.path / name)!r} is damaged in chunk {chunk[1]}, which holds "
                    f"{first_few(names, 'or') or 'the header'}: {problem}. "
                    "Copy it again, or use an earlier checkpoint."
                ) from None
            except OSError as error:
                raise StorageError(f"Cannot read {str(self.path / name)!r}: {error}.") from error
            for layer in spans:
                layer[name].transfer(first, buffer[:length], loading=True)
            workers.advance(length)

        for _ in workers.map(read, chunks):
            pass

    def _length_of(self, chunk: Chunk) -> int:
        size = self.manifest.chunk_bytes
        return min(size, self.manifest.files[chunk[0]].size - chunk[1] * size)

    def _spans(self, targets: Mapping[str, Sequence[Tensor]], layer: int) -> dict[str, Spans]:
        found: dict[str, list[Span]] = {name: [] for name in self.manifest.files}
        for key, stored in self.manifest.tensors.items():
            tensor = next(iter(targets.get(key, ())[layer:]), None)
            parts = stored.parts if tensor is None else _parts_for(stored, tensor, key)
            for part in filter(stored.bytes_in, parts):
                rows = None if tensor is None else local_of(tensor)
                if rows is not None and tensor is not None and rows.nbytes > stored.bytes_in(part):
                    start = own_rows(tensor, key).first
                    rows = rows.data[part.rows[0] - start : part.rows[1] - start]
                name = key.partition("/")[2]
                found[part.file].append(Span(part.offset, stored.bytes_in(part), name, rows))
        # A paged tensor with gaps is written by rewriting them too, and they may be another's.
        exclusive = {memory_of(t) for group in targets.values() for t in group if not is_flat(t)}
        return {name: Spans(spans, exclusive) for name, spans in found.items()}

    def _fetch(self, chunk: Chunk, buffer: Tensor, length: int) -> None:
        """Reads a chunk into `buffer`, and raises ValueError if it is damaged."""
        name, index = chunk
        fd, file, memory = self._files[name], self.manifest.files[name], buffer.numpy()
        stored: Any = memory[:length].data
        if file.frames is None:
            done, first = 0, index * self.manifest.chunk_bytes
            while done < length:
                count = os.preadv(
                    fd, [memory[done : round_up(length, ALIGNMENT)].data], first + done
                )
                done += count
                if done < length and (not count or done % 512):
                    raise ValueError("the file has been truncated")
        else:
            stored = os.pread(fd, file.frames[index][0], self._frame_offsets[name][index])
        if checksum(stored) != file.checksums[index]:
            raise ValueError("its checksum does not match")
        if file.frames is not None:
            planes.unpack(stored, file.frames[index][1], memory[:length])


def _parts_for(stored: Stored, target: Tensor, key: str) -> list[Part]:
    """The stored parts, cut down to the rows that this rank has of the target."""
    first, end, _ = own_rows(target, key)
    parts = []
    for part in stored.parts:
        if (start := max(first, part.rows[0])) < (stop := min(end, part.rows[1])):
            skipped = (
                stored.bytes_in(part) // (part.rows[1] - part.rows[0]) * (start - part.rows[0])
            )
            parts.append(Part(file=part.file, offset=part.offset + skipped, rows=(start, stop)))
    return parts


@contextlib.contextmanager
def reading(location: folder.Location) -> Iterator[Reader]:
    path = folder.resolve(location)
    with needing_memory("read a checkpoint"), contextlib.ExitStack() as stack:
        try:
            manifest, files = stack.enter_context(folder.opened(path))
        except OSError as error:
            raise StorageError(f"Cannot open the checkpoint {str(path)!r}: {error}.") from error
        with interpreting(path):
            check_trees(manifest)
        yield Reader(path, manifest, files)


@contextlib.contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """Blames the manifest for what goes wrong with its values."""
    try:
        with needing_memory("read a checkpoint"):
            yield
    except SwapError:
        raise
    except MALFORMED as error:
        raise CorruptionError(
            f"{NAME} in {str(path)!r} is malformed: {error!r:.200}. Use an earlier checkpoint."
        ) from error


def verify(location: folder.Location) -> Manifest:
    """Reads all of a checkpoint, and raises if any of it is damaged."""
    with reading(location) as reader:
        chunks = reader.all_chunks()
        with reader.working("Verifying", chunks) as workers:
            reader.read(chunks, {}, workers)
        return reader.manifest
