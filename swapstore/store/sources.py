"""Blocks that are read *in place*: their bytes are in a user's files, which are only ever read.

A page of such a file gets its checksum when it is first read. Until then the file's size and mtime
vouch for it. Its ctime cannot, since deleting or renaming the file changes that.
"""

import errno
import itertools
import os
import stat
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from swapstore.aio import FILE, READ, Failure, Geometry, Operand
from swapstore.aio.files import reopen_for_reading
from swapstore.errors import CorruptionError, StorageError

MAX_FILES = 16  # of one block


class OpenFile:
    """A descriptor, which keeps the file's bytes readable when its path is deleted or replaced."""

    def __init__(self, fd: int, path: str, stamp: tuple[int, int] | None = None) -> None:
        """It owns `fd`. `stamp` is the size and the mtime that the file should have."""
        weakref.finalize(self, os.close, fd).atexit = False
        status = os.fstat(fd)
        self.fd, self.path = fd, path
        self.stamp = stamp or (status.st_size, status.st_mtime_ns)
        self.device = status.st_dev
        self.identity = status.st_dev, status.st_ino, *self.stamp
        self.is_regular = stat.S_ISREG(status.st_mode)

    def has_changed(self) -> bool:
        try:
            status = os.fstat(self.fd)
        except OSError:  # as over NFS, when another machine has deleted it
            return True
        return (status.st_size, status.st_mtime_ns) != self.stamp

    def changed_error(self, name: str) -> CorruptionError:
        return CorruptionError(
            f"{self.path!r} has been changed since the model was loaded, and {name} is read from "
            "it. Load the model again. To change its files meanwhile, delete or replace them, "
            "or load with in_place=False."
        )


class Span(NamedTuple):
    file: OpenFile
    offset: int
    nbytes: int


class CheckedSpan:
    """A span as the pipeline reads it: from the aligned offset before it, in pages."""

    __slots__ = ("_trusted", "end", "file", "origin", "shift", "sums")

    def __init__(self, span: Span, file: OpenFile, geometry: Geometry) -> None:
        self.file = file
        self.shift = span.offset % geometry.alignment
        self.origin, self.end = span.offset - self.shift, self.shift + span.nbytes
        pages = -(-self.end // geometry.page_size)
        self.sums = array("I", bytes(4 * pages))
        self._trusted = bytearray(pages)  # the file was unchanged when the checksum was taken

    def operand(self) -> Operand:
        return 0, 0, self.sums.buffer_info()[0], 1, 1, READ | FILE, self.file.fd, self.origin

    def judge(self, pages: range, failure: Failure | None, name: str) -> StorageError | None:
        """What went wrong with a read of these pages that has just ended, if anything."""
        new = [page for page in pages if not self._trusted[page]]
        changed = bool(new or failure) and self.file.has_changed()
        for page in new:
            if changed or failure:
                self.sums[page] = 0
            else:
                self._trusted[page] = True
        if changed or (failure and failure.errno in (errno.EBADMSG, errno.ENODATA)):
            return self.file.changed_error(name)
        if failure:
            cause = os.strerror(failure.errno)
            return StorageError(f"Cannot read {name} from {self.file.path!r}: {cause}.")
        return None


class Source:
    """Spans that are a block's bytes, end to end. Any further bytes of the block are zeros."""

    __slots__ = ("_spans", "_starts", "nbytes")

    def __init__(self, spans: Sequence[CheckedSpan]) -> None:
        self._spans = spans
        self._starts = [0, *itertools.accumulate(span.end - span.shift for span in spans)]
        self.nbytes = self._starts.pop()

    def covering(self, first: int, end: int) -> Iterator[tuple[CheckedSpan, int, int, int]]:
        """The spans with bytes [first, end): each one's range of them, and where that belongs."""
        index, end = bisect_right(self._starts, first) - 1, min(end, self.nbytes)
        at = first
        while at < end:
            span = self._spans[index]
            start = span.shift + at - self._starts[index]
            stop = min(span.end, start + end - at)
            yield span, start, stop, at - first
            at, index = at + stop - start, index + 1


class Sources:
    """Makes sources, with one descriptor for each file however many blocks lie in it."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._files: weakref.WeakValueDictionary[object, OpenFile] = weakref.WeakValueDictionary()

    def create(self, spans: Sequence[Span]) -> Source:
        return Source([CheckedSpan(span, self._own(span.file), self._geometry) for span in spans])

    def _own(self, file: OpenFile) -> OpenFile:
        if (own := self._files.get(file.identity)) is None:
            try:
                fd = reopen_for_reading(file.fd, self._geometry.alignment)
            except OSError as error:
                raise StorageError(
                    f"Cannot read {file.path!r} in place: {error.strerror}. Use in_place=False."
                ) from error
            own = self._files[file.identity] = OpenFile(fd, file.path, file.stamp)
        return own
