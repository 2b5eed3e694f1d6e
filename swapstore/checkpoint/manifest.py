"""`manifest.json`: what a checkpoint holds, where, and its checksums."""

import itertools
import json
import math
from typing import Annotated, Any, Self

import torch
import xxhash
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from swapstore.errors import ConfigError, CorruptionError
from swapstore.sizes import KIB, MIB

NAME = "manifest.json"
FORMAT = "swapstore-checkpoint"
VERSION = 1
MAX_BYTES = 100_000_000
DATA_FILE = r"(model|optimizer|gradients|extra)(-[0-9]{1,6})?\.safetensors(\.zplanes)?"
ALIGNMENT = 64 * KIB  # of chunks, which is enough for direct I/O on any drive

_OPENING = f'{{"format":"{FORMAT}"'.encode()
_WIDTHS = (1, 2, 4, 8, 16)

Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Pair = Annotated[list[Count], Field(min_length=2, max_length=2)]
Tree = Any  # see `values`


class Record(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class DataFile(Record):
    size: Count  # before compression
    checksums: list[str]  # of each chunk, as it is on disk
    frames: list[Pair] | None = None  # if compressed: each chunk's length and number of planes

    @property
    def size_on_disk(self) -> int:
        return self.size if self.frames is None else sum(length for length, _ in self.frames)


class Part(Record):
    file: str
    offset: Count
    rows: Pair


class Stored(Record):
    dtype: str
    shape: Annotated[list[Count], Field(max_length=64)]
    parts: list[Part]

    @property
    def torch_dtype(self) -> torch.dtype:
        return dtype_named(self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize

    def bytes_in(self, part: Part) -> int:
        return (part.rows[1] - part.rows[0]) * math.prod(self.shape[1:]) * self.torch_dtype.itemsize


class OptimizerRecord(Record):
    kind: str
    parameters: list[list[str | None]]  # by group; None for one that is not the model's
    outside: list[str]  # the values of those
    state_dict: Tree
    skipped_steps: Count = 0


class Manifest(Record):
    format: str = FORMAT
    version: int = VERSION
    id: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
    chunk_bytes: Annotated[int, Field(gt=0, le=64 * MIB, multiple_of=ALIGNMENT)]
    files: dict[Annotated[str, Field(pattern=f"^{DATA_FILE}$")], DataFile]
    tensors: dict[str, Stored]
    model: dict[str, Tree]
    optimizer: OptimizerRecord | None
    gradients: dict[str, Tree] | None
    random: Annotated[list[Tree], Field(min_length=1)]  # one for each rank
    extra: Tree

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        used: dict[str, list[tuple[int, int]]] = {name: [] for name in self.files}
        for name, file in self.files.items():
            self._check_chunks(name, file)
        for key, stored in self.tensors.items():
            rows = [0, *(row for part in stored.parts for row in part.rows), *stored.shape[:1]]
            rows += [1] * (not stored.shape)
            if rows[::2] != rows[1::2] or rows != sorted(rows):
                raise ValueError(f"the parts of {key!r} do not add up to its shape")
            if math.prod(filter(None, stored.shape)) >= 1 << 59:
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
        return self

    def _check_chunks(self, name: str, file: DataFile) -> None:
        count = -(-file.size // self.chunk_bytes)
        if len(file.checksums) != count or (file.frames is not None and len(file.frames) != count):
            raise ValueError(f"the chunks of {name} do not add up to its size")
        for length, width in file.frames or ():
            if length > frame_limit(self.chunk_bytes) or width not in _WIDTHS:
                raise ValueError(f"{name} has an impossible compressed chunk")


def frame_limit(chunk_bytes: int) -> int:
    """zstd makes incompressible bytes slightly longer."""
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
    fields = manifest.model_dump()
    text = _compact(fields | {"checksum": checksum(_compact(fields))})
    if len(text) > MAX_BYTES:
        raise ConfigError(
            f"The checkpoint's manifest would be {len(text):,} bytes, and the limit is "
            f"{MAX_BYTES:,}. Keep bulky parts of `extra` in tensors, not in lists or strings."
        )
    return text


def looks_like_ours(text: bytes) -> bool:
    """True for a damaged manifest too, unless the damage is to its first bytes."""
    return b"".join(text[:256].split()).startswith(_OPENING)


def parse(text: bytes, where: str) -> Manifest:
    def damaged(problem: object) -> CorruptionError:
        return CorruptionError(f"{where} is damaged: {problem}. Use an earlier checkpoint.")

    if len(text) > MAX_BYTES:
        raise damaged(f"it is over the limit of {MAX_BYTES:,} bytes")
    try:
        fields = json.loads(text.decode("ascii"))
        if not isinstance(fields, dict) or fields.get("format") != FORMAT:
            raise damaged("it does not describe a swapstore checkpoint")
        if fields.pop("checksum", None) != checksum(_compact(fields)):
            raise damaged("its checksum does not match")
        if type(version := fields.get("version")) is int and version > VERSION:
            raise ConfigError(
                f"{where} has format version {version}, which is newer than this swapstore "
                f"reads (up to {VERSION}). Upgrade swapstore."
            )
        return Manifest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise damaged(
            f"{place:.200} {first['msg'].removeprefix('Value error, ')}".strip()
        ) from None
    except ConfigError:
        raise
    except (ValueError, RecursionError) as error:
        raise damaged(error) from None


def _compact(fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":"), allow_nan=False).encode()
