"""Where each of a checkpoint's tensors is to go.

A *fresh* target is nobody's yet, so it can be filled while the checkpoint is still being verified.
A *live* one belongs to the model or the optimizer, and is overwritten only afterwards.
"""

import contextlib

import torch
from torch import Tensor

from swapstore.checkpoint.manifest import Stored
from swapstore.checkpoint.spans import require_plain_values
from swapstore.errors import BudgetError
from swapstore.kernels.arrays import BLOCK
from swapstore.optim.state import SCALE_NAMES, has_blocks_in_rows, new_state, shape_of
from swapstore.paging import identity_of, is_paged, memory_of, overwriting, paged_zeros
from swapstore.paging.layouts import is_dense
from swapstore.paging.shards import is_sharded, local_of
from swapstore.sizes import format_size
from swapstore.store.machine import available_memory

PARTLY_LOADED = "The model is partly loaded. Load a checkpoint again before you use it."


class Mismatch(Exception):
    """The checkpoint is sound, but belongs to another model or optimizer."""


class Targets:
    def __init__(self, stored: dict[str, Stored]) -> None:
        self.fresh: dict[str, list[Tensor]] = {}
        self.live: dict[str, list[Tensor]] = {}
        self._stored = stored
        self._keys: dict[object, tuple[str, str]] = {}
        self._memories: set[object] = set()
        self._spare_memory = available_memory()

    def overwrite(self, key: str, tensor: Tensor, name: str) -> None:
        require_plain_values(tensor, name)
        self.require_like(key, tensor, name)
        identity = identity_of(tensor)
        if identity not in self._keys:
            self._keys[identity] = key, name
            self._memories.add(memory_of(tensor))
            self.live.setdefault(key, []).append(tensor)
        elif self._keys[identity][0] != key:
            raise Mismatch(f"{name} is tied to {self._keys[identity][1]}, but was saved apart")

    def require_like(
        self, key: str, tensor: Tensor, name: str, dtypes: tuple[torch.dtype, ...] = ()
    ) -> None:
        """It has to have the tensor's shape, and one of `dtypes`: by default the tensor's."""
        stored, dtypes = self._stored[key], dtypes or (tensor.dtype,)
        if stored.shape != list(tensor.shape) or stored.torch_dtype not in dtypes:
            raise Mismatch(
                f"{name} is {dtypes[0]} {tuple(tensor.shape)}, and was saved as "
                f"{stored.torch_dtype} {tuple(stored.shape)}"
            )

    def ordinary(self, key: str) -> Tensor:
        if key not in self.fresh and key not in self.live:
            stored = self._stored[key]
            self._take_memory(key)
            self.fresh[key] = [torch.empty(stored.shape, dtype=stored.torch_dtype, device="cpu")]
        return self.get(key)

    def state_of(self, parameter: Tensor, key: str, role: str, present: object) -> Tensor:
        """A target for state, kept where its parameter is. It reuses `present` if it can."""
        stored = self._stored[key]
        if key in self.fresh or key in self.live or not stored.shape:
            return self.ordinary(key)
        if isinstance(present, Tensor) and self._can_reuse(key, present, parameter):
            self.overwrite(key, present, role)
            return present
        blocks = (1, BLOCK) if has_blocks_in_rows(parameter, BLOCK) else (1,)
        alike = [block for block in blocks if stored.shape == list(shape_of(parameter, block))]
        if not is_paged(local_of(parameter)) and (parameter.is_cpu or not alike):
            self._take_memory(key)
        if alike:
            tensor = new_state(parameter, role, stored.torch_dtype, alike[0])
        elif is_paged(local := local_of(parameter)) and (local is parameter or role in SCALE_NAMES):
            # Scales whose blocks span rows cannot be sharded, so each rank reads them all.
            layout = torch.empty(stored.shape, dtype=stored.torch_dtype, device="meta")
            tensor = paged_zeros(local, layout, "state of", role)
        else:
            tensor = torch.empty(stored.shape, dtype=stored.torch_dtype, device="cpu")
        self.fresh[key] = [tensor]
        return tensor

    def get(self, key: str, path: object = None) -> Tensor:
        return (self.fresh.get(key) or self.live[key])[0]

    def overwriting(self) -> contextlib.AbstractContextManager[None]:
        return overwriting((t for tensors in self.live.values() for t in tensors), PARTLY_LOADED)

    def _fits(self, key: str, tensor: Tensor) -> bool:
        stored = self._stored[key]
        return stored.shape == list(tensor.shape) and stored.torch_dtype == tensor.dtype

    def _can_reuse(self, key: str, present: Tensor, parameter: Tensor) -> bool:
        kinds = {(is_sharded(t), is_paged(local_of(t))) for t in (present, parameter)}
        if present.layout != torch.strided or len(kinds) > 1:
            return False
        alone = memory_of(present) not in self._memories and is_dense(present)
        return alone and self._fits(key, present)

    def _take_memory(self, key: str) -> None:
        nbytes = self._stored[key].nbytes
        if nbytes > self._spare_memory:
            raise BudgetError(
                f"The checkpoint's {key} needs {format_size(nbytes)} of RAM, and only "
                f"{format_size(self._spare_memory)} is left. If it is optimizer state, page the "
                "model before you load the checkpoint."
            )
        self._spare_memory -= nbytes
