"""The native pipeline, as Python sees it. `native/aio/pipeline.h` describes jobs and ownership.

Only `wait` may be called from two threads at once; the store's lock covers the rest.
"""

import errno
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from swapstore.aio._native import ffi, lib
from swapstore.aio.files import SwapFile
from swapstore.aio.openmp import parallel_entry
from swapstore.errors import ConfigError, StorageError
from swapstore.log import warn_once
from swapstore.threads import THREAD_ADVICE

READ: int = lib.SW_READ
SUM: int = lib.SW_SUM
WRITE: int = lib.SW_WRITE
FILE: int = lib.SW_FILE
NO_DRIVE: int = lib.SW_NO_DRIVE
MAX_OPERANDS: int = lib.SW_MAX_OPERANDS
MIN_STAGING_SLOTS: int = lib.SW_MIN_STAGING_SLOTS
MAX_DRIVES: int = lib.SW_MAX_DRIVES
DRIVE_SHIFT: int = lib.SW_DRIVE_SHIFT
LEAST_LATENCY_SECONDS: float = lib.SW_LEAST_LATENCY_NS / 1e9

# The second is the name on newer Debian and Ubuntu.
LIBAIO_NAMES = ["libaio.so.1", "libaio.so.1t64"]
_REAP_BATCH = 256

# A struct sw_operand: the addresses of memory, places and sums; then width, block and flags; and
# with `FILE`, the descriptor and the origin.
Operand = tuple[int, ...]
Job = Any


@dataclass(frozen=True)
class Geometry:
    alignment: int
    page_size: int
    request_size: int
    staging_slots: int
    queue_depth: int
    # Left after large buffers. On huge pages, operands at equal offsets from a power of two fight
    # over the same cache sets and memory banks, which halves an update's speed.
    padding: int = 0

    @property
    def staging_bytes(self) -> int:
        return self.staging_slots * (self.request_size + self.padding)


class Kernel(NamedTuple):
    """The address of an `sw_kernel`, that of its arguments, and whatever keeps those alive."""

    function: int
    arguments: int
    owner: object


class Failure(NamedTuple):
    errno: int
    operand: int
    drive: int
    offset: int
    writing: bool


_COPY = int(ffi.cast("uintptr_t", ffi.addressof(lib, "sw_copy_kernel")))
_BATCH = int(ffi.cast("uintptr_t", ffi.addressof(lib, "sw_batch_kernel")))
_JOB = ffi.typeof("struct sw_job *")


def copy_kernel(address: int, first: int, end: int, into_operand: bool, owner: object) -> Kernel:
    """Copies between an operand's bytes [first, end) and `address`, which `owner` keeps alive."""
    arguments = ffi.new("struct sw_copy *", (address, first, end, into_operand))
    return Kernel(_COPY, int(ffi.cast("uintptr_t", arguments)), (arguments, owner))


class Pipeline:
    def __init__(
        self,
        files: Sequence[SwapFile],
        geometry: Geometry,
        staging_address: int,
        workers: int,
        backend: str = "auto",
    ) -> None:
        if backend not in ("auto", "libaio", "threads"):
            raise ConfigError(f'io_backend={backend!r} is not "auto", "libaio" or "threads".')
        settings = ffi.new("struct sw_settings *", vars(geometry))
        settings.fds = [file.fd for file in files]
        settings.drive_count = len(files)
        settings.queue_depth *= max(1, len(files))
        settings.workers = workers
        settings.staging = staging_address
        opened = ffi.new("struct sw_pipeline **")

        # Without O_DIRECT, libaio would do each transfer inside the submitting call.
        wanted = backend == "libaio" or (backend == "auto" and all(f.direct for f in files))
        refusal = _open_on_libaio(opened, settings) if files and wanted else None
        on_libaio = bool(files) and wanted and not refusal
        if not on_libaio and (result := lib.sw_pipeline_open(opened, settings)):
            cause = os.strerror(-result)
            raise StorageError(f"Cannot start the store's threads: {cause}. {THREAD_ADVICE}")
        # Only now is libaio to blame, since a thread that is refused also gives EAGAIN.
        if refusal and backend == "libaio":
            lib.sw_pipeline_free(opened[0])
            raise ConfigError(f'io_backend="libaio" cannot be used: {refusal}.')
        if refusal:
            warn_once(f"Swapping through threads, which is slower than libaio, because {refusal}.")
        self.backend = "libaio" if on_libaio else "threads"
        pid = os.getpid()
        self._native = ffi.gc(
            opened[0], lambda native: os.getpid() == pid and lib.sw_pipeline_free(native)
        )
        self.counters = lib.sw_pipeline_counters(self._native)
        self.running: dict[int, tuple[Job, Kernel | None, Callable[[Failure | None], None]]] = {}
        self.seen = 0
        self._ids = itertools.count()
        self._reaped = ffi.new("uint64_t[]", _REAP_BATCH)

    def submit(
        self,
        operands: Sequence[Operand],
        first: int,
        end: int,
        finished: Callable[[Failure | None], None],
        kernel: Kernel | None = None,
        urgent: bool = False,
    ) -> Job:
        """Starts a job. `finished`, called by a later `reap`, must keep the operands alive."""
        function, arguments, _ = kernel or (0, 0, None)
        job_id = next(self._ids)
        job = ffi.new(
            _JOB, (operands, len(operands), first, end, function, arguments, urgent, job_id)
        )
        self.running[job_id] = job, kernel, finished
        lib.sw_pipeline_submit(self._native, job)
        return job

    def submit_calls(
        self,
        calls: Sequence[tuple[Kernel, int, Sequence[int]]],
        finished: Callable[[Failure | None], None],
        urgent: bool = False,
    ) -> Job:
        """Starts one job that runs each kernel on its count of elements at its addresses."""
        table = ffi.new(
            "struct sw_call[]", [(k.function, k.arguments, *rest) for k, *rest in calls]
        )
        operand = int(ffi.cast("uintptr_t", table)), 0, 0, ffi.sizeof("struct sw_call"), 1, 0
        kernel = Kernel(_BATCH, 0, (table, calls))
        return self.submit([operand], 0, len(calls), finished, kernel, urgent)

    def hurry(self, job: Job) -> None:
        lib.sw_pipeline_hurry(self._native, job)

    def reap(self) -> bool:
        """Calls back for each finished job, and says whether anything has happened."""
        events = self.counters.events
        if events == self.seen:
            return False
        self.seen = events
        count = _REAP_BATCH
        while count == _REAP_BATCH:
            count = lib.sw_pipeline_reap(self._native, self._reaped, _REAP_BATCH)
            for job_id in ffi.unpack(self._reaped, count):
                job, _, finished = self.running.pop(job_id)
                finished(_failure_of(job) if job.error else None)
        return True

    def wait(self, seen: int, timeout_ms: int) -> None:
        """Sleeps until something happens that a `reap` had not `seen`."""
        lib.sw_pipeline_wait(self._native, seen, timeout_ms, parallel_entry())

    def wake(self) -> None:
        lib.sw_pipeline_wake(self._native)

    def stop(self) -> None:
        lib.sw_pipeline_stop(self._native)
        self.running.clear()


def _failure_of(job: Job) -> Failure:
    writing = bool(job.failed_writing)
    return Failure(-job.error, job.failed_operand, job.failed_drive, job.failed_offset, writing)


def _open_on_libaio(opened: Any, settings: Any) -> str | None:
    """Returns why it could not, if so."""
    cause = "it is not installed (Debian and Ubuntu: apt install libaio1 or libaio1t64)"
    for name in LIBAIO_NAMES:
        settings.library = library = ffi.new("char[]", os.fsencode(name))
        result = -lib.sw_pipeline_open(opened, settings)
        settings.library = ffi.NULL
        ffi.release(library)
        if not result:
            return None
        if result == errno.EAGAIN:
            cause = "the kernel's limit fs.aio-max-nr is used up"
        elif result != errno.ELIBACC:
            cause = f"the kernel refuses it ({os.strerror(result)})"
    return cause
