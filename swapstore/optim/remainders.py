"""Keeps the remainders of 16-bit weights' masters true when users edit the weights."""

import torch
from torch import Tensor

from swapstore.kernels.arrays import MASTERS
from swapstore.optim.state import FINGERPRINT, State, new_state
from swapstore.paging import Snapshot, is_paged
from swapstore.paging.norms import host_square_sum
from swapstore.paging.shards import is_sharded, local_of

_REMAINDER = MASTERS["bfloat16"].name


class Remainders:
    """Watches one optimizer's weights for edits. Each method takes a parameter's state."""

    def __init__(self) -> None:
        self._last_written: dict[Tensor, _LastWritten] = {}

    def watch(self, parameter: Tensor, state: State) -> None:
        fingerprint = state.pop(FINGERPRINT, None)
        if parameter.itemsize == 2 and _REMAINDER in state:
            self._last_written[parameter] = _LastWritten(local_of(parameter), fingerprint)

    def void_edited(self, parameter: Tensor, state: State) -> None:
        """Zeroes the remainders of edited elements, and stops watching: an update follows."""
        if edits := self._edits_of(parameter, state):
            edits.void_edited(local_of(parameter), local_of(state[_REMAINDER]))
        if self._last_written:
            self._last_written.pop(parameter, None)

    def standalone(self, parameter: Tensor, state: State) -> State:
        """The state with edits accounted for. `state` stays as it is: an edit may be undone."""
        if parameter not in self._last_written or _REMAINDER not in state:
            return state
        with torch.no_grad():
            remainder = state[_REMAINDER]
            if edits := self._edits_of(parameter, state):
                remainder = new_state(parameter, _REMAINDER, remainder.dtype).copy_(remainder)
                edits.void_edited(local_of(parameter), local_of(remainder))
            if is_sharded(parameter):  # a fingerprint would hold for one rank only
                return state | {_REMAINDER: remainder}
            return state | {_REMAINDER: remainder, FINGERPRINT: _fingerprint_of(parameter)}

    def _edits_of(self, parameter: Tensor, state: State) -> "_LastWritten | None":
        last_written = self._last_written.get(parameter) if self._last_written else None
        remainder = state.get(_REMAINDER)
        if last_written is None or remainder is None or remainder.shape != parameter.shape:
            return None
        return last_written if last_written.may_be_edited(local_of(parameter)) else None


def _fingerprint_of(parameter: Tensor) -> float:
    """The sum of its squares, taken on the host: a device would round it differently."""
    return host_square_sum(parameter if is_paged(parameter) else parameter.cpu())


class _LastWritten:
    """A weight as its update left it. Where it has been edited since, its remainder is void.
    Elsewhere it must stay, or a `clamp_` after every step would erase all updates smaller than
    16 bits can show.

    A loaded remainder comes with its weight's `fingerprint`, since the model may be loaded after
    the optimizer, and that is no edit.
    """

    def __init__(self, parameter: Tensor, fingerprint: float | None = None) -> None:
        self._fingerprint = fingerprint
        self._snapshot = Snapshot(parameter)

    def may_be_edited(self, parameter: Tensor) -> bool:
        if self._snapshot.is_surely(parameter):
            return False
        return self._fingerprint is None or self._fingerprint != _fingerprint_of(parameter)

    def void_edited(self, parameter: Tensor, remainder: Tensor) -> None:
        values = self._snapshot.values()
        if parameter.shape == values.shape and parameter.dtype == values.dtype:
            values = values.to(parameter.device)
            edited = parameter.detach().view(torch.int16) != values.view(torch.int16)
            remainder.masked_fill_(edited, 0)
        else:
            remainder.zero_()
