"""Every call into CUDA that paging makes. `backend` gives their meaning."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from swapstore import internals
from swapstore.errors import ConfigError

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU, not only the current one


class Cuda:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # torch's streams are non-blocking, so these do not wait for the default stream.
        self._streams = {uploading: torch.cuda.Stream(device) for uploading in (True, False)}
        self._fetching = torch.cuda.Stream(device)
        self._home = torch.cuda.current_stream(device)

    @staticmethod
    def locate(device: torch.device) -> torch.device:
        if not torch.cuda.is_available():
            built = torch.backends.cuda.is_built()
            cause = "torch sees no GPU" if built else "this torch was built without CUDA"
            raise ConfigError(f"device={str(device)!r} cannot be used: {cause}.")
        index = torch.cuda.current_device() if device.index is None else device.index
        if index >= (count := torch.cuda.device_count()):
            raise ConfigError(f"device={str(device)!r} cannot be used: torch sees {count} GPUs.")
        return torch.device("cuda", index)

    def memory(self) -> tuple[int, int, int]:
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.device))
        free = max(0, min(free, allowed - torch.cuda.memory_reserved(self.device)))
        return torch.cuda.memory_allocated(self.device), free, allowed

    def peak_allocated(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def register(self, address: int, size: int) -> bool:
        with torch.cuda.device(self.device):
            if not int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)):
                return True
            # CUDA keeps the error for the next kernel launch to report. Let that be ours.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self.device)
        return False

    def unregister(self, address: int) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.cudart().cudaHostUnregister(address)

    def allocate(self, nbytes: int) -> tuple[Tensor, torch.cuda.Event]:
        """Always on one stream. torch reuses memory only on the stream that it was taken on, so
        what a prefetch took on one of FSDP's would be lost to everything else."""
        is_home = torch.cuda.current_stream(self.device) == self._home
        with torch.inference_mode(False), torch.cuda.stream(None if is_home else self._home):
            memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        return memory, self._record_on(self._home)

    def release(self, memory: Tensor) -> None:
        """Dropping it is enough: torch reuses it in its own stream's order, and after others'."""

    def use(self, memory: Tensor, writing: bool) -> None:
        memory.record_stream(torch.cuda.current_stream(self.device))

    def record(self) -> torch.cuda.Event:
        return self._record_on(torch.cuda.current_stream(self.device))

    def timestamp(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def wait(self, event: Any) -> None:
        torch.cuda.current_stream(self.device).wait_event(event)

    def start_copying(self, uploading: bool) -> None:
        # Restoring a new thread's default of GPU 0 would make a context there, on every rank.
        torch.cuda.set_device(self.device)
        torch.cuda.set_stream(self._streams[uploading])

    def copy(self, target: Tensor, source: Tensor, uploading: bool, after: Any) -> torch.cuda.Event:
        stream = self._streams[uploading]
        stream.wait_event(after)
        target.copy_(source, non_blocking=True)
        return self._record_on(stream)

    def fetch(self, scalars: Sequence[Tensor], computed: Sequence[Any]) -> list[float]:
        for event in computed:
            self._fetching.wait_event(event)
        with torch.cuda.stream(self._fetching):
            return torch.stack(list(scalars)).tolist()

    def on_out_of_memory(self, observer: Callable[[], None]) -> None:
        def observe(index: int, *sizes: int) -> None:
            if index == self.device.index:
                observer()

        # Not every allocator back end has observers.
        with contextlib.suppress(AttributeError, RuntimeError):
            internals.observe_cuda_out_of_memory(observe)

    def _record_on(self, stream: torch.cuda.Stream) -> torch.cuda.Event:
        event = torch.cuda.Event(blocking=True)  # so that waiting for it does not spin a core
        event.record(stream)
        return event
