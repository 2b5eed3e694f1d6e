"""How much of the device a tier keeps for later. It changes speed, and never results.

torch keeps the memory that it has once needed. So what is still free after a step is what the
step's activations did not need, and the tier can have it.
"""

from swapstore.paging.device.backend import Backend

_MARGIN = 16  # one part in this many of the device is left free


class Limit:
    def __init__(self, backend: Backend, budget: int, is_default: bool) -> None:
        self.nbytes = self._ceiling = budget
        self.most_held = 0  # by the tier, since the device last ran out
        self._backend = backend
        self.is_provisional = is_default
        self._has_run_out = False

    @property
    def is_cut(self) -> bool:
        return self.nbytes < self._ceiling

    def cut(self, held_before: int, held_now: int) -> None:
        """After the device has run out, and the tier has been emptied."""
        if held_now < held_before:
            self.nbytes = min(self.nbytes, held_before // 2)
        self.most_held, self._has_run_out = held_now, True
        self._backend.empty_cache()  # so that what is taken from now on is what is needed

    def grow(self, has_stepped: bool) -> None:
        """Takes back what has proved to be spare. The first step also settles a default."""
        settles = has_stepped and self.is_provisional and self.most_held
        if not (settles or self.is_cut):
            return
        _, free, total = self._backend.memory()
        room = self.most_held + free
        if settles:
            self.is_provisional = False
            if not self._has_run_out:  # a script may have emptied torch's cache since the peak
                room = min(room, self.most_held + total - self._backend.peak_allocated())
            # A later batch may be longer, so leave the activations as much again.
            self._ceiling = max(self._ceiling, room // 2, room - (total - room) - total // _MARGIN)
        self.nbytes = max(self.nbytes, min(self._ceiling, room - total // _MARGIN))
