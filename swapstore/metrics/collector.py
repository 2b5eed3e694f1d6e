"""Turns `Stats` into Prometheus metrics."""

import contextlib
import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from weakref import WeakKeyDictionary

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from swapstore import kernels
from swapstore.aio import LEAST_LATENCY_SECONDS
from swapstore.errors import SwapError
from swapstore.store import Blocks, BlockStore, Stats
from swapstore.store.protocol import open_stores

# By name: the field of `Stats`, and the help. A name that ends in _total is a counter.
_OF_STORES = {
    "pool_used_bytes": ("resident_bytes", "Tensor bytes in the pool."),
    "pool_limit_bytes": ("host_memory", "The size of the pool."),
    "stored_bytes": ("stored_bytes", "Tensor bytes, wherever they are."),
    "requests_in_flight": ("requests_in_flight", "Reads and writes that have not ended."),
    "clients": ("clients", "Processes connected to the service."),
    "prefetch_hits_total": ("prefetch_hits", "Accesses to something that was fetched in time."),
    "prefetch_misses_total": ("prefetch_misses", "Accesses that had to wait."),
    "stall_seconds_total": ("stall_seconds", "Time spent waiting for a drive or an update."),
    "disk_busy_seconds_total": ("disk_busy_seconds", "Time with a request in flight."),
    "update_seconds_total": ("update_seconds", "Worker threads' time on optimizer updates."),
    "skipped_steps_total": ("skipped_steps", "Optimizer steps whose gradients were not finite."),
    "io_errors_total": ("io_errors", "Reads and writes that failed."),
    "checksum_errors_total": ("checksum_errors", "Reads of other bytes than were written."),
}
_OF_DRIVES = {
    "read_bytes_total": "Bytes read from the drive.",
    "written_bytes_total": "Bytes written to the drive.",
    "disk_used_bytes": "Swap space in use.",
    "disk_limit_bytes": "Swap space in use, plus the room that the file system has left.",
}
_IN_PLACE = "in place"  # stands for the drive of models' own files; any other is a full path

# A closed store's label is used again, which keeps the set of labels small.
_labels: WeakKeyDictionary[Blocks, int] = WeakKeyDictionary()
_labelling = threading.Lock()


class StoreCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        stores = _current_stats()
        for name, (field, description) in _OF_STORES.items():
            family = _family(name, description, ["store"])
            for label, stats in stores.items():
                family.add_metric([label], getattr(stats, field))
            yield family
        drives = {label: _by_drive(stats) for label, stats in stores.items()}
        for name, description in _OF_DRIVES.items():
            family = _family(name, description, ["store", "drive"])
            for label, values in drives.items():
                for path, value in values[name].items():
                    family.add_metric([label, path], value)
            yield family
        yield _latencies(stores)
        build = _family("build_info", "The version, and Adam's instructions.", ["version", "simd"])
        build.add_metric([version("swapstore"), kernels.LEVELS[kernels.level]], 1)
        yield build


def _current_stats() -> dict[str, Stats]:
    with _labelling:
        stores = [store for store in open_stores.copy() if not store.is_closed]
        taken = {_labels[store] for store in stores if store in _labels}
        free = (label for label in itertools.count() if label not in taken)
        _labels.update({store: next(free) for store in stores if store not in _labels})
    stats = {}
    for store in stores:
        with contextlib.suppress(SwapError):  # it has just closed
            values = store.stats()
            # A client's stalls are its own, and must not be divided among the service's clients.
            is_client = not isinstance(store, BlockStore)
            stats[str(_labels[store])] = replace(values, clients=0) if is_client else values
    return stats


def _family(name: str, text: str, labels: list[str]) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(f"swapstore_{name}", text, labels=labels)


def _by_drive(stats: Stats) -> dict[str, Counter[str]]:
    """Each drive's value of each metric. A folder that is listed twice is one drive."""
    values: dict[str, Counter[str]] = {name: Counter() for name in _OF_DRIVES}
    for drive in stats.drives:
        path = drive.path.encode(errors="replace").decode()
        values["read_bytes_total"][path] += drive.read_bytes
        values["written_bytes_total"][path] += drive.written_bytes
        values["disk_used_bytes"][path] += drive.disk_bytes
        values["disk_limit_bytes"][path] = values["disk_used_bytes"][path] + drive.free_bytes
    if stats.in_place_read_bytes:
        values["read_bytes_total"][_IN_PLACE] = stats.in_place_read_bytes
    return values


def _latencies(stores: dict[str, Stats]) -> Metric:
    family = HistogramMetricFamily(
        "swapstore_request_duration_seconds",
        "From queueing a read or a write to its end.",
        labels=["store", "operation"],
    )
    for label, stats in stores.items():
        for operation, times in (("read", stats.read_latencies), ("write", stats.write_latencies)):
            ends = [repr(LEAST_LATENCY_SECONDS * 2**i) for i in range(len(times.counts) - 1)]
            buckets = zip([*ends, "+Inf"], itertools.accumulate(times.counts), strict=True)
            family.add_metric([label, operation], list(buckets), times.seconds)
    return family
