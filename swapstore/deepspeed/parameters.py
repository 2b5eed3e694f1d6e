"""The `ds_` attributes of parameters, by which scripts tell that they have to gather one."""

import enum
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from swapstore.paging import is_paged
from swapstore.paging.shards import is_sharded, local_of


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """A paged parameter can be used anywhere."""


unregister_external_parameter = register_external_parameter


class _Attribute:
    """Unlike a property, it gives way to a value that is set on the tensor."""

    def __init__(self, name: str, read: Callable[[Tensor], object], of_all: bool) -> None:
        self._name, self._read, self._of_all = name, read, of_all

    def __get__(self, tensor: Tensor | None, owner: type) -> Any:
        is_ours = isinstance(tensor, nn.Parameter) and (is_sharded(tensor) or is_paged(tensor))
        if tensor is not None and (is_ours or self._of_all):
            return self._read(tensor)
        raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")


def _status_of(parameter: Any) -> ZeroParamStatus:
    is_split = is_sharded(parameter) and not all(p.is_replicate() for p in parameter.placements)
    return ZeroParamStatus.NOT_AVAILABLE if is_split else ZeroParamStatus.AVAILABLE


def add_attributes() -> None:
    readers: dict[str, Callable[[Tensor], object]] = {
        "ds_id": id,
        "ds_shape": Tensor.size,
        "ds_numel": Tensor.numel,
        "ds_tensor": lambda parameter: local_of(parameter).detach().reshape(-1),
        "ds_active_sub_modules": lambda parameter: set(),
        # TRL asks any weight for it: one that FSDP has gathered, or one that autograd saved.
        "ds_status": _status_of,
    }
    for name, read in readers.items():
        setattr(Tensor, name, _Attribute(name, read, of_all=name == "ds_status"))
