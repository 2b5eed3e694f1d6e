"""Measures drives by cycling blocks through a real store, whose pool holds a fraction of them."""

import contextlib
import itertools
import os
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from swapstore.aio import SwapFile
from swapstore.errors import ConfigError, StorageError
from swapstore.sizes import GIB, KIB, MIB, format_size
from swapstore.store import Access, BlockStore
from swapstore.store.budget import DEFAULT_QUEUE_DEPTH
from swapstore.store.machine import usable_cores

STAGES = ("Laying out data", "Writing", "Reading", "Reading and writing", "Timing single requests")
MIN_SIZE = 64 * MIB

_SIZE_PER_DRIVE = 2 * GIB
_POOL_PER_DRIVE = 512 * MIB
_BLOCK = 16 * MIB
_LATENCY_BYTES = 64 * KIB
_LATENCY_SAMPLES = 500


@dataclass(frozen=True)
class Latency:
    median: float
    p99: float


@dataclass(frozen=True)
class Trial:
    request_size: int
    queue_depth: int
    write_gb_s: float
    read_gb_s: float


@dataclass(frozen=True)
class Measurement(Trial):
    mixed_gb_s: float
    write_latency_ms: Latency
    read_latency_ms: Latency
    paths: list[str]
    data_bytes: int
    backend: str
    direct: bool


def choose_size(paths: Sequence[Path], wanted: int | None) -> int:
    """How much data to use in all, after checking that every drive has room for its share."""
    if wanted is not None and wanted < MIN_SIZE:
        raise ConfigError(f"--size is {format_size(wanted)}; the least is {format_size(MIN_SIZE)}.")
    drives = []
    for path in paths:
        with contextlib.closing(SwapFile(path)) as file:
            drives.append((path, os.fstat(file.fd).st_dev, file.free_bytes()))
    sharers = Counter(device for _, device, _ in drives)
    path, device, free = min(drives, key=lambda drive: drive[2] // sharers[drive[1]])
    room = free // sharers[device] * len(paths)
    size = wanted or max(MIN_SIZE, min(_SIZE_PER_DRIVE * len(paths), room // 2))
    if size > room:
        raise StorageError(
            f"The benchmark needs {format_size(size * sharers[device] // len(paths))} in "
            f"{str(path)!r}, which has {format_size(free)} free. Free some space, or lower --size."
        )
    return size


def trial(paths: Sequence[Path], size: int, seconds: float, request_size: int, depth: int) -> Trial:
    with contextlib.closing(Rig(paths, size, request_size, depth)) as rig:
        rig.lay_out(seconds)
        speeds = rig.bandwidth(Access.OVERWRITE, seconds), rig.bandwidth(Access.READ, seconds)
        return Trial(rig.store.geometry.request_size, depth, *speeds)


def measure(
    paths: Sequence[Path], size: int, seconds: float, report: Callable[[str], None]
) -> Measurement:
    stages = iter(STAGES)
    with contextlib.closing(Rig(paths, size)) as rig:
        report(next(stages))
        rig.lay_out(seconds)
        speeds = []
        for access in (Access.OVERWRITE, Access.READ, Access.WRITE):
            report(next(stages))
            speeds.append(rig.bandwidth(access, seconds))
        report(next(stages))
        store = rig.store
        return Measurement(
            request_size=store.geometry.request_size,
            queue_depth=store.geometry.queue_depth,
            write_gb_s=speeds[0],
            read_gb_s=speeds[1],
            mixed_gb_s=speeds[2],
            write_latency_ms=rig.latency(store.write, seconds / 3),
            read_latency_ms=rig.latency(store.read, seconds / 3),
            paths=[str(file.folder) for file in store.drives.files],
            data_bytes=sum(block.nbytes for block in rig.blocks),
            backend=store.pipeline.backend,
            direct=all(file.direct for file in store.drives.files),
        )


class Rig:
    def __init__(
        self,
        paths: Sequence[Path],
        size: int,
        request_size: int | None = None,
        depth: int = DEFAULT_QUEUE_DEPTH,
    ) -> None:
        pool = min(_POOL_PER_DRIVE * len(paths), size // 4)
        self.store = BlockStore(paths, pool, usable_cores(), "auto", request_size, depth)
        block_size = min(_BLOCK, pool // 32 // _LATENCY_BYTES * _LATENCY_BYTES)
        self.blocks = [
            self.store.allocate(block_size, "test data") for _ in range(size // block_size)
        ]
        # Random, so that a drive that compresses gains nothing.
        self._data = np.frombuffer(bytearray(np.random.default_rng(0).bytes(block_size)), np.uint8)

    def lay_out(self, seconds: float) -> None:
        """Writes the blocks once. A slow drive gets fewer, but always more than the pool holds."""
        deadline = time.perf_counter() + seconds
        for count, block in enumerate(self.blocks, 1):
            self.store.write(block, 0, block.nbytes, self._data.ctypes.data, self._data)
            if time.perf_counter() > deadline and count * block.nbytes > 1.5 * self.store.budget:
                del self.blocks[count:]
                break
        self.store.flush()

    def bandwidth(self, access: Access, seconds: float) -> float:
        """GB/s to and from the drives, as the pipeline counts them. No copy is timed."""
        for block in self.blocks:  # untimed: from this round the store learns what is coming
            with self.store.lease({block: access}):
                pass
        before, started = self.store.stats(), time.perf_counter()
        for count, block in enumerate(itertools.cycle(self.blocks)):
            with self.store.lease({block: access}):
                pass
            elapsed = time.perf_counter() - started
            if elapsed > seconds and count * block.nbytes > 1.25 * self.store.budget:
                break
        after = self.store.stats()
        self.store.flush()
        read = after.read_bytes - before.read_bytes
        written = after.written_bytes - before.written_bytes
        moved = {Access.READ: read, Access.OVERWRITE: written, Access.WRITE: read + written}
        return moved[access] / elapsed / 1e9

    def latency(self, transfer: Callable[..., None], seconds: float) -> Latency:
        """Times one page at a time, at random places in blocks that are not in the pool."""
        choices = random.Random(0)
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(times) < 2 or (len(times) < _LATENCY_SAMPLES and time.perf_counter() < deadline):
            block = choices.choice([block for block in self.blocks if not block.segment.region])
            first = choices.randrange(0, block.nbytes, _LATENCY_BYTES)
            started = time.perf_counter()
            transfer(
                block, first, first + _LATENCY_BYTES, self._data.ctypes.data, self._data, False
            )
            times.append(1000 * (time.perf_counter() - started))
        percentiles = statistics.quantiles(times, n=100, method="inclusive")
        return Latency(statistics.median(times), percentiles[98])

    def close(self) -> None:
        self.store.close()
