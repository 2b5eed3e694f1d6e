"""`manifest.json`: what a checkpoint holds, where, and its checksums."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import torch
import xxhash
from msgspec import Meta, Raw

from swapstore.errors import BudgetError, ConfigError, CorruptionError, SwapError
from swapstore.kernels.arrays import MOMENTS, SHORT_REMAINDER
from swapstore.sizes import KIB, MIB, format_size
from swapstore.store.machine import available_memory

NAME = "manifest.json"
FORMAT = "swapstore-checkpoint"
VERSION = 2  # the newest; see `version_for`
MAX_BYTES = 100_000_000
DATA_FILE = r"(model|optimizer|gradients|extra)(-[0-9]{1,6})?\.safetensors(\.zplanes)?"
ALIGNMENT = 64 * KIB  # of chunks, which is enough for direct I/O on any drive

_OPENING = f'{{"format":"{FORMAT}"'.encode()
_WIDTHS = (1, 2, 4, 8, 16)
_EIGHT_BIT = {(a.name, a.dtype) for a in (SHORT_REMAINDER, *(m.coded[0] for m in MOMENTS))}

Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
Pair = tuple[Count, Count]
Digest = Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
FileName = Annotated[str, Meta(pattern=rf"^{DATA_FILE}\Z")]
Tree = Any  # see `values`
T = TypeVar("T")  # a `Tree`, or its text


class Record(msgspec.Struct, forbid_unknown_fields=True):
    pass


class DataFile(Record):
    size: Count  # before compression
    checksums: list[Digest]  # of each chunk, as it is on disk
    frames: list[Pair] | None = None  # if compressed: each chunk's length and number of planes

    @property
    def size_on_disk(self) -> int:
        return self.size if self.frames is None else sum(length for length, _ in self.frames)


class Part(Record):
    file: FileName
    offset: Count
    rows: Pair


class Stored(Record):
    dtype: str
    shape: Annotated[list[Count], Meta(max_length=64)]
    parts: list[Part]

    @property
    def torch_dtype(self) -> torch.dtype:
        return dtype_named(self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize

    def bytes_in(self, part: Part) -> int:
        return (part.rows[1] - part.rows[0]) * math.prod(self.shape[1:]) * self.torch_dtype.itemsize


class _Optimizer(Record, Generic[T]):
    kind: str
    parameters: list[list[str | None]]  # by group; None for one that is not the model's
    outside: list[str]  # the values of those
    state_dict: T
    skipped_steps: Count = 0


class _Manifest(Record, Generic[T], kw_only=True):
    format: str = FORMAT
    version: Annotated[int, Meta(ge=1)] = VERSION
    id: Digest
    chunk_bytes: Annotated[int, Meta(gt=0, le=64 * MIB, multiple_of=ALIGNMENT)]
    files: dict[FileName, DataFile]
    tensors: dict[str, Stored]
    model: dict[str, T]
    optimizer: _Optimizer[T] | None
    gradients: dict[str, T] | None
    random: Annotated[list[T], Meta(min_length=1)]  # one for each rank
    extra: T
    checksum: str = ""

    def trees(self) -> Iterator[tuple[str, T]]:
        """Each value, after the name of the files that hold its tensors."""
        yield from (("model", tree) for tree in self.model.values())
        yield from (("gradients", tree) for tree in (self.gradients or {}).values())
        yield from (("extra", tree) for tree in (*self.random, self.extra))
        if self.optimizer:
            yield "optimizer", self.optimizer.state_dict

    def __post_init__(self) -> None:
        used: dict[str, list[tuple[int, int]]] = {name: [] for name in self.files}
        for name, file in self.files.items():
            self._check_chunks(name, file)
        for key, stored in self.tensors.items():
            rows = [0, *(row for part in stored.parts for row in part.rows), *stored.shape[:1]]
            rows += [1] * (not stored.shape)
            if rows[::2] != rows[1::2] or rows != sorted(rows):
                raise ValueError(f"the parts of {key!r} do not add up to its shape")
            if math.prod(filter(None, stored.shape)) * stored.torch_dtype.itemsize >= 1 << 63:
                raise ValueError(f"{key!r} has an impossible shape")
            for part in stored.parts:
                end = part.offset + stored.bytes_in(part)
                inside = part.file in self.files and end <= self.files[part.file].size
                if not inside or part.offset % stored.torch_dtype.itemsize:
                    raise ValueError(f"{key!r} does not lie within {part.file!r}")
                used[part.file].append((part.offset, end))
        for name, spans in used.items():
            if any(end > first for (_, end), (first, _) in itertools.pairwise(sorted(spans))):
                raise ValueError(f"tensors overlap in {name}")

    def _check_chunks(self, name: str, file: DataFile) -> None:
        count = -(-file.size // self.chunk_bytes)
        if len(file.checksums) != count or (file.frames is not None and len(file.frames) != count):
            raise ValueError(f"the chunks of {name} do not add up to its size")
        for length, width in file.frames or ():
            if length > frame_limit(self.chunk_bytes) or width not in _WIDTHS:
                raise ValueError(f"{name} has an impossible compressed chunk")


OptimizerRecord = _Optimizer[Tree]
Manifest = _Manifest[Tree]


class Summary(msgspec.Struct):
    """What a save needs to know of the checkpoint that it finds."""

    id: Digest
    files: dict[FileName, Raw]


class _Opening(msgspec.Struct):
    format: str = ""
    version: int = VERSION


def version_for(tensors: dict[str, Stored]) -> int:
    """The oldest that holds them. A reader of version 1 would skip 8-bit state without a word."""
    forms = {(re.split("[./]", key)[-1].rstrip("'"), s.dtype) for key, s in tensors.items()}
    return 2 if forms & _EIGHT_BIT else 1


def frame_limit(chunk_bytes: int) -> int:
    """The longest compressed chunk. zstd makes incompressible bytes slightly longer."""
    return chunk_bytes + chunk_bytes // 64


def name_of_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or name.startswith("q"):
        raise ValueError(f"this torch has no plain dtype {name!r}")
    return dtype


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def serialize(manifest: Manifest) -> bytes:
    fields = msgspec.structs.asdict(manifest)
    del fields["checksum"]
    text = _compact(fields | {"checksum": checksum(_compact(fields))})
    if len(text) > MAX_BYTES:
        raise ConfigError(
            f"The checkpoint's manifest would be {len(text):,} bytes, and the limit is "
            f"{MAX_BYTES:,}. Keep bulky parts of `extra` in tensors, not in lists or strings."
        )
    return text


def looks_like_ours(text: bytes) -> bool:
    """Whether it starts as our manifests do, even if the rest is damaged."""
    return b"".join(text[:256].split()).startswith(_OPENING)


def parse(text: bytes, where: str) -> Manifest:
    with _reading(text, where):
        _require_memory(text, where)
        if _version_of(text) <= VERSION:
            # This stops at the first thing out of place, where `json` would build it all.
            for _, tree in _skim(text, _Manifest[Raw]).trees():
                json.loads(bytes(tree), object_hook=_require_one_key)
        fields = json.loads(text.decode("ascii"))
        if fields.pop("checksum", None) != checksum(_compact(fields)):
            raise ValueError("its checksum does not match")
        if (version := fields.get("version", VERSION)) > VERSION:
            raise ConfigError(
                f"{where} has format version {version}, which is newer than this swapstore "
                f"reads (up to {VERSION}). Upgrade swapstore."
            )
        return msgspec.convert(fields, Manifest)


def summarize(text: bytes, where: str) -> Summary:
    """Reads only a manifest's id and files, unless it claims a newer format."""
    with _reading(text, where):
        if _version_of(text) > VERSION:
            parse(text, where)
        return _skim(text, Summary)


@contextlib.contextmanager
def _reading(text: bytes, where: str) -> Iterator[None]:
    try:
        if len(text) > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
        yield
    except SwapError:
        raise
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise CorruptionError(
            f"{where} is damaged: {error!s:.300}. Use an earlier checkpoint."
        ) from None


def _require_memory(text: bytes, where: str) -> None:
    """Raises unless RAM holds the most that it can parse to, as a tree and again as its value."""
    needed = 16 * len(text) + 200 * text.count(b"[") + 400 * text.count(b"{")
    if needed > 64 * MIB and needed > (available := available_memory()):
        raise BudgetError(
            f"Reading {where} may take {format_size(needed)} of RAM, and only "
            f"{format_size(available)} is left. Unless its `extra` is that large, it is damaged."
        )


def _version_of(text: bytes) -> int:
    opening = _skim(text, _Opening)
    if opening.format != FORMAT:
        raise ValueError("it does not describe a swapstore checkpoint")
    return opening.version


def _skim(text: bytes, layout: type[T]) -> T:
    """Decodes the fields in `layout`. It garbles surrogates, since msgspec refuses lone ones."""
    return msgspec.json.decode(text.replace(b"\\ud", b"\\u0"), type=layout)


def _require_one_key(fields: dict[str, Any]) -> None:
    if len(fields) != 1:
        raise ValueError("a value does not name one type")


def _compact(fields: object) -> bytes:
    return json.dumps(
        fields, separators=(",", ":"), allow_nan=False, default=msgspec.structs.asdict
    ).encode()
