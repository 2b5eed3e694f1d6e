"""The pool, eviction, disk extents, checksums and counters. It knows no models."""

from swapstore.store.blocks import Access
from swapstore.store.blockstore import BlockStore
from swapstore.store.protocol import Block, Blocks
from swapstore.store.stats import Stats
from swapstore.store.store import Store, blocks_of
from swapstore.store.updates import Update

__all__ = ["Access", "Block", "BlockStore", "Blocks", "Stats", "Store", "Update", "blocks_of"]
