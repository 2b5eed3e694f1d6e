"""A store's counters."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DriveStats:
    path: str
    read_bytes: int
    written_bytes: int
    disk_bytes: int  # swap space in use
    free_bytes: int  # that it could still take


@dataclass(frozen=True)
class Latencies:
    """How many requests took up to 64 microseconds, up to twice that, and so on; or longer."""

    counts: tuple[int, ...]
    seconds: float


@dataclass(frozen=True)
class Stats:
    """Totals since the store opened, except for the sizes, which are as of now."""

    read_bytes: int
    written_bytes: int
    resident_bytes: int  # in the pool
    stored_bytes: int  # of all tensors, wherever they are
    stall_seconds: float  # spent waiting for the drives, for updates, or for copies to a GPU
    host_memory: int
    disk_bytes: int  # swap space in use
    requests: int
    disk_busy_seconds: float  # with at least one request outstanding
    update_seconds: float  # of computing, added up over the worker threads
    prefetch_hits: int  # accesses to something that was fetched in time
    prefetch_misses: int  # accesses that had to wait
    io_errors: int
    checksum_errors: int
    drives: tuple[DriveStats, ...]
    requests_in_flight: int
    read_latencies: Latencies
    write_latencies: Latencies
    skipped_steps: int  # of optimizers, whose gradients were not finite
    clients: int  # of the service
    in_place_read_bytes: int = 0  # the part of `read_bytes` that came from models' own files
