"""Clipping by the global norm, from sums that were noted as the gradients were paged."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from swapstore.errors import ConfigError
from swapstore.optim.in_backward import applied_squares, check_no_clipping, squares_of
from swapstore.paging.gradients import scale_gradient
from swapstore.patching import Function, Patch


def global_norm(parameters: Sequence[Tensor]) -> float:
    """Of their gradients, including those that backward has already applied. It is the same on all
    ranks, each of which has to ask for it if any is sharded."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    shares = squares_of(gradients) + applied_squares(parameters)
    by_groups: dict[tuple[Any, ...], list[float]] = {}
    for share in shares:
        by_groups.setdefault(share.groups, []).append(share.total)
    totals = [_across(groups, _total(sums), shares[0].device) for groups, sums in by_groups.items()]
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
    if applied_squares(parameters):
        check_no_clipping(max_norm, "clip_grad_norm_'s max_norm")
    norm = global_norm(parameters)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(f"The gradients' norm is non-finite ({norm}), so it cannot be clipped.")
    factor = clip_factor(norm, float(max_norm))
    if factor != 1.0:
        for gradient in gradients:
            scale_gradient(gradient, factor)
    torch.autograd.graph.increment_version([g for g in gradients if not g.is_inference()])
    wide = any(gradient.dtype in (torch.float64, torch.complex128) for gradient in gradients)
    device = gradients[0].device if gradients else None
    result = torch.tensor(norm, dtype=torch.float64 if wide else torch.float32, device="cpu")
    return result.to(device, non_blocking=True)


_ASKED = "_norm_arguments"  # on the norm that torch's `clip_grad_norm_` is about to clip by


def _noting_arguments(total_norm: Function) -> Function:
    def noted(
        tensors: Any,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        *args: Any,
        **kw: Any,
    ) -> Tensor:
        norm: Tensor = total_norm(tensors, norm_type, error_if_nonfinite, *args, **kw)
        vars(norm)[_ASKED] = float(norm_type), error_if_nonfinite
        return norm

    return noted


def _refusing_norm(clip: Function) -> Function:
    """torch would find no gradients, clip nothing, and report a norm of zero."""

    def checked(parameters: Any, max_norm: float, total_norm: Tensor, *args: Any, **kw: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if not applied_squares(parameters):
            return clip(parameters, max_norm, total_norm, *args, **kw)
        check_no_clipping(max_norm, "clip_grad_norm_'s max_norm")
        norm_type, error_if_nonfinite = vars(total_norm).get(_ASKED, (2.0, False))
        if norm_type != 2.0:
            raise ConfigError("With update_in_backward, only the gradients' 2-norm is known.")
        total_norm.copy_(clip_grad_norm_(parameters, math.inf, 2.0, error_if_nonfinite))
        return None

    return checked


def _refusing_value(clip: Function) -> Function:
    def checked(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if applied_squares(parameters):
            raise ConfigError(
                "clip_grad_value_ comes too late for update_in_backward, which has applied the "
                "gradients. Clamp them in a hook from `register_hook`, or turn the setting off."
            )
        return clip(parameters, *args, **kwargs)

    return checked


PATCH = Patch(
    "clipping with `update_in_backward`",
    "Wrappers on torch's clipping functions",
    "They would find no gradients, and silently do nothing.",
    when="From the first optimizer with that setting",
    module="torch.nn.utils",
    wraps={
        "clip_grad._get_total_norm": _noting_arguments,
        "clip_grad._clip_grads_with_norm_|clip_grads_with_norm_": _refusing_norm,
        "clip_grad.clip_grad_value_|clip_grad_value_": _refusing_value,
    },
)
