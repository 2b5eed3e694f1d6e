"""What a paged tensor answers when asked for its storage or its address.

Libraries ask for addresses to find out which tensors share memory, and kernels ask in order to use
them. An `Address` serves the first and, not being a number, can never reach the second.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

import torch

from swapstore.errors import SwapError
from swapstore.paging.locations import Resident
from swapstore.paging.storage import PagedStorage

# Where this is set, `Tensor.data_ptr()` gives an `Address` too, instead of raising.
only_comparing: ContextVar[bool] = ContextVar("only_comparing", default=False)
# So it does for these modules, which ask only to find out whether two weights are tied.
COMPARING_MODULES = {"peft.tuners.tuners_utils"}


# Inside an `autograd.Function`, this makes a tensor resident when its address is asked for.
on_pointer: ContextVar[Callable[[Any], None] | None] = ContextVar("on_pointer", default=None)


def no_memory(name: str, purpose: str) -> SwapError:
    return SwapError(
        f"{name} is paged, so it has no fixed memory for {purpose}. "
        "Do this inside `with swapstore.resident(tensor_or_module):`."
    )


@dataclass(frozen=True, order=True)
class Address:
    storage_id: int
    offset: int
    name: str = field(compare=False)

    def __add__(self, nbytes: int) -> Self:
        return replace(self, offset=self.offset + nbytes)

    def __index__(self) -> NoReturn:
        raise no_memory(self.name, "a raw pointer")


def address_of(storage: PagedStorage) -> Any:
    """The storage's `Address`, or inside `resident` its real one."""
    if isinstance(storage.location, Resident):
        return storage.location.memory.data_ptr()
    return Address(id(storage), 0, storage.name)


class OpaqueStorage(torch.UntypedStorage):
    """A storage with only a size and an identity. torch's methods would follow its null pointer."""

    paged: PagedStorage

    def data_ptr(self) -> Any:
        return address_of(self.paged)

    def __repr__(self) -> str:
        return f"[paged storage of {self.paged.name}, {self.nbytes()} bytes]"

    __str__ = __repr__


class OpaqueTypedStorage(torch.TypedStorage):
    """The same for the older `Tensor.storage()`."""

    paged: PagedStorage

    __repr__ = __str__ = OpaqueStorage.__repr__


def _refusing(method: str) -> Callable[..., NoReturn]:
    def refuse(storage: OpaqueStorage, *args: object, **kwargs: object) -> NoReturn:
        raise SwapError(
            f"{storage.paged.name} is paged, so its storage holds no bytes for `{method}`. "
            "Use the tensor's own methods, or the storage of its `.clone()`."
        )

    return refuse


_NEED_BYTES = (
    "__getitem__ __setitem__ __iter__ __reduce__ __copy__ __deepcopy__ "
    "_to byteswap clone copy_ fill_ pin_memory resize_ share_memory_ tolist"
)
for _method in _NEED_BYTES.split():
    setattr(OpaqueStorage, _method, _refusing(_method))
    setattr(OpaqueTypedStorage, _method, _refusing(_method))
