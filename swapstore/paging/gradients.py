"""Pages each gradient as soon as it is accumulated, noting its norm while it is in the cache."""

import torch
from torch import Tensor

from swapstore.paging import internals
from swapstore.paging.layouts import is_dense, span_bytes
from swapstore.paging.norms import FORMATS, Squares, square_sum, start_square_sum
from swapstore.paging.operands import can_lease
from swapstore.paging.shards import (
    local_of,
    padded_count,
    set_local,
    with_padding,
    without_padding,
)
from swapstore.paging.tensor import (
    PagedTensor,
    alias_like,
    can_be_paged,
    covers_backing,
    is_paged,
    page_copy,
)


def page_gradients(parameter: Tensor) -> None:
    differentiable = parameter.is_floating_point() or parameter.is_complex()
    if not differentiable or _page_gradient in internals.accumulate_hooks(parameter).values():
        return
    # A frozen parameter cannot take a hook, but it keeps one, ready for when it is unfrozen.
    requires_grad = parameter.requires_grad
    with torch.inference_mode(parameter.is_inference()):
        parameter.requires_grad = True
        parameter.register_post_accumulate_grad_hook(_page_gradient)
        parameter.requires_grad = requires_grad
    # Ours goes first, so that the user's hooks see the gradient that stays.
    hooks = internals.accumulate_hooks(parameter)
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)


def stop_paging_gradients(parameter: Tensor) -> None:
    hooks = internals.accumulate_hooks(parameter)
    for key in [key for key, hook in hooks.items() if hook is _page_gradient]:
        del hooks[key]


@internals.never_compiled
def _page_gradient(parameter: Tensor) -> None:
    weight, whole = local_of(parameter), parameter.grad
    # One with a history of its own (create_graph=True) has to stay in the graph.
    if whole is None or whole.requires_grad or not is_paged(weight) or weight._grad_is_users:
        return
    if is_paged(gradient := with_padding(local_of(whole))):
        if gradient._backing.tier:
            _send_home(gradient)
        elif not gradient._backing.oversize:
            square_sum(gradient)
    elif can_be_paged(gradient) and gradient is whole:
        internals.base_grad.__set__(parameter, paged_gradient(weight, gradient))
    elif can_be_paged(gradient):
        set_local(whole, paged_gradient(weight, gradient))


def paged_gradient(parameter: PagedTensor, gradient: Tensor) -> PagedTensor:
    if not (padding := padded_count(parameter) - parameter.numel()):
        return _paged_gradient(parameter, gradient)
    paged = _paged_gradient(parameter, torch.nn.functional.pad(gradient.reshape(-1), (0, padding)))
    return without_padding(paged._backing, gradient.dtype, parameter)


def _paged_gradient(parameter: PagedTensor, gradient: Tensor) -> PagedTensor:
    backing = parameter._backing.derive(span_bytes(gradient), "the gradient of", "gradients", True)
    if backing.tier and is_dense(gradient) and can_lease([alias_like(backing, gradient)]):
        with torch.no_grad():
            paged = alias_like(backing, gradient)
            paged.copy_(gradient)
        _send_home(paged)
        return paged
    if gradient.dtype not in FORMATS or gradient.nbytes != backing.nbytes or backing.tier:
        return page_copy(gradient, backing)
    squares = Squares(gradient.dtype)
    backing.write(0, backing.nbytes, gradient, inspect=squares.kernel_for(backing.nbytes))
    backing.square_sum = gradient.dtype, squares.total()
    return alias_like(backing, gradient)


def _send_home(gradient: PagedTensor) -> None:
    """Has the card work out the norm, and starts the copy to the pool. Neither is waited for."""
    backing = gradient._backing
    assert backing.tier
    if backing.slot.written and not backing.is_unsettled:
        start_square_sum(gradient)
        backing.tier.send_home(backing)


def scale_gradient(gradient: Tensor, factor: float) -> None:
    """Multiplies in place. For a paged gradient this only leaves a note that readers honour."""
    gradient = with_padding(local_of(gradient))
    if is_paged(gradient) and covers_backing(gradient) and gradient.dtype in FORMATS:  # noqa: SIM102
        if gradient._backing.defer_scale(factor, gradient.dtype):
            return
    if not internals.is_lazy_zero(gradient):
        gradient.detach().mul_(factor)


PagedTensor._page_gradients = page_gradients
