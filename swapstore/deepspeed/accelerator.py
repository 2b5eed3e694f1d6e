"""`get_accelerator`: torch's module for the device, under DeepSpeed's names."""

import functools
import resource
from typing import Any

import torch

from swapstore.deepspeed.importing import lacking
from swapstore.sizes import KIB
from swapstore.store.launchers import local_ranks

# Without a GPU there is no allocator to ask or to reset.
_NOTHING_TO_DO = ("empty_cache", "reset_peak_memory_stats", "reset_max_memory_allocated")
_MEMORY = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_OF_TORCH = ("manual_seed", "initial_seed", "get_rng_state", "set_rng_state")


class Accelerator:
    def __init__(self) -> None:
        self._name = "cuda" if torch.cuda.is_available() else "cpu"

    def __getattr__(self, name: str) -> Any:
        if (found := getattr(getattr(torch, self._name), name, None)) is not None:
            return found
        if name.removesuffix("_all") in _OF_TORCH:
            return getattr(torch, name.removesuffix("_all"))
        if name in _NOTHING_TO_DO:
            return lambda *args: None
        if name in _MEMORY:  # the process's peak
            return lambda *args: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB
        raise AttributeError(lacking(f"get_accelerator().{name}"))

    def device_name(self, device_index: int | str | None = None) -> str:
        is_bare = device_index is None or self._name == "cpu"
        return self._name if is_bare else f"{self._name}:{device_index}"

    def current_device(self) -> int | str:
        """What `Tensor.to` takes."""
        return torch.cuda.current_device() if self._name == "cuda" else "cpu"

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def device_count(self) -> int:
        return torch.cuda.device_count() if self._name == "cuda" else local_ranks()

    def communication_backend_name(self) -> str:
        return "nccl" if self._name == "cuda" else "gloo"

    def is_bf16_supported(self) -> bool:
        return self._name == "cpu" or torch.cuda.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16] + [torch.bfloat16] * self.is_bf16_supported()

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._name

    def pin_memory(self, tensor: torch.Tensor, align_bytes: int = 1) -> torch.Tensor:
        return tensor.pin_memory() if self._name == "cuda" else tensor


get_accelerator = functools.cache(Accelerator)
