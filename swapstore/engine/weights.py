"""A model's whole weights as a dictionary, which stays in the store and so costs no RAM."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from swapstore.checkpoint import names
from swapstore.distributed.gathering import gathered
from swapstore.distributed.ranks import Ranks
from swapstore.optim.in_backward import check_between_steps
from swapstore.paging import identity_of, is_paged, paged_zeros
from swapstore.paging.shards import is_sharded


def consolidated(model: nn.Module, with_frozen: bool) -> dict[str, Any] | None:
    """All ranks call it, and the first gets it. Training on does not change it."""
    check_between_steps(model.parameters())
    state = names.state_of(model, with_frozen)
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    wholes = {name: tensor.detach() for name, tensor in gathered(tensors).items()}
    if Ranks.of(model).rank:
        return None
    changing = {n: t for n, t in tensors.items() if not (is_sharded(t) or names.is_frozen(t))}
    return state | wholes | copies_of(changing)


@torch.no_grad()
def copies_of(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Tied ones stay tied."""
    copies: dict[object, Tensor] = {}
    for tensor in tensors.values():
        if (identity := identity_of(tensor)) in copies:
            continue
        if is_paged(tensor):
            layout = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            copies[identity] = paged_zeros(tensor, layout).copy_(tensor)
        else:
            copies[identity] = tensor.to("cpu", copy=True)
    return {name: copies[identity_of(tensor)] for name, tensor in tensors.items()}
