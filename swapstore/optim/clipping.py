"""Clipping by the global norm, from sums that were noted as the gradients were paged."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from swapstore.paging.gradients import scale_gradient
from swapstore.paging.norms import square_sum, start_square_sum
from swapstore.paging.shards import groups_sharing, is_sharded, local_of, with_padding


def global_norm(gradients: Sequence[Tensor]) -> float:
    """The same on all ranks, each of which has to ask for it if any gradient is sharded."""
    parts = [with_padding(local_of(gradient)) for gradient in gradients]
    for part in parts:
        start_square_sum(part)
    by_groups: dict[tuple[Any, ...], list[float]] = {}
    for gradient, part in zip(gradients, parts, strict=True):
        groups = groups_sharing(gradient) if is_sharded(gradient) else ()
        by_groups.setdefault(groups, []).append(square_sum(part))
    totals = [_across(groups, _total(sums), parts[0].device) for groups, sums in by_groups.items()]
    return math.sqrt(_total(totals))


def _total(sums: list[float]) -> float:
    """Correctly rounded, so the order of the parameters does not matter."""
    return math.fsum(sums) if all(map(math.isfinite, sums)) else sum(sums)


def _across(groups: tuple[Any, ...], value: float, device: torch.device) -> float:
    for group in groups:
        total = torch.tensor(value, dtype=torch.float64, device=device)
        torch.distributed.all_reduce(total, group=group)
        value = total.item()
    return value


def clip_factor(norm: float, max_norm: float) -> float:
    factor = max_norm / (norm + 1e-6)
    return 1.0 if factor > 1.0 else factor  # NaN stays NaN, as in torch


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`. For the 2-norm it moves no bytes to or from disk."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    gradients = [p.grad for p in parameters if p.grad is not None]
    if float(norm_type) != 2.0:
        return torch.nn.utils.clip_grad_norm_(
            parameters, max_norm, norm_type, error_if_nonfinite, foreach
        )
    norm = global_norm(gradients)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(f"The gradients' norm is non-finite ({norm}), so it cannot be clipped.")
    factor = clip_factor(norm, float(max_norm))
    if factor != 1.0:
        for gradient in gradients:
            scale_gradient(gradient, factor)
    torch.autograd.graph.increment_version([g for g in gradients if not g.is_inference()])
    wide = any(gradient.dtype in (torch.float64, torch.complex128) for gradient in gradients)
    device = gradients[0].device if gradients else None
    return torch.tensor(norm, dtype=torch.float64 if wide else torch.float32, device=device)
