"""Writes the safetensors format a tile at a time. The library wants every tensor in RAM at once."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from swapstore.errors import ConfigError
from swapstore.paging.layouts import TILE_BYTES, byte_range, bytes_at, new_bytes, tile_ranges
from swapstore.paging.tensor import is_paged
from swapstore.paths import replacing

LENGTH_BYTES = 8  # a file starts with the length of its JSON header
# In the order of a file: the widest first, which keeps every tensor aligned.
DTYPES = {
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F32": torch.float32,
    "U32": torch.uint32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
    "F4": torch.float4_e2m1fn_x2,
    "BOOL": torch.bool,
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
# torch counts its elements in pairs, and a header's last dimension counts them singly.
PAIRED = torch.float4_e2m1fn_x2

Metadata = Mapping[str, str] | None


def can_hold(tensor: Tensor) -> bool:
    return tensor.dtype in NAMES and (tensor.dtype != PAIRED or tensor.dim() > 0)


def write_file(
    tensors: Mapping[str, Tensor], filename: str | os.PathLike[str], metadata: Metadata = None
) -> None:
    with replacing(Path(filename)) as file:
        for piece in pieces(tensors, metadata):
            file.write(piece)


def to_bytes(tensors: Mapping[str, Tensor], metadata: Metadata = None) -> bytes:
    return b"".join(map(bytes, pieces(tensors, metadata)))


def pieces(tensors: Mapping[str, Tensor], metadata: Metadata) -> Iterator[bytes | memoryview]:
    """The file's contents. Each piece is valid until the next is asked for."""
    for name, tensor in tensors.items():
        if not can_hold(tensor):
            raise ConfigError(
                f"{name} has dtype {tensor.dtype} and shape {tuple(tensor.shape)}, which is "
                "unsupported in safetensors. Convert it, or save a checkpoint."
            )
        if not tensor.is_contiguous():
            raise ValueError(f"{name} is not contiguous. Call `.contiguous()` before saving it.")
    order = list(NAMES)
    ordered = dict(sorted(tensors.items(), key=lambda item: (order.index(item[1].dtype), item[0])))
    yield header(ordered, metadata)
    buffer = new_bytes(TILE_BYTES)
    for tensor in ordered.values():
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if not is_paged(tensor):
            yield bytes_at(tensor.cpu(), tensor.nbytes).numpy().data
            continue
        for start, stop in tile_ranges(*byte_range(tensor)):
            tensor._storage.read(start, stop, buffer, cache=False)
            yield buffer[: stop - start].numpy().data


def header(tensors: Mapping[str, Tensor], metadata: Metadata, alignment: int = 8) -> bytes:
    """All that comes before the first tensor."""
    entries: dict[str, object] = {}
    if metadata is not None:
        if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
            raise TypeError(f"safetensors metadata maps strings to strings, unlike {metadata!r}.")
        entries["__metadata__"] = dict(metadata)
    offset = 0
    for name, tensor in tensors.items():
        shape = list(tensor.shape)
        if tensor.dtype == PAIRED:
            shape[-1] *= 2
        entries[name] = {
            "dtype": NAMES[tensor.dtype],
            "shape": shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % alignment)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
