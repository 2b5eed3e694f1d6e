"""Tensors whose bytes live in a store."""

from swapstore.paging import dispatch, gradients, layers  # noqa: F401  (they complete PagedTensor)
from swapstore.paging.activations import offload_activations
from swapstore.paging.models import building, materialize, offload, store_of
from swapstore.paging.pointers import resident
from swapstore.paging.tensor import is_paged

__all__ = [
    "building",
    "is_paged",
    "materialize",
    "offload",
    "offload_activations",
    "resident",
    "store_of",
]
