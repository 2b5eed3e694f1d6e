"""A paged parameter's gradient, from autograd to the optimizer.

1. It is paged as soon as it is accumulated, and its norm is noted while it is in the cache.
2. `scale_gradient` undoes a loss scale, averages or clips it. That only leaves a *pending factor*
   on the gradient itself, which any reader sees applied. Nothing else keeps such a factor.
3. An optimizer takes the factor with `split_factors`, and applies it in fp32 in its own pass.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from swapstore import internals
from swapstore.paging.layouts import is_dense, span_bytes
from swapstore.paging.leasing import can_lease
from swapstore.paging.locations import IN_BLOCK, Scaled, taking_factor, transition
from swapstore.paging.norms import FORMATS, Squares, square_sum, start_square_sum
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
    covers_storage,
    is_paged,
    page_copy,
)

_UNROUNDED = "_unrounded"  # on an ordinary gradient: its earlier values, and the factor since


_more_to_come: ContextVar[Callable[[], bool]] = ContextVar("more_to_come", default=bool)


@contextlib.contextmanager
def with_more_to_come(test: Callable[[], bool]) -> Iterator[None]:
    """While `test()` holds, another micro-batch is about to add to each gradient that this thread
    makes, so its norm and its download can wait."""
    token = _more_to_come.set(test)
    try:
        yield
    finally:
        _more_to_come.reset(token)


@contextlib.contextmanager
def watching_gradients(notice: Callable[[], None]) -> Iterator[None]:
    """Meanwhile any thread calls `notice` before it gets or sets any parameter's `grad`."""

    def noticing(access: Any) -> Any:
        def notice_first(*args: Any) -> Any:
            notice()
            return access(*args)

        return notice_first

    with contextlib.ExitStack() as stack:
        for cls in (PagedTensor, torch.nn.Parameter):
            plain: Any = cls.grad
            undo = (setattr, cls, "grad", plain) if "grad" in vars(cls) else (delattr, cls, "grad")
            stack.callback(*undo)
            accessors = map(noticing, (plain.__get__, plain.__set__, plain.__delete__))
            cls.grad = property(*accessors)
        yield


def gradient_dtype(tensor: Tensor) -> torch.dtype:
    """What autograd casts the tensor's gradient to. Only a leaf has a `grad_dtype`."""
    return (tensor.grad_dtype if tensor.is_leaf else None) or tensor.dtype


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
        if gradient._storage.tier:
            _write_back(gradient)
        elif not (gradient._storage.oversize or _more_to_come.get()()):
            square_sum(gradient)
    elif can_be_paged(gradient) and gradient is whole:
        internals.base_grad.__set__(parameter, paged_gradient(weight, gradient))
    elif can_be_paged(gradient):
        set_local(whole, paged_gradient(weight, gradient))


def paged_gradient(parameter: PagedTensor, gradient: Tensor) -> PagedTensor:
    if not (padding := padded_count(parameter) - parameter.numel()):
        return _paged_gradient(parameter, gradient)
    paged = _paged_gradient(parameter, torch.nn.functional.pad(gradient.reshape(-1), (0, padding)))
    return without_padding(paged._storage, gradient.dtype, parameter)


def _paged_gradient(parameter: PagedTensor, gradient: Tensor) -> PagedTensor:
    storage = parameter._storage.derive(span_bytes(gradient), "the gradient of", "gradients", True)
    if storage.tier and is_dense(gradient) and can_lease([alias_like(storage, gradient)]):
        with torch.no_grad():
            paged = alias_like(storage, gradient)
            paged.copy_(gradient)
        _write_back(paged)
        return paged
    if gradient.dtype not in FORMATS or gradient.nbytes != storage.nbytes or storage.tier:
        return page_copy(gradient, storage)
    squares = Squares(gradient.dtype)
    storage.write(0, storage.nbytes, gradient, inspect=squares.kernel_for(storage.nbytes))
    storage.square_sum = gradient.dtype, squares.total()
    return alias_like(storage, gradient)


def _write_back(gradient: PagedTensor) -> None:
    """Has the device work out the norm, and starts the copy to the pool. Neither is waited for."""
    storage = gradient._storage
    assert storage.tier
    if storage.slot.written and storage.location is IN_BLOCK and not _more_to_come.get()():
        start_square_sum(gradient)
        storage.tier.write_back(storage)


def scale_gradient(gradient: Tensor, factor: float, exactly: bool = False) -> None:
    """Multiplies in place. A 16-bit gradient is rounded when it is read, or at once if it is not
    paged. With `exactly` it then keeps a copy of its values for `split_factors`."""
    gradient = with_padding(local_of(gradient))
    if is_paged(gradient):
        whole = covers_storage(gradient) and gradient.dtype in FORMATS
        if not (whole and gradient._storage.defer_scale(factor, gradient.dtype, exactly)):
            gradient.detach().mul_(factor)
    elif not internals.is_lazy_zero(gradient):
        if exactly and gradient.itemsize == 2:
            values, earlier = _unrounded(gradient)
            vars(gradient)[_UNROUNDED] = values.detach().clone(), (factor := factor * earlier)
            internals.stored_values(gradient.detach()).copy_(
                internals.stored_values(values.detach())
            )
        gradient.detach().mul_(factor)


@contextlib.contextmanager
def split_factors(gradients: Iterable[Tensor]) -> Iterator[list[tuple[Tensor, float]]]:
    """Gives each gradient's local part as values that have yet to be multiplied, and their factor.
    Only read those, and only inside this context."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(transition)
        factors: dict[int, float] = {}
        pairs: list[tuple[Tensor, float]] = []
        for gradient in map(local_of, gradients):
            if is_paged(gradient) and gradient._storage.unrounded:
                gradient._storage.defer_scale(1, gradient.dtype, exactly=True)
            if is_paged(gradient) and isinstance((storage := gradient._storage).location, Scaled):
                if id(storage) not in factors:
                    taken = taking_factor(storage, gradient.dtype)
                    factors[id(storage)] = stack.enter_context(taken)
                pairs.append((gradient, factors[id(storage)]))
            else:
                pairs.append(_unrounded(gradient))
        yield pairs


def _unrounded(gradient: Tensor) -> tuple[Tensor, float]:
    """What `scale_gradient` kept, unless the gradient has been edited since."""
    values, factor = vars(gradient).get(_UNROUNDED, (gradient, 1.0))
    if values is gradient or (values.layout, values.device) != (gradient.layout, gradient.device):
        return gradient, 1.0
    pair = [internals.stored_values(tensor) for tensor in (values * factor, gradient)]
    return (values, factor) if torch.equal(*pair) else (gradient, 1.0)
