"""The arithmetic of `swapstore plan`, for AdamW. docs/sizing.md explains it."""

from dataclasses import dataclass
from typing import NamedTuple

from swapstore.aio.files import MIN_ALIGNMENT
from swapstore.cli.outline import Outline
from swapstore.kernels.rules import AdamRule
from swapstore.sizes import KIB, MIB, round_up
from swapstore.store.budget import (
    DEFAULT_QUEUE_DEPTH,
    choose_geometry,
    prefetch_window,
    with_staging,
)

_RULES = {"fp32": AdamRule("float32"), "bf16": AdamRule("bfloat16"), "fp16": AdamRule("float16")}
# Bytes a parameter: of a weight or a gradient, and of the optimizer's state.
_WIDTHS = {
    precision: (rule.arrays[0].width, sum(array.width / array.block for array in rule.arrays[2:]))
    for precision, rule in _RULES.items()
}
_LEAST_BUDGET = 64 * MIB  # for a few tiles and their staging
_HEAP = 128 * MIB
_PER_TENSOR = 64 * KIB


@dataclass(frozen=True)
class Job:
    model: Outline
    precision: str
    lora_rank: int
    ranks: int
    drives: int
    batch: int
    sequence: int
    accumulation: int
    checkpointing: bool
    fp32_gradients: bool = False

    @property
    def trained(self) -> int:
        return self.lora_rank * self.model.linear_edges or self.model.parameters

    @property
    def gradient_width(self) -> int:
        """That of the model's own weights. Adapters are always in fp32."""
        is_wide = self.fp32_gradients and not self.lora_rank
        return _WIDTHS["fp32" if is_wide else self.precision][0]


class _Kind(NamedTuple):
    """Some of the state, and how often a step reads and writes it if it is not in the pool."""

    nbytes: float
    reads: float
    writes: float


class Traffic(NamedTuple):
    disk: int
    read: int
    written: int


def state_bytes(job: Job) -> int:
    return round(sum(kind.nbytes for kind in _kinds(job)))


def traffic(job: Job, budget: int) -> Traffic:
    """A step's traffic over all ranks, each with that budget. The costliest bytes stay in RAM."""
    geometry = choose_geometry(budget, MIN_ALIGNMENT, job.drives, None, DEFAULT_QUEUE_DEPTH)
    capacity = budget - geometry.staging_bytes
    if state_bytes(job) <= capacity * job.ranks:
        return Traffic(0, 0, 0)
    room = (capacity - prefetch_window(capacity, job.drives) / 2) * job.ranks
    # Fitted to real runs: of what the pool holds, this much never gets a place on disk.
    spared = 0 if job.lora_rank else room * (0.3 + 0.5 * room / state_bytes(job))
    disk = state_bytes(job) - spared
    read = written = 0.0
    for kind in sorted(_kinds(job), key=lambda kind: -(kind.reads + kind.writes)):
        swapped, room = max(0, kind.nbytes - room), max(0, room - kind.nbytes)
        read, written = read + swapped * kind.reads, written + swapped * kind.writes
    return Traffic(round(disk), round(read), round(written))


def smallest_budget(job: Job) -> int:
    whole = 2 * job.model.largest_untiled * job.gradient_width // job.ranks
    return max(_LEAST_BUDGET, round_up(with_staging(whole), MIB))


def recommended_budget(job: Job, available: int) -> int:
    """All of a rank's state if half of the spare RAM holds that; and never so little that the
    largest weight leaves no room to fetch ahead."""
    everything = with_staging(state_bytes(job) // job.ranks) + _LEAST_BUDGET
    spare = available // job.ranks - outside_pool(job)
    ahead = 8 * job.model.largest * _WIDTHS[job.precision][0] // job.ranks
    return round_up(max(smallest_budget(job), min(everything, max(ahead, spare // 2))), MIB)


def outside_pool(job: Job) -> int:
    """A rank's other RAM: fresh gradients, the heap's slack, bookkeeping and gathered weights."""
    model, width = job.model, job.gradient_width
    gathered = 2 * (model.largest + model.parameters // model.layers) * (job.ranks > 1)
    return _HEAP + _PER_TENSOR * model.tensors + 2 * width * (model.largest + gathered)


def activations(job: Job) -> int:
    """The bytes of a rank's activations, with attention that does not keep its scores."""
    model, width = job.model, _WIDTHS[job.precision][0]
    layer = 14 * model.hidden + 4 * model.intermediate
    kept = model.layers * model.hidden + layer if job.checkpointing else model.layers * layer
    return job.batch * job.sequence * (width * kept + 12 * model.vocabulary)


def _kinds(job: Job) -> list[_Kind]:
    model, passes = job.model, job.accumulation
    width = _WIDTHS[job.precision][0]
    trained_width, state = _WIDTHS["fp32" if job.lora_rank else job.precision]
    # The update reads a weight and leaves it for the first forward pass.
    writes = 0 if job.lora_rank else 1
    kinds = [
        _Kind((model.parameters - model.looked_up) * width, 2 * passes, writes),
        _Kind(model.looked_up * width, passes, writes),
        _Kind(job.trained * max(trained_width, job.gradient_width), passes, passes),
        _Kind(job.trained * state, 1, 1),
    ]
    return kinds + [_Kind(job.trained * trained_width, 2 * passes, 1)] * bool(job.lora_rank)
