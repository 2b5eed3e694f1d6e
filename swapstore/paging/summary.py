"""The one line that tells a user what was paged, where to, and how."""

from torch import nn

from swapstore import kernels
from swapstore.log import announce
from swapstore.paging.fsdp import has_shards
from swapstore.paging.shards import local_of
from swapstore.paging.tensor import is_paged
from swapstore.sizes import format_size
from swapstore.store import Store, blocks_of


def summarize(models: list[nn.Module], store: Store) -> None:
    parameters = {id(p): local_of(p) for model in models for p in model.parameters()}.values()
    paged = [p for p in parameters if is_paged(p) and p._backing.store is store]
    if not paged:
        return
    blocks = blocks_of(store)
    where = ", ".join(map(repr, blocks.folders)) or "RAM only"
    loose = "not pinned (slower if the system swaps it out; see ulimit -l)"
    pool = f"{format_size(blocks.budget)} pool, {'pinned' if blocks.arena.locked else loose}"
    tiers = dict.fromkeys(p._backing.tier for p in paged if p._backing.tier)
    cards = "".join(f"; up to {format_size(tier.budget)} on {tier.device}" for tier in tiers)
    share = "this rank's " if any(map(has_shards, models)) else ""
    skipped = len(parameters) - len(paged)
    announce(
        f"swapstore: paging {share}{sum(p.numel() for p in paged):,} parameters "
        f"({len(paged):,} tensors, {format_size(sum(p.nbytes for p in paged))}"
        f"{f'; {skipped:,} other tensors are not paged' if skipped else ''}) "
        f"with their gradients and optimizer state to {where}; {pool}; I/O: {blocks.io_method}; "
        f"SIMD: {kernels.LEVELS[kernels.level]}{cards}"
    )
