"""A write-back cache of storages on one device, filled ahead of use and evicted by next use.

A storage's *slot* may hold a buffer on the device. The slot is *dirty* from a kernel's write until
the bytes are back in the block. Whoever touches the block itself first calls `sync_block` to read
it, or `evict` to change it.

The workers never take the tier's lock, so a thread may wait for them while it holds it. It may not
hold a lease then, since they may be waiting for room in the pool.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import ReferenceType, WeakMethod, ref

import torch
from torch import Tensor

from swapstore.errors import BudgetError, SwapError
from swapstore.log import logger
from swapstore.paging.device.backend import Backend, Event
from swapstore.paging.device.limit import Limit
from swapstore.paging.device.pinning import Pinning
from swapstore.paging.device.stalls import Stalls
from swapstore.paging.device.sums import LateSums
from swapstore.paging.device.transfers import CopyWorkers, Transfer
from swapstore.paging.locations import IN_BLOCK
from swapstore.sizes import GIB, format_size
from swapstore.store import Access, Blocks, signals
from swapstore.store.forecast import TRANSIENT_GROUP, Forecast, Need, Tracked
from swapstore.store.monitor import stall_label

if TYPE_CHECKING:
    from swapstore.paging.storage import PagedStorage

_MAX_WINDOW = GIB
_USES_PER_ROUND = 16  # of each storage. With no optimizer, so many stand for a step.


@dataclass(eq=False, slots=True, kw_only=True)
class Slot(Tracked):
    nbytes: int
    storage: ReferenceType[PagedStorage]
    memory: Tensor | None = None
    upload: Transfer | None = None
    download: Transfer | None = None
    written: Event | None = None  # the end of the last write, while it is dirty
    only_if: Tensor | None = None  # a byte on the device that says whether it is really dirty
    pins: int = 0


class Tier:
    def __init__(
        self, blocks: Blocks, backend: Backend, budget: int | None, pinning: Pinning
    ) -> None:
        _, free, total = backend.memory()
        self.device = backend.device
        self.budget = budget or max(1, min(total // 4, free // 2))
        self.limit = Limit(backend, self.budget, is_default=not budget)
        self.held_bytes = 0
        self.pinning = pinning
        self.sums = LateSums(backend)
        self.uploads = CopyWorkers(backend, pinning, uploading=True)
        self.downloads = CopyWorkers(backend, pinning, uploading=False)
        self._backend = backend
        self._blocks = blocks
        self._stalls = Stalls(backend, blocks.note_stall)
        self._lock = threading.RLock()
        self._forecast: Forecast[Slot] = Forecast(stay=self.budget // 2)
        self._held: dict[Slot, None] = {}
        self._ranking: list[Slot] = []
        self._hints: deque[Slot] = deque()
        self._abandoned: deque[tuple[Slot, bool]] = deque()
        self._pressed = self._warned = self._has_evicted = False
        self._round_start = 0  # by the forecast's time
        blocks.on_close.callback(self._close)
        observer = WeakMethod(self._note_shortage)  # it cannot be detached again
        backend.on_out_of_memory(lambda: note() if (note := observer()) else None)

    def resize(self, budget: int) -> None:
        with self._lock:
            self.budget, self.limit = budget, Limit(self._backend, budget, is_default=False)
            self._forecast.stay = budget // 2

    def slot_for(self, storage: PagedStorage, earlier: Slot | None, group: str) -> Slot:
        """A slot for the storage. Reusing an empty `earlier` one keeps its forecast."""
        with self._lock:
            self._drop_abandoned()
            if earlier is None:
                self._forecast.block_count += 1
                return Slot(
                    nbytes=storage.nbytes,
                    storage=ref(storage),
                    is_transient=group == TRANSIENT_GROUP,
                )
            earlier.storage = ref(storage)
            return earlier

    def abandon(self, slot: Slot, for_good: bool) -> None:
        """Has the slot's buffer dropped at the next use of the tier. Safe in a finalizer."""
        self._abandoned.append((slot, for_good))

    @contextlib.contextmanager
    def lease(
        self, accesses: dict[PagedStorage, Access], lasting: bool = False
    ) -> Iterator[dict[PagedStorage, Tensor]]:
        """The storages' bytes on the device, ready for kernels on the current stream."""
        self._blocks.raise_if_closed()
        pinned: list[Slot] = []
        unwritten: list[Slot] = []
        changing: list[Slot] = []
        try:
            with self._lock:
                self._drop_abandoned()
                if self.limit.is_cut and self._has_gone_round():
                    self._grow(has_stepped=False)
                if lasting:
                    self._check_room_to_stay(accesses)
                for storage, access in accesses.items():
                    pinned.append(slot := storage.slot)
                    slot.pins += 1
                    need = Need.NOTHING if access is Access.OVERWRITE else Need.CONTENTS
                    self._forecast.record(slot, need, slot.nbytes)
                for storage, access in accesses.items():
                    if storage.slot.memory is None:
                        self._make_room(storage.nbytes, horizon=-1)
                        self._admit(storage, fetch=access is not Access.OVERWRITE)
                        unwritten += [storage.slot] * (access is Access.OVERWRITE)
                self._fetch_ahead()
                memories = {s: self._ready(s, access) for s, access in accesses.items()}
                changing = [s.slot for s, access in accesses.items() if access is not Access.READ]
            yield memories
            unwritten = []
        finally:
            with self._lock:
                for slot in pinned:
                    slot.pins -= 1
                written = self._backend.record() if changing else None
                for slot in changing:
                    slot.written, slot.only_if = written, None
                for slot in unwritten:
                    self._drop(slot)

    def merge(self, storage: PagedStorage, copy: Tensor) -> None:
        """Takes back a copy that a kernel may have changed. The device works out whether it has,
        and nobody waits for that until the bytes are wanted in the block."""
        slot = storage.slot
        with self._lock:
            with self.lease({storage: Access.WRITE}) as memories:
                memory = memories[storage]
                changed = (_as_words(memory) != _as_words(copy)).any().view(1).view(torch.uint8)
                only_if = changed if slot.only_if is None else changed | slot.only_if
                was_dirty = slot.written and slot.only_if is None
                memory.copy_(copy)
            slot.only_if = None if was_dirty else only_if

    def mark(self) -> Event:
        """The end of what is queued on the current stream, for `follow`."""
        return self._backend.record()

    def follow(self, mark: Event, tensor: Tensor) -> None:
        """Lets the current stream read an ordinary tensor that was made on any, before `mark`."""
        self._backend.wait(mark)
        self._backend.use(tensor, False)

    def can_keep(self, storage: PagedStorage) -> bool:
        """Whether everything that has been used so far fits on the device, with this storage."""
        added = storage.nbytes if storage.slot.memory is None else 0
        return not self._has_evicted and self.held_bytes + added <= self.limit.nbytes

    def write_back(self, storage: PagedStorage) -> None:
        """Starts to copy a dirty storage to its block."""
        with self._lock:
            slot = storage.slot
            if slot.written and not slot.download and not slot.nbytes:
                slot.written = None
            elif slot.written and not slot.download:
                assert slot.memory is not None
                transfer = Transfer(storage, slot.memory, slot.written, slot.only_if)
                slot.download = self.downloads.send(transfer)

    def sync_block(self, storage: PagedStorage) -> None:
        """Returns once the block is up to date. If it raises, the device still has the bytes."""
        self._blocks.raise_if_closed()
        with self._lock:
            slot = storage.slot
            self._await_download(slot)  # one that failed unseen gets a second chance
            if slot.written:
                self.write_back(storage)
                if error := self._await_download(slot):
                    raise _without_traceback(error)

    def evict(self, storage: PagedStorage, keep_changes: bool = True) -> None:
        self._blocks.raise_if_closed()
        with self._lock:
            if storage.slot.memory is not None:
                if keep_changes:
                    self.sync_block(storage)
                self._drop(storage.slot)
                self._forecast.look_again()

    def prefetch(self, storages: Iterable[PagedStorage]) -> None:
        with self._lock:
            self._drop_abandoned()
            for storage in storages:
                storage.slot.hinted_use = self._forecast.now + len(self._hints)
                self._hints.append(storage.slot)
            self._fetch_ahead()

    def empty(self) -> None:
        """Gives the device back all that is not in use."""
        with self._lock:
            self._drop_abandoned()
            for slot in [slot for slot in self._held if not slot.pins]:
                self._remove(slot)

    def relieve(self) -> None:
        """Empties it, and keeps less until there proves to be room again."""
        with self._lock:
            self._pressed = False
            before = self.held_bytes
            self.empty()
            self.limit.cut(before, self.held_bytes)
            self._round_start = self._forecast.now

    def end_step(self) -> None:
        with self._lock:
            if not (self._blocks.is_closed or self._pressed):
                self._stalls.count()
                self._grow(has_stepped=True)

    def explain_shortage(self) -> str:
        allocated, free, total = self._backend.memory()
        return (
            f"Of the {format_size(total)} on {self.device}, swapstore holds "
            f"{format_size(self.held_bytes)}, and may keep {format_size(self.limit.nbytes)}. "
            f"Other tensors, mostly activations, take "
            f"{format_size(max(0, allocated - self.held_bytes))}, and torch's cache, CUDA and "
            f"other processes {format_size(max(0, total - free - allocated))}. Offloading weights "
            "does not shrink activations: use a smaller batch or shorter sequences, gradient "
            "checkpointing or swapstore.offload_activations, or else lower device_memory."
        )

    def _check_room_to_stay(self, storages: Iterable[PagedStorage]) -> None:
        staying = {slot for slot in self._held if slot.pins} | {s.slot for s in storages}
        if (needed := sum(slot.nbytes for slot in staying)) > self.budget:
            raise BudgetError(
                f"{format_size(needed)} would have to stay on {self.device} at once, and "
                f"device_memory is {format_size(self.budget)}. Raise it, or keep less resident."
            )

    def _has_gone_round(self) -> bool:
        forecast = self._forecast
        return forecast.now - self._round_start > _USES_PER_ROUND * forecast.block_count

    def _grow(self, has_stepped: bool) -> None:
        before, self._round_start = self.limit.nbytes, self._forecast.now
        self.limit.grow(has_stepped)
        if self.limit.nbytes > before:
            self._has_evicted, self._forecast.stay = False, self.limit.nbytes // 2

    def _note_shortage(self) -> None:
        """Notes that an allocation is failing. If it is not one of ours, nothing can retry it."""
        ours = self._lock._is_owned() or any(slot.pins for slot in list(self._held))  # type: ignore[attr-defined]
        if not (ours or self._warned):
            self._warned = True
            logger.warning("The GPU ran out of memory. %s", self.explain_shortage())
        self._pressed = True

    def _close(self) -> None:
        self.uploads.close()
        self.downloads.close()
        for slot in list(self._held):
            self._drop(slot)

    def _drop_abandoned(self) -> None:
        while self._abandoned:
            slot, for_good = self._abandoned.popleft()
            slot.freed = for_good
            self._forecast.block_count -= for_good
            self._drop(slot)
        if self._pressed:
            self.relieve()

    def _admit(self, storage: PagedStorage, fetch: bool) -> None:
        slot = storage.slot
        slot.memory, vacated = self._backend.allocate(slot.nbytes)
        self._held[slot], slot.filled = None, True
        self.held_bytes += slot.nbytes
        self.limit.most_held = max(self.limit.most_held, self.held_bytes)
        if fetch and slot.nbytes:
            slot.upload = self.uploads.send(Transfer(storage, slot.memory, vacated))
        else:
            self._backend.wait(vacated)

    def _ready(self, storage: PagedStorage, access: Access) -> Tensor:
        slot = storage.slot
        for last_try in (False, True):  # the first may have been a prefetch, long ago
            if not (transfer := slot.upload):
                break
            if not transfer.over.is_set():
                with self._stalls.timing():
                    self.uploads.hurry(transfer)
                    _wait_for(transfer.queued)
                    self._await_upload(transfer)
            if not transfer.error:
                break
            self._drop(slot)
            if last_try:
                raise _without_traceback(transfer.error)
            self._admit(storage, fetch=access is not Access.OVERWRITE)
        if access is not Access.READ:
            self._await_download(slot)
        if slot.written:  # perhaps on another stream, by a copy that the program knows nothing of
            self._backend.wait(slot.written)
        assert slot.memory is not None
        self._backend.use(slot.memory, access is not Access.READ)
        return slot.memory

    def _await_upload(self, upload: Transfer) -> None:
        if upload.event:
            self._backend.wait(upload.event)

    def _await_download(self, slot: Slot) -> BaseException | None:
        """Waits for the slot's download, if it has one."""
        if not (transfer := slot.download):
            return None
        if not transfer.over.is_set():
            with self._stalls.timing():
                self.downloads.hurry(transfer)
                _wait_for(transfer.over)
        slot.download = None
        if not transfer.error:
            slot.written = slot.only_if = None
        return transfer.error

    def _drop(self, slot: Slot) -> None:
        """Forgets the device's bytes, even if they are dirty."""
        for workers, transfer in ((self.uploads, slot.upload), (self.downloads, slot.download)):
            if transfer and not transfer.over.is_set():
                workers.cancel(transfer)
                transfer.over.wait()
        slot.upload = slot.download = slot.written = slot.only_if = None
        if (memory := slot.memory) is not None:
            slot.memory, slot.filled = None, False
            self.held_bytes -= slot.nbytes
            del self._held[slot]
            self._backend.release(memory)

    def _remove(self, slot: Slot) -> None:
        self._has_evicted = True
        if (storage := slot.storage()) is not None:
            self.sync_block(storage)
        self._drop(slot)

    def _make_room(self, nbytes: int, horizon: int) -> bool:
        """Evicts, but not what is needed within `horizon`. Only a demand (-1) waits for a copy."""
        forecast, fresh, leaving = self._forecast, False, 0
        while self.held_bytes + nbytes - leaving > self.limit.nbytes:
            if not self._ranking:
                if fresh:
                    break
                self._ranking, fresh = self._rank(), True
                continue
            slot = self._ranking.pop()
            if slot.memory is None or slot.pins or forecast.distance(slot) <= horizon:
                continue
            storage = slot.storage()
            if horizon >= 0 and storage is not None and _is_busy(slot):
                self.write_back(storage)
                leaving += slot.nbytes
            else:
                self._remove(slot)
        # One sort serves a few evictions.
        del self._ranking[: -max(1, len(self._held) // 32)]
        return self.held_bytes + nbytes <= self.limit.nbytes

    def _rank(self) -> list[Slot]:
        """The held slots, best victim last. One that is being copied would cost a wait."""
        distance = self._forecast.distance
        horizon = self._forecast.horizon
        return sorted(
            self._held, key=lambda s: (distance(s) > horizon and not _is_busy(s), distance(s))
        )

    def _fetch_ahead(self) -> None:
        forecast, hints, half = self._forecast, self._hints, self.limit.nbytes // 2
        with contextlib.suppress(torch.OutOfMemoryError, SwapError):  # a demand will report it
            while hints:
                slot = hints[0]
                horizon = forecast.distance(slot) + len(hints)
                if slot.hinted_use is not None and not self._fetch(slot, horizon):
                    break
                hints.popleft()
            while expected := forecast.upcoming(min(half, _MAX_WINDOW)):
                slot, distance, _ = expected
                if slot.nbytes <= half and not self._fetch(slot, distance):
                    break
                forecast.pass_upcoming()

    def _fetch(self, slot: Slot, horizon: int) -> bool:
        storage = slot.storage()
        if (
            slot.filled
            or storage is None
            or storage.location is not IN_BLOCK
            or storage.block.blank
        ):
            return True
        if room := self._make_room(slot.nbytes, horizon):
            self._admit(storage, fetch=True)
        return room


def _wait_for(flag: threading.Event) -> None:
    with stall_label():
        while not flag.wait(0.05):
            signals.while_waiting()


def _as_words(memory: Tensor) -> Tensor:
    """Comparing those takes an eighth of the room."""
    return memory if len(memory) % 8 else memory.view(torch.int64)


def _is_busy(slot: Slot) -> bool:
    if slot.written:
        return not (slot.download and slot.download.over.is_set() and not slot.download.error)
    return bool(slot.upload and not slot.upload.over.is_set())


def _without_traceback(error: BaseException) -> BaseException:
    """A copy of the error. The transfer keeps the original, whose traceback would keep tensors."""
    return type(error)(*error.args) if isinstance(error, SwapError) else error
