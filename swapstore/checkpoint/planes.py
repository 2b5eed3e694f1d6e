"""zstd on byte planes: all first bytes of a chunk's elements, then all second bytes, and so on.

Only the bytes that hold signs and exponents compress, and zstd finds them once they lie together.
"""

import numpy as np
import numpy.typing as npt
import zstandard

Bytes = npt.NDArray[np.uint8]

# Trained values hardly repeat, so looking for matches only costs time. The gain is entropy coding.
_SETTINGS = {"min_match": 7, "hash_log": 6, "window_log": 17}


def pack(chunk: Bytes, width: int) -> bytes:
    settings = zstandard.ZstdCompressionParameters.from_level(1, **_SETTINGS)
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj(size=len(chunk))
    pieces = []
    for index in range(width):
        # A block has one code table, so none may straddle two planes.
        pieces.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
        pieces.append(stream.compress(np.ascontiguousarray(chunk[index::width]).data))
    return b"".join([*pieces, stream.flush()])


def unpack(frame: bytes, width: int, chunk: Bytes) -> None:
    """Decompresses into `chunk`. A frame of another size is a ValueError, before allocating."""
    try:
        if zstandard.frame_content_size(frame) != len(chunk) or len(chunk) % width:
            raise ValueError("it does not decompress to the size that the manifest gives")
        planes = zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        if "not enough memory" in str(error):
            raise MemoryError from error
        raise ValueError(f"it cannot be decompressed ({error})") from None
    for index, plane in enumerate(np.frombuffer(planes, np.uint8).reshape(width, -1)):
        chunk[index::width] = plane
