"""Real memory for code that goes round the dispatcher."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from swapstore.errors import ConfigError
from swapstore.paging import internals
from swapstore.paging.backing import Backing
from swapstore.paging.tensor import PagedTensor, is_paged
from swapstore.store import Access

_attached: set[int] = set()  # storages that have memory at the moment


@contextlib.contextmanager
def resident(*tensors_or_modules: Tensor | nn.Module | None) -> Iterator[None]:
    """Inside this context the tensors, or the modules' parameters, and their views have real
    memory, for kernels that take raw pointers. Edits are kept. They must all fit in the pool at
    once, and no pointer or array may be used after the context ends."""
    paged: list[PagedTensor] = []
    for item in tensors_or_modules:
        if not isinstance(item, Tensor | nn.Module | None):
            raise ConfigError(f"resident takes tensors and modules, not {type(item).__name__}.")
        paged += filter(is_paged, item.parameters() if isinstance(item, nn.Module) else [item])
    backings = list(dict.fromkeys(tensor._backing for tensor in paged))
    for backing in backings:
        backing.before_reading()
        backing.before_writing()

    with contextlib.ExitStack() as stack:
        for blocks in {backing.blocks for backing in backings}:
            here = [b for b in backings if b.blocks is blocks and b.loan is None]
            lease = blocks.lease({backing.block: Access.WRITE for backing in here}, lasting=True)
            # Whatever the body raises, its edits stay.
            stack.callback(lease.__exit__, None, None, None)
            for backing, offset in zip(here, lease.offsets, strict=True):
                memory = blocks.memory[offset : offset + backing.block.nbytes]
                with torch.inference_mode(False):
                    backing.loan = torch.frombuffer(memory, dtype=torch.uint8)
                stack.callback(setattr, backing, "loan", None)
        for backing in backings:
            backing.residents += 1
            stack.callback(_leave, backing)
        for tensor in paged:
            key, loan = internals.storage_key(tensor), tensor._backing.loan
            assert loan is not None
            if key not in _attached and tensor._backing.nbytes:
                pair = (
                    tensor.untyped_storage(),
                    torch.from_numpy(loan.detach().view(-1).numpy()).untyped_storage(),
                )
                internals.trade_memory(*pair)
                _attached.add(key)
                stack.callback(_attached.discard, key)
                stack.callback(internals.trade_memory, *pair)
        yield


def _leave(backing: Backing) -> None:
    backing.residents -= 1
