"""A tensor with its true shape and dtype, whose bytes are a block in a store.

Operations reach it through `__torch_dispatch__` (see `ops`). This module covers what never goes
through the dispatcher: `.data`, pickling, copying, printing and raw pointers.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn, TypeGuard

import torch
from torch import Tensor
from torch.nn import Parameter

from swapstore import internals
from swapstore.errors import SwapError
from swapstore.paging.device import is_supported
from swapstore.paging.layouts import (
    CPU,
    byte_range,
    bytes_at,
    is_dense,
    new_bytes,
    span_bytes,
    view_on,
    with_lazy_signs,
)
from swapstore.paging.locations import Resident
from swapstore.paging.ops.addresses import (
    COMPARING_MODULES,
    OpaqueStorage,
    OpaqueTypedStorage,
    address_of,
    no_memory,
    on_pointer,
    only_comparing,
)
from swapstore.paging.storage import PagedStorage

OWN_ATTRIBUTES = ("_storage", "_is_param", "_grad_is_users")


class PagedTensor(Tensor):
    _storage: PagedStorage
    _ordinary_class: ClassVar[type[Tensor]] = Parameter
    _grad_is_users = False  # an ordinary tensor that the user put there, and may hold views of

    @classmethod
    @internals.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        import swapstore.paging.ops.dispatch as ops  # here, since it builds on this module

        return ops.dispatch(operator, args, kwargs or {})

    # Having one would slow every call, and turn off the fast paths of torch's attention layers.
    __torch_function__ = internals.no_torch_function

    @property
    def _is_param(self) -> bool:
        """How `isinstance(self, Parameter)` works for a subclass; `Parameter(self)` sets it."""
        return bool(self.__dict__.get("_is_param"))

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        self.__dict__["_is_param"] = value
        if self.is_leaf:  # `DTensor.to_local` also marks a view of a parameter
            self._page_gradients()

    def _page_gradients(self) -> None:
        from swapstore.paging.gradients import page_gradients  # which builds on this module

        page_gradients(self)

    def _set_grad(self, gradient: Tensor | None) -> None:
        internals.base_grad.__set__(self, gradient)
        if gradient is not None or self._grad_is_users:
            self._grad_is_users = gradient is not None and not is_paged(gradient)

    grad = property(internals.base_grad.__get__, _set_grad, internals.base_grad.__delete__)
    _grad = grad

    def _set_data(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        if not is_paged(value):
            if internals.is_lazy_zero(value):
                value = torch.zeros_like(value)
            if not can_be_paged(value):
                raise SwapError(
                    f"The data of {self._storage.name} can only be a dense tensor with "
                    "memory, because it is paged. Call swapstore.materialize on the model first."
                )
            storage = self._storage.derive(span_bytes(value), "", "weights", device=value.device)
            storage.block.rename(self._storage.name)
            storage.alias_memory(bytes_at(value, storage.nbytes))
            value = alias_like(storage, value)
        internals.base_data.__set__(self, value)
        self._storage = value._storage
        self.__class__ = paged_class(self._storage, self._ordinary_class)
        if self._is_param:
            self._page_gradients()

    data = property(internals.base_data.__get__, _set_data)

    def data_ptr(self) -> int:
        caller = sys._getframe(1).f_globals.get("__name__")
        if not (is_resident(self) or only_comparing.get() or caller in COMPARING_MODULES):
            if not (make_resident := on_pointer.get()):
                raise no_memory(self._storage.name, "a raw pointer")
            make_resident(self)
        return address_of(self._storage) + byte_range(self)[0]  # type: ignore[no-any-return]

    const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        storage: Any = super().untyped_storage()
        storage.__class__, storage.paged = OpaqueStorage, self._storage
        return storage  # type: ignore[no-any-return]

    def storage(self) -> Any:
        storage: Any = super().storage()  # type: ignore[no-untyped-call]
        storage.__class__, storage.paged = OpaqueTypedStorage, self._storage
        return storage

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._in_residence("DLPack").__dlpack__(*args, **kwargs)

    def _in_residence(self, purpose: str) -> Tensor:
        if not isinstance(location := self._storage.location, Resident):
            raise no_memory(self._storage.name, purpose)
        return view_on(location.memory, self).requires_grad_(self.requires_grad)

    def share_memory_(self) -> NoReturn:
        raise SwapError(
            f"{self._storage.name} is paged, and cannot be shared with other processes. "
            "Share a clone, or call swapstore.materialize on the model."
        )

    def numpy(self, *, force: bool = False) -> Any:
        """Outside `resident`, a read-only copy: edits to it could not reach the tensor."""
        if is_resident(self):
            return self._in_residence("an array").numpy(force=force)
        if not (self.is_cpu or force):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use .cpu().")
        array = ordinary_copy(self).requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def apply_(self, function: Callable[..., Any]) -> Tensor:
        """torch's own goes round the dispatcher, and would follow the null pointer."""
        self.data.copy_(ordinary_copy(self).requires_grad_(self.requires_grad).apply_(function))
        return self

    # `torch.tensor([a, b])` calls these with dispatch turned off.
    def __float__(self) -> float:
        return float(ordinary_copy(self))

    def __index__(self) -> int:
        return ordinary_copy(self).__index__()

    def tolist(self) -> Any:
        return ordinary_copy(self).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        text = repr(self._as_ordinary(_printed_part(self)))
        if self.grad_fn is None:
            return text
        return text.replace("requires_grad=True", f"grad_fn=<{type(self.grad_fn).__name__}>")

    def __format__(self, spec: str) -> str:
        if self.dim():
            return object.__format__(self, spec)
        return format(self._as_ordinary(ordinary_copy(self)), spec)

    def __copy__(self) -> PagedTensor:
        twin = self.detach().requires_grad_(self.requires_grad)
        assert is_paged(twin)
        twin.__dict__.update(self.__dict__)
        if self._is_param:
            twin._page_gradients()
        return twin

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # type: ignore[no-any-return,no-untyped-call]
        # As in torch, copies of parameters share nothing, and those of other views do.
        key = id(self) if self._is_param else id(self._storage)
        if ("storage", key) not in memo:
            memo["storage", key] = self._storage, self._storage.duplicate()
        twin = alias_like(memo["storage", key][1], self, int(self.storage_offset()))
        twin.requires_grad_(self.requires_grad)
        if self._is_param:
            twin.__class__ = type(self)
            twin._is_param = True
            if self._ordinary_class.__deepcopy__ is not Parameter.__deepcopy__:
                memo[id(self)] = twin  # its attributes may lead back to it
                twin.__dict__.update(copy.deepcopy(user_attributes(self), memo))
        else:
            twin.__dict__.update(copy.deepcopy(user_attributes(self), memo))
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as an ordinary tensor. Views share one storage in the file, as usual."""
        tensor = self._as_ordinary(view_on(self._storage.shared_copy(), self))
        tensor.__dict__.update(user_attributes(self))
        return tensor.__reduce_ex__(protocol)

    def _as_ordinary(self, values: Tensor) -> Tensor:
        if self._is_param:
            values = internals.retype(self._ordinary_class, values)
        return values.requires_grad_(self.requires_grad)


class TiledTensor(PagedTensor):
    """A paged tensor that is too large for the pool. Its layers are tiled above autograd."""

    @classmethod
    @internals.never_compiled
    def __torch_function__(
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        from swapstore.paging.ops.tiled.layers import torch_function  # which builds on this module

        return torch_function(function, types, args, kwargs or {})


def is_paged(tensor: object) -> TypeGuard[PagedTensor]:
    return isinstance(tensor, PagedTensor)


def is_resident(tensor: object) -> bool:
    return is_paged(tensor) and isinstance(tensor._storage.location, Resident)


def user_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in OWN_ATTRIBUTES}


def can_be_paged(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor whose values can be copied from its address."""
    return (
        tensor.layout == torch.strided
        and (tensor.is_cpu or is_supported(tensor.device))
        and type(tensor).__torch_dispatch__ is internals.no_torch_dispatch
        and not (tensor.is_quantized or tensor.is_nested or torch.nn.parameter.is_lazy(tensor))
        and internals.has_own_memory(tensor)
    )


def paged_class(storage: PagedStorage, ordinary: type[Tensor] = Parameter) -> type[PagedTensor]:
    base = TiledTensor if storage.oversize else PagedTensor
    return base if ordinary in (Parameter, Tensor) else _mixed_class(base, ordinary)


@functools.cache
def _mixed_class(base: type[PagedTensor], ordinary: type[Tensor]) -> type[PagedTensor]:
    """For another subclass of Parameter. It keeps the name, by which peft knows quantized ones."""
    return type(ordinary.__name__, (base, ordinary), {"_ordinary_class": ordinary})


def alias(
    storage: PagedStorage,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int = 0,
) -> PagedTensor:
    cls = TiledTensor if storage.oversize else PagedTensor
    size, device = storage.nbytes, storage.device
    tensor = internals.make_wrapper(cls, dtype, shape, strides, offset, size, device)
    tensor._storage = storage
    return tensor


def alias_like(storage: PagedStorage, like: Tensor, offset: int = 0) -> PagedTensor:
    return with_lazy_signs(alias(storage, like.dtype, like.shape, like.stride(), offset), like)  # type: ignore[return-value]


def covers_storage(tensor: PagedTensor) -> bool:
    return tensor.nbytes == tensor._storage.nbytes and is_dense(tensor)


def page_copy(tensor: Tensor, storage: PagedStorage) -> PagedTensor:
    """Copies an ordinary tensor into a new storage of `span_bytes(tensor)`."""
    storage.write(0, storage.nbytes, tensor)
    return alias_like(storage, tensor)


def ordinary_copy(tensor: PagedTensor, device: torch.device = CPU) -> Tensor:
    """With the same strides, and no history."""
    first, end = byte_range(tensor)
    memory = new_bytes(end - first, device)
    tensor._storage.read(first, end, memory)
    return view_on(memory, tensor, first)


def _printed_part(tensor: PagedTensor) -> Tensor:
    """A copy of the rows that printing shows, with enough between them to print the same."""
    options = internals.print_options
    edge = options.edgeitems
    if not tensor.dim() or tensor.numel() <= options.threshold or not 0 < 2 * edge < len(tensor):
        return ordinary_copy(tensor, tensor.device)
    count = max(2 * edge, int(options.threshold) // tensor[0].numel()) + 1
    shown = torch.empty(count, *tensor.shape[1:], dtype=tensor.dtype, device=tensor.device)
    for rows in (slice(edge), slice(-edge, None)):
        shown[rows] = tensor.detach()[rows]
    return shown
