"""Space on the drives. A segment is striped across them, so that they work at once."""

import errno
import os
from array import array
from collections.abc import Sequence

from swapstore.aio import DRIVE_SHIFT, Failure, SwapFile
from swapstore.errors import CorruptionError, StorageError
from swapstore.paths import file_size_advice
from swapstore.sizes import format_size
from swapstore.store.blocks import Segment
from swapstore.store.ranges import Range, Ranges

_REQUESTS_PER_GROWTH = 16


class DiskFullError(StorageError):
    """No drive has room. Nothing was lost, and the same call works once there is room."""


class Drives:
    def __init__(self, files: Sequence[SwapFile], request_size: int) -> None:
        self.files = files
        self.io_errors = 0
        self.checksum_errors = 0
        self._request_size = request_size
        self._spaces: list[Ranges[Segment]] = [Ranges() for _ in files]
        self._truncated = [False] * len(files)
        self._trimmed = [False] * len(files)  # so its free space is no longer reserved
        self._turn = 0
        self._refusal = errno.ENOSPC  # why a file last could not grow

    @property
    def used_bytes(self) -> int:
        return sum(space.size - space.free_bytes for space in self._spaces)

    def room(self, drive: int) -> tuple[int, int]:
        """The bytes in use, and those that could still be."""
        space = self._spaces[drive]
        reserved = 0 if self._trimmed[drive] else space.free_bytes
        return space.size - space.free_bytes, self.files[drive].free_bytes() + reserved

    def trim(self) -> None:
        """Gives the file systems back what is not in use."""
        for drive, (file, space) in enumerate(zip(self.files, self._spaces, strict=True)):
            for hole in [piece for piece in space if piece.owner is None]:
                self._trimmed[drive] |= file.punch(hole.offset, hole.size)

    def reserve(self, segment: Segment) -> None:
        """Gives the segment its place on disk, if it has none."""
        if segment.places is not None:
            return
        segment.places = array("Q")
        try:
            for start in range(0, segment.size, self._request_size):
                drive, extent = self._take(min(self._request_size, segment.size - start), segment)
                segment.extents.append(extent)
                segment.places.append(drive << DRIVE_SHIFT | extent.offset)
        except StorageError:
            self.release(segment)
            raise

    def release(self, segment: Segment) -> None:
        for place, extent in zip(segment.places or (), segment.extents, strict=True):
            self._spaces[place >> DRIVE_SHIFT].free(extent)
        segment.extents.clear()
        segment.places = None

    def _take(self, size: int, segment: Segment) -> tuple[int, Range[Segment]]:
        for _ in self.files:
            drive = self._turn = (self._turn + 1) % len(self.files)
            space, file = self._spaces[drive], self.files[drive]
            # Growing in large steps keeps the file contiguous; the exact size uses up the rest.
            for growth in (0, _REQUESTS_PER_GROWTH * self._request_size, size):
                try:
                    if growth:
                        self._truncated[drive] |= file.was_truncated()
                        file.grow(growth)
                except OSError as error:
                    self._refusal = error.errno or errno.EIO
                    continue
                space.extend(growth)
                if extent := space.take(size, segment):
                    try:
                        if self._trimmed[drive]:
                            file.reserve(extent.offset, size)
                    except OSError as error:
                        self._refusal = error.errno or errno.EIO
                        space.free(extent)
                        break
                    return drive, extent
        raise self.shortage(segment.describe(), segment.size)

    def shortage(self, what: str, needed: int, code: int = 0) -> DiskFullError:
        """The error for a full disk. `code` is the errno, by default the last refusal's."""
        code = code or self._refusal
        advice = file_size_advice() if code == errno.EFBIG else "Free some space"
        free = ", ".join(
            f"{format_size(self.room(drive)[1])} free in {str(file.folder)!r}"
            for drive, file in enumerate(self.files)
        )
        return DiskFullError(
            f"Cannot swap out {what}: {os.strerror(code)}. It needs {format_size(needed)}, "
            f"with {free} and {format_size(self.used_bytes)} swapped already. "
            f"{advice}, add a drive to nvme_path, or raise host_memory."
        )

    def explain(self, failure: Failure, segment: Segment) -> StorageError:
        """Counts a failed job's fault, and puts it into words."""
        file = self.files[failure.drive]
        where = f"offset {failure.offset} of the swap file in {str(file.folder)!r}"
        advice = "Check the drive, then resume from a checkpoint."
        truncated = self._truncated[failure.drive] or file.was_truncated()
        if failure.errno == errno.EBADMSG and not truncated:
            self.checksum_errors += 1
            # A slab is one extent, so this is the damaged page's place in it.
            at = failure.offset - segment.extents[0].offset if segment.extents else 0
            return CorruptionError(
                f"Checksum mismatch in {segment.describe(at)}, at {where}: "
                f"the drive returned other bytes than were written. {advice}"
            )
        self.io_errors += 1
        cause = os.strerror(failure.errno)
        if failure.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return self.shortage(segment.describe(), segment.size, failure.errno)
        if failure.errno in (errno.ENODATA, errno.EBADMSG):
            cause = "the file was truncated"
        verb = "write" if failure.writing else "read"
        return StorageError(f"Cannot {verb} {segment.describe()} at {where}: {cause}. {advice}")
