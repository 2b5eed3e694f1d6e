"""Writes weights in `torch.save`'s format, a tile at a time. torch would hold them all in RAM."""

import os
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from swapstore.checkpoint.spans import Span, Spans, require_plain_values
from swapstore.paging import identity_of
from swapstore.paging.layouts import new_bytes, tile_ranges
from swapstore.paths import replacing

# A zip record has a header before its bytes, perhaps a descriptor after them, and an entry in the
# directory. These read the lengths of the fields that follow a header and an entry.
_HEADER = struct.Struct("<26xHH")
_ENTRY = struct.Struct("<28xHHH12x")
_HAS_DESCRIPTOR = 1 << 3
_CRC_IN_DESCRIPTOR, _CRC_IN_ENTRY = 4, 16


def write_file(tensors: Mapping[str, Tensor], path: Path) -> None:
    # torch lays the file out for blanks, whose memory is never touched, and leaves holes for them.
    blanks: dict[object, tuple[Tensor, Tensor]] = {}
    for name, tensor in tensors.items():
        require_plain_values(tensor, name)
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        blanks.setdefault(identity_of(tensor), (blank, tensor))
    by_record = {f"data/{number}": tensor for number, (_, tensor) in enumerate(blanks.values())}
    with replacing(path) as file:
        with torch.serialization.skip_data():
            torch.save({name: blanks[identity_of(t)][0] for name, t in tensors.items()}, file)
        with zipfile.ZipFile(file) as archive:
            records, entry = archive.infolist(), archive.start_dir
        for record in records:
            if (source := by_record.pop(record.filename.partition("/")[2], None)) is not None:
                _write_crc(file, entry + _CRC_IN_ENTRY, _fill(file, record, source))
            entry = _skip(file, entry, _ENTRY)
        assert not by_record


def _fill(file: IO[bytes], record: zipfile.ZipInfo, tensor: Tensor) -> int:
    """Writes the tensor into its record, and returns the CRC, which zip tools check."""
    assert record.file_size == tensor.nbytes
    _skip(file, record.header_offset, _HEADER)
    spans, crc = Spans([Span(0, tensor.nbytes, "", tensor)]), 0
    for first, end in tile_ranges(0, tensor.nbytes):
        tile = new_bytes(end - first)
        spans.transfer(first, tile, loading=False)
        file.write(data := tile.numpy().data)
        crc = zlib.crc32(data, crc)
    if record.flag_bits & _HAS_DESCRIPTOR:
        _write_crc(file, file.tell() + _CRC_IN_DESCRIPTOR, crc)
    return crc


def _skip(file: IO[bytes], offset: int, layout: struct.Struct) -> int:
    file.seek(offset)
    return file.seek(sum(layout.unpack(file.read(layout.size))), os.SEEK_CUR)


def _write_crc(file: IO[bytes], offset: int, crc: int) -> None:
    file.seek(offset)
    file.write(crc.to_bytes(4, "little"))
