"""DeepSpeed wraps the optimizer, and scripts reach into that wrapper. Ours has the same ways in."""

import weakref
from typing import Any

from torch.optim import Optimizer


def look_wrapped(optimizer: Optimizer) -> None:
    vars(optimizer).setdefault("optimizer", _Inner(optimizer))
    vars(optimizer).setdefault("parameter_offload", _NoHooks())


class _Inner:
    """The same optimizer, but without an `optimizer`, so that a loop that unwraps it ends."""

    def __init__(self, optimizer: Optimizer) -> None:
        vars(self)["_outer"] = weakref.ref(optimizer)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._outer())

    def __getattr__(self, name: str) -> Any:
        if name in ("optimizer", "_outer"):
            raise AttributeError(name)
        return getattr(self._outer(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._outer(), name, value)


class _NoHooks:
    """Trainers that generate remove ZeRO's hooks from the model, and then put them back."""

    forward_hooks = backward_hooks = ()

    @property
    def module(self) -> "_NoHooks":
        return self

    def _nothing(self, *args: object, **kwargs: object) -> tuple[()]:
        return ()

    named_parameters = ds_external_parameters = _register_deepspeed_module = _nothing
