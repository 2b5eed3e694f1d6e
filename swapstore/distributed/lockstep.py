"""What keeps the ranks alike where FSDP does not: whole parameters, and the order of the units."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from swapstore.errors import SwapError
from swapstore.paging.gradients import gradient_dtype
from swapstore.paging.shards import is_sharded

_MODULUS = (1 << 31) - 1

_order = 0  # a hash of the units that have run since the ranks last compared it


def watch_order(unit: nn.Module, number: int) -> None:
    def note(module: nn.Module, inputs: object) -> None:
        global _order
        _order = (_order * 48271 + number + 1) % _MODULUS

    unit.register_forward_pre_hook(note)


def synchronize(parameters: Sequence[Tensor]) -> None:
    """Averages the gradients that are not sharded. Raises if the ranks have run other units."""
    global _order
    if not (parameters and dist.is_initialized() and dist.get_world_size() > 1):
        return
    whole = [parameter for parameter in parameters if not is_sharded(parameter)]
    facts = [_order, -_order, *(parameter.grad is not None for parameter in whole)]
    _order, most = 0, torch.tensor(facts, device=parameters[0].device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    highest, minus_lowest, *used = most.tolist()
    if highest != -minus_lowest:
        raise SwapError(
            "The ranks have run different modules, so FSDP has mixed their weights up. Name the "
            "class that chooses among them in the model's `_no_split_modules`, a list of names."
        )
    with torch.no_grad():
        for parameter in (p for p, is_used in zip(whole, used, strict=True) if is_used):
            wide = torch.promote_types(parameter.dtype, torch.float32)
            total = torch.zeros(parameter.shape, dtype=wide, device=parameter.device)
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter, dtype=gradient_dtype(parameter))
            dist.all_reduce(total.add_(parameter.grad, alpha=1 / dist.get_world_size()))
            parameter.grad.copy_(total)


def start_from_rank_0(tensors: Iterable[Tensor]) -> None:
    """For those that are not sharded."""
    for tensor in tensors if dist.is_initialized() and dist.get_world_size() > 1 else ():
        if not is_sharded(tensor):
            broadcast(tensor, tensor)


def broadcast(target: Tensor, source: Tensor) -> None:
    staged = torch.empty(target.shape, dtype=target.dtype, device=target.device)
    with torch.no_grad():
        if dist.get_rank() == 0:
            staged.copy_(source)
        if staged.numel():
            dist.broadcast(staged.view(-1).view(torch.uint8), 0)
        if dist.get_rank() or target is not source:
            target.copy_(staged)
