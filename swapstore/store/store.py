"""`Store`: tensors and arrays by key, over a `BlockStore` or the service's client.

torch is imported only as it is needed, since the service uses this package without it.
"""

import os
import weakref
from collections.abc import Hashable, Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import numpy.typing as npt

from swapstore.errors import ConfigError
from swapstore.sizes import format_size
from swapstore.store.blockstore import BlockStore
from swapstore.store.budget import DEFAULT_QUEUE_DEPTH, warn_if_too_large
from swapstore.store.launchers import is_under_accelerate, local_ranks
from swapstore.store.machine import cores_per_rank, memory_per_rank, within_cpu_quota
from swapstore.store.protocol import Blocks
from swapstore.store.stats import Stats

if TYPE_CHECKING:
    import torch

Folder = str | os.PathLike[str]


class _Entry:
    """A stored value. Its block lives as long as it does, so a `get` outlasts a `delete`."""

    def __init__(
        self, blocks: Blocks, key: Hashable, shape: Sequence[int], dtype: Any, nbytes: int
    ) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.nbytes = nbytes
        self.block = blocks.allocate(nbytes, repr(key))
        self.free = weakref.finalize(self, blocks.free, self.block)
        self.free.atexit = False


class Store:
    """Holds tensors in a pool of RAM, and on drives when the pool is full.

    `nvme_path` is a folder, a list of folders (one per drive), or None for RAM only. `host_memory`
    bounds the pool; by default it is a quarter of the available memory, or nine tenths for a
    RAM-only store. `io_backend` is "auto", "libaio" or "threads". `request_size` is the most that
    one request moves, and `queue_depth` the number of requests in flight per drive.

    Any thread may call any method. A forked child may not use the store at all. Swap space has no
    name in the folder, and disappears with the store or the process.
    """

    def __init__(
        self,
        nvme_path: Folder | Sequence[Folder] | None,
        host_memory: int | str | None = None,
        *,
        io_backend: str = "auto",
        request_size: int | str | None = None,
        queue_depth: int = DEFAULT_QUEUE_DEPTH,
    ) -> None:
        import torch

        # Launchers limit torch to one thread a rank, which says nothing about the node's cores.
        ranks, threads = local_ranks(), torch.get_num_threads()
        is_limited = ranks > 1 or (threads == 1 and is_under_accelerate())
        threads = cores_per_rank() if is_limited else within_cpu_quota(threads)
        folders = _folders(nvme_path)
        self._start(
            BlockStore(folders, host_memory, threads, io_backend, request_size, queue_depth)
        )
        if host_memory is not None:
            warn_if_too_large(self._blocks.budget, memory_per_rank(), ranks)

    @classmethod
    def _over(cls, blocks: Blocks) -> Self:
        store = cls.__new__(cls)
        store._start(blocks)
        return store

    def _start(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._entries: dict[Hashable, _Entry] = {}
        self._close = weakref.finalize(self, self._blocks.close)

    def put(self, key: Hashable, tensor: "torch.Tensor | npt.NDArray[Any]") -> None:
        """Copies a tensor or an array in. If that fails, the key keeps its old value."""
        hash(key)
        source, address = _contiguous(key, tensor)
        entry = _Entry(self._blocks, key, source.shape, source.dtype, source.nbytes)
        try:
            self._blocks.write(entry.block, 0, entry.nbytes, address, source)
        except BaseException:
            entry.free()  # the traceback would keep it alive
            raise
        self._entries[key] = entry

    def get(self, key: Hashable) -> Any:
        """Returns a contiguous copy on the CPU: a tensor for a tensor, an array for an array."""
        import torch

        entry = self._entry(key)
        value: Any
        if isinstance(entry.dtype, torch.dtype):
            value = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
            address = value.data_ptr()
        else:
            value = np.empty(entry.shape, entry.dtype)
            address = value.ctypes.data
        self._blocks.read(entry.block, 0, entry.nbytes, address, value)
        return value

    def prefetch(self, keys: Iterable[Hashable]) -> None:
        """Starts to bring values into the pool, in the order given, as far as there is room."""
        entries = [self._entry(key) for key in ([keys] if isinstance(keys, str) else keys)]
        self._blocks.prefetch([entry.block for entry in entries])

    def delete(self, key: Hashable) -> None:
        entry = self._entries.pop(key, None)
        self._blocks.raise_if_closed()
        if entry is None:
            raise KeyError(key)

    def __contains__(self, key: Hashable) -> bool:
        found = key in self._entries
        self._blocks.raise_if_closed()
        return found

    def flush(self) -> None:
        """Finishes pending updates, and writes whatever the drives do not have yet."""
        self._blocks.flush()

    def stats(self) -> Stats:
        return self._blocks.stats()

    def close(self) -> None:
        """Ends pending work and gives back RAM and disk. Paged tensors are lost with it."""
        self._close()
        self._entries.clear()

    def __enter__(self) -> Self:
        self._blocks.raise_if_closed()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        blocks = self._blocks
        return f"Store({blocks.folders or None}, host_memory={format_size(blocks.budget)!r})"

    def __reduce__(self) -> Any:
        raise TypeError("A Store belongs to one process, and cannot be pickled or copied.")

    def _entry(self, key: Hashable) -> _Entry:
        # In this order, a key that `close` has just removed is not reported as missing.
        entry = self._entries.get(key)
        self._blocks.raise_if_closed()
        if entry is None:
            raise KeyError(key)
        return entry


def blocks_of(store: Store) -> Blocks:
    """The block interface, for swapstore's own packages."""
    if not isinstance(store, Store):
        raise ConfigError(f"Expected a swapstore.Store, not {type(store).__name__}.")
    return store._blocks


def _folders(nvme_path: object) -> list[Folder]:
    if nvme_path is None:
        return []
    folders: list[Any] = list(nvme_path) if isinstance(nvme_path, list | tuple) else [nvme_path]
    if not folders or not all(isinstance(f, str | os.PathLike) and os.fspath(f) for f in folders):
        raise ConfigError(
            f"nvme_path={nvme_path!r} is not a folder, a list of folders, or None for RAM only."
        )
    return folders


def _contiguous(key: Hashable, value: object) -> tuple[Any, int]:
    """The value in row-major order on the CPU, and its address."""
    import torch

    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.ma.MaskedArray):
        if value.dtype.hasobject:
            raise TypeError(f"Cannot store {key!r}: dtype {value.dtype} holds Python objects.")
        array = np.asarray(value, order="C")
        return array, array.ctypes.data
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"Cannot store {key!r}: {type(value).__name__} is no tensor or array.")
    if value.layout != torch.strided or value.is_meta or value.is_quantized or value.is_nested:
        raise TypeError(f"Cannot store {key!r}: sparse, meta, quantized or nested tensor.")
    tensor = value.detach()
    if type(tensor) is not torch.Tensor:
        tensor = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(tensor)
    tensor = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    if tensor.nbytes and not (tensor.data_ptr() and tensor.untyped_storage().nbytes()):
        raise TypeError(f"Cannot store {key!r}: the tensor's storage has no memory.")
    return tensor, tensor.data_ptr()
