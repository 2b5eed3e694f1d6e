"""When weights are read, by autograd's clock, for an optimizer that updates them in backward.

Autograd numbers each thread's nodes as it makes them. Backward may need a weight until it has
passed the weight's first read, whether or not that read sends it a gradient: it may have been of
`weight.detach()`, or inside a checkpoint.
"""

import threading
import warnings

from swapstore import internals
from swapstore.errors import SwapError

_MOST_READS = 256  # of one weight; a loop that only evaluates would never stop adding to them


class _Local(threading.local):
    def __init__(self) -> None:
        self.reads: dict[Watch, list[int]] = {}
        self.since = 0
        self.is_behind = False  # another thread may update weights that it expects as they were


local = _Local()


class Watch:
    """The reads of one storage."""

    __slots__ = ("is_updated", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_updated = False  # by a step that has not ended

    def note_read(self) -> None:
        if self.is_updated and (internals.in_backward() or local.is_behind):
            raise SwapError(
                f"update_in_backward has already updated {self.name}, and its old values are still "
                "needed, by another pass, a hook or a recomputation. Turn the setting off."
            )
        if self.is_updated:
            warnings.warn(
                "A weight is used between backward and step(), where update_in_backward has "
                "already updated it.",
                RuntimeWarning,
                stacklevel=1,  # one place, so that it is said once
            )
        times, now = local.reads.setdefault(self, []), internals.next_node_number()
        if len(times) < _MOST_READS and not (times and times[-1] == now):
            times.append(now)

    def first_read_after(self, node_number: int) -> int | None:
        """By this thread, as the number that the next node had then. None if it is not known."""
        times = local.reads.get(self, ()) if node_number >= local.since else ()
        return next((time for time in times if time > node_number), None)


def forget_reads() -> None:
    local.reads, local.since = {}, internals.next_node_number()
