"""Writes weights in `torch.save`'s format, a tile at a time. torch would hold them all in RAM."""

import os
import struct
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from swapstore.checkpoint.spans import Span, Spans, identity_of, require_plain_values
from swapstore.paging.backing import TILE_BYTES, new_bytes

_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip record, up to the lengths of its name and extra


def write_file(tensors: Mapping[str, Tensor], path: Path) -> None:
    """An earlier file of that name stays until the new one is whole."""
    # torch lays the file out for blanks, whose memory is never touched, and leaves holes for them.
    blanks: dict[object, tuple[Tensor, Tensor]] = {}
    for name, tensor in tensors.items():
        require_plain_values(tensor, name)
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        blanks.setdefault(identity_of(tensor), (blank, tensor))
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("x+b") as file:
            with torch.serialization.skip_data():
                torch.save({name: blanks[identity_of(t)][0] for name, t in tensors.items()}, file)
            with zipfile.ZipFile(file) as archive:
                records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            for number, (_, tensor) in enumerate(blanks.values()):
                _fill(file, records[f"data/{number}"], tensor)
            file.flush()
            os.fsync(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _fill(file: IO[bytes], record: zipfile.ZipInfo, tensor: Tensor) -> None:
    assert record.file_size == tensor.nbytes
    file.seek(record.header_offset)
    file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
    spans = Spans([Span(0, tensor.nbytes, "", tensor)])
    for first in range(0, tensor.nbytes, TILE_BYTES):
        tile = new_bytes(min(TILE_BYTES, tensor.nbytes - first))
        spans.transfer(first, tile, loading=False)
        file.write(tile.numpy().data)
