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
from swapstore.paging.backing import Backing

# Where this is set, `Tensor.data_ptr()` gives an `Address` too, instead of raising.
only_comparing: ContextVar[bool] = ContextVar("only_comparing", default=False)
# So it does for these modules, which ask only to find out whether two weights are tied.
COMPARING_MODULES = {"peft.tuners.tuners_utils"}


def no_memory(name: str, purpose: str) -> SwapError:
    return SwapError(
        f"{name} is paged, so it has no fixed memory for {purpose}. "
        "Do this inside `with swapstore.resident(tensor_or_module):`."
    )


@dataclass(frozen=True, order=True)
class Address:
    backing_id: int
    offset: int
    name: str = field(compare=False)

    def __add__(self, nbytes: int) -> Self:
        return replace(self, offset=self.offset + nbytes)

    def __index__(self) -> NoReturn:
        raise no_memory(self.name, "a raw pointer")


def address_of(backing: Backing) -> Any:
    """A real one inside `resident`."""
    if backing.residents and backing.loan is not None:
        return backing.loan.data_ptr()
    return Address(id(backing), 0, backing.block.name)


class PagedStorage(torch.UntypedStorage):
    """Has a size and an identity. torch's own methods would follow its null pointer."""

    backing: Backing

    def data_ptr(self) -> Any:
        return address_of(self.backing)

    def __repr__(self) -> str:
        return f"[paged storage of {self.backing.block.name}, {self.nbytes()} bytes]"

    __str__ = __repr__


class PagedTypedStorage(torch.TypedStorage):
    """The same for the older `Tensor.storage()`."""

    backing: Backing

    __repr__ = __str__ = PagedStorage.__repr__


def _refusing(method: str) -> Callable[..., NoReturn]:
    def refuse(storage: PagedStorage, *args: object, **kwargs: object) -> NoReturn:
        raise SwapError(
            f"{storage.backing.block.name} is paged, so its storage holds no bytes for `{method}`. "
            "Use the tensor's own methods, or the storage of its `.clone()`."
        )

    return refuse


_NEED_BYTES = (
    "__getitem__ __setitem__ __iter__ __reduce__ __copy__ __deepcopy__ "
    "_to byteswap clone copy_ fill_ pin_memory resize_ share_memory_ tolist"
)
for _method in _NEED_BYTES.split():
    setattr(PagedStorage, _method, _refusing(_method))
    setattr(PagedTypedStorage, _method, _refusing(_method))
