"""A *tenant* is one user of a `BlockStore`: the process that embeds it, or a client of the service.

Each has its own order of accesses, so each gets its own forecast, slabs and queues.
"""

from collections import OrderedDict, deque
from typing import TYPE_CHECKING

from swapstore.aio import Geometry
from swapstore.store.blocks import Segment
from swapstore.store.forecast import Forecast
from swapstore.store.packing import Packer

if TYPE_CHECKING:
    from swapstore.store.updates import Update


class Tenant:
    def __init__(self, geometry: Geometry, capacity: int) -> None:
        self.forecast: Forecast[Segment] = Forecast(stay=capacity // 2)
        self.packer = Packer(geometry, capacity, self)
        self.hints: OrderedDict[Segment, None] = OrderedDict()
        self.updates: deque[Update] = deque()  # may still hold some that were started out of turn
        self.idle = 0  # others' accesses since its own last one, which age what it has in the pool
