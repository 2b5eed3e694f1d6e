"""Copies between the caller's memory and a block on disk, without bringing it into the pool."""

from swapstore.aio import READ, SUM, WRITE, Failure, Pipeline, copy_kernel
from swapstore.errors import StorageError
from swapstore.sizes import round_up
from swapstore.store.blocks import Block
from swapstore.store.drives import Drives
from swapstore.store.monitor import Monitor
from swapstore.store.residency import Residency


class Streamer:
    def __init__(
        self,
        monitor: Monitor,
        pipeline: Pipeline,
        residency: Residency,
        drives: Drives,
        page_size: int,
    ) -> None:
        self._monitor = monitor
        self._pipeline = pipeline
        self._residency = residency
        self._drives = drives
        self._page_size = page_size

    def copy(
        self, block: Block, first: int, end: int, address: int, owner: object, writing: bool
    ) -> None:
        """The segment must be at rest and not filled, and a damaged block overwritten."""
        segment, page = block.segment, self._page_size
        first, end = first + block.offset, end + block.offset
        kernel = copy_kernel(address, first, end, writing, owner)
        start, stop = first - first % page, min(round_up(end, page), segment.nbytes)
        parts = [(start, stop, READ)]
        if writing:
            self._drives.reserve(segment)
            self._residency.under_pressure = True
            if block.blank:
                segment.forget_contents()
            block.set_blank(False)
            block.damage = None
            # Only pages that are partly overwritten have to be read.
            body_start = min(round_up(first, page), stop)
            body_stop = max(body_start, stop if end == stop else end - end % page)
            edge = READ | SUM | WRITE
            parts = [(start, body_start, edge), (body_start, body_stop, SUM | WRITE)]
            parts = [part for part in (*parts, (body_stop, stop, edge)) if part[0] < part[1]]

        errors: list[StorageError] = []
        remaining = len(parts)

        def finished(failure: Failure | None) -> None:
            nonlocal remaining
            remaining -= 1
            if failure:
                errors.append(self._drives.explain(failure, segment))
            if not remaining:
                segment.job = None
                if writing and errors and not block.blank:
                    block.lose(errors[0])
                self._residency.tidy(segment)

        for part_start, part_stop, flags in parts:
            operands = [segment.operand(0, 1, flags)]
            segment.job = self._pipeline.submit(
                operands, part_start, part_stop, finished, kernel, urgent=True
            )
        while remaining:
            self._monitor.wait()
        if errors:
            segment.failure = errors[0]
            segment.raise_failure()
