"""Copies between any memory and a segment's bytes on disk, through the staging buffers.

Each method starts jobs and returns one of them. When all have ended, `done` gets the first error.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from swapstore.aio import (
    READ,
    SUM,
    WRITE,
    Failure,
    Geometry,
    Job,
    Kernel,
    Operand,
    Pipeline,
    copy_kernel,
)
from swapstore.errors import CorruptionError, StorageError
from swapstore.sizes import round_up
from swapstore.store.blocks import Segment
from swapstore.store.drives import Drives
from swapstore.store.sources import CheckedSpan

Done = Callable[[StorageError | None], None]

_REQUESTS_PER_MOVE = 4


class _Part(NamedTuple):
    operand: Operand
    start: int
    stop: int
    kernel: Kernel | None
    explain: Callable[[Failure | None], StorageError | None]


class Streams:
    def __init__(self, pipeline: Pipeline, drives: Drives, geometry: Geometry) -> None:
        self._pipeline = pipeline
        self._drives = drives
        self._page = geometry.page_size
        self._move_bytes = _REQUESTS_PER_MOVE * geometry.request_size

    def read(
        self,
        segment: Segment,
        first: int,
        end: int,
        address: int,
        owner: object,
        done: Done,
        urgent: bool = True,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> Job:
        """Bytes [first, end). If they are not `is_wanted` any more, a failure is no fault."""
        if not (source := segment.source):
            # The segment could get other arrays meanwhile, if the bytes are not wanted.
            kernel = copy_kernel(address, first, end, False, (owner, segment.sums, segment.places))

            def explain(failure: Failure | None) -> StorageError | None:
                return self._explain(segment, failure) if is_wanted() else None

            span = self._pages(first, end, segment.nbytes)
            return self._start(
                [_Part(segment.operand(0, READ), *span, kernel, explain)], done, urgent
            )
        zeros = max(first, source.nbytes)
        ctypes.memset(address + zeros - first, 0, max(0, end - zeros))
        parts = []
        for checked, start, stop, at in source.covering(first, end):
            kernel = copy_kernel(address + at, start, stop, False, owner)
            start, stop = self._pages(start, stop, checked.end)
            pages = range(start // self._page, -(-stop // self._page))
            judge = partial(self._judge, segment, checked, pages)
            parts.append(_Part(checked.operand(), start, stop, kernel, judge))
        nothing = _Part(segment.operand(0, 0), 0, 0, None, lambda failure: None)
        return self._start(parts or [nothing], done, urgent)

    def write(
        self, segment: Segment, first: int, end: int, address: int, owner: object, done: Done
    ) -> Job:
        """To the segment's place in swap, which it must have."""
        kernel = copy_kernel(address, first, end, True, owner)
        start, stop = self._pages(first, end, segment.nbytes)
        # Only pages that are partly overwritten have to be read.
        body_start = min(round_up(first, self._page), stop)
        body_stop = max(body_start, stop if end == stop else end - end % self._page)
        edge = READ | SUM | WRITE
        ranges = (
            (start, body_start, edge),
            (body_start, body_stop, SUM | WRITE),
            (body_stop, stop, edge),
        )
        explain = partial(self._explain, segment)
        parts = [
            _Part(segment.operand(0, flags), a, b, kernel, explain)
            for a, b, flags in ranges
            if a < b
        ]
        return self._start(parts, done, urgent=True)

    def move_to_swap(self, segment: Segment, done: Done) -> None:
        """Copies all of a segment at rest from its source, which it keeps if that fails."""
        self._drives.reserve(segment)
        buffer = ctypes.create_string_buffer(min(self._move_bytes, segment.nbytes))
        address, size = ctypes.addressof(buffer), len(buffer)

        def advance(first: int, is_read: bool, error: StorageError | None) -> None:
            end = min(first + size, segment.nbytes)
            if error or first == end:
                segment.job, segment.source = None, segment.source if error else None
                done(error)
            elif is_read:
                then = partial(advance, end, False)
                segment.job = self.write(segment, first, end, address, buffer, then)
            else:
                then = partial(advance, first, True)
                segment.job = self.read(segment, first, end, address, buffer, then)

        advance(0, False, None)

    def _pages(self, first: int, end: int, nbytes: int) -> tuple[int, int]:
        return first - first % self._page, min(round_up(end, self._page), nbytes)

    def _start(self, parts: Sequence[_Part], done: Done, urgent: bool) -> Job:
        errors: list[StorageError | None] = []

        def finished(part: _Part, failure: Failure | None) -> None:
            errors.append(part.explain(failure))
            if len(errors) == len(parts):
                done(next(filter(None, errors), None))

        submit = self._pipeline.submit
        jobs = [
            submit([p.operand], p.start, p.stop, partial(finished, p), p.kernel, urgent)
            for p in parts
        ]
        return jobs[-1]

    def _explain(self, segment: Segment, failure: Failure | None) -> StorageError | None:
        return self._drives.explain(failure, segment) if failure else None

    def _judge(
        self, segment: Segment, span: CheckedSpan, pages: range, failure: Failure | None
    ) -> StorageError | None:
        error = span.judge(pages, failure, segment.name)
        if isinstance(error, CorruptionError):
            self._drives.checksum_errors += 1
        elif error:
            self._drives.io_errors += 1
        return error
