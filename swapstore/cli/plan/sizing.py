"""The arithmetic of `swapstore plan`. docs/sizing.md explains it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from swapstore.aio.files import MIN_ALIGNMENT
from swapstore.cli.plan.outline import Outline
from swapstore.kernels.rules import AdamRule, MomentRule
from swapstore.sizes import KIB, MIB, round_up
from swapstore.store.budget import (
    DEFAULT_QUEUE_DEPTH,
    MOST_INTERLEAVED,
    SMALL_BYTES,
    choose_geometry,
    prefetch_window,
    with_staging,
)

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_PACKED_WIDTHS = {"nf4": 1 / 2 + 4 / 64, "int8": 1.0}  # with an fp32 scale for 64 elements
ADAM = AdamRule("float32")
LEAST_BUDGET = 64 * MIB  # for a few tiles and their staging
_HEAP = 128 * MIB
_PER_TENSOR = 64 * KIB
_UPDATING = 2 * MIB  # of the pool, for the gradients that backward is applying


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
    rule: MomentRule = ADAM  # in any dtype
    state_bits: int = 32
    update_in_backward: bool = False
    interleave: bool = False
    quantization: str | None = None
    is_inference: bool = False

    @property
    def weight_bytes(self) -> int:
        """Over all ranks, each of which has every packed weight."""
        packed = self.model.linear * bool(self.quantization)
        width = _PACKED_WIDTHS.get(self.quantization or "", 0) * self.ranks
        return round((self.model.parameters - packed) * self.width + packed * width)

    @property
    def in_place_bytes(self) -> int:
        """Those that can stay in the model's own files."""
        is_frozen = self.is_inference or self.lora_rank
        return self.weight_bytes * bool(is_frozen and self.quantization == self.model.quantization)

    @property
    def passes(self) -> int:
        """Over the weights, in a step."""
        return -(-self.accumulation // MOST_INTERLEAVED) if self.interleave else self.accumulation

    @property
    def trained(self) -> int:
        return self.lora_rank * self.model.linear_edges if self.lora_rank else self.model.parameters

    @property
    def width(self) -> int:
        """The bytes of one of the model's own weights."""
        return self.rule_in(self.precision, 32).arrays[0].width

    @property
    def gradient_width(self) -> int:
        """That of the model's own weights. Adapters are always in fp32."""
        is_wide = self.fp32_gradients and not self.lora_rank
        return self.rule_in("fp32" if is_wide else self.precision, 32).arrays[1].width

    def rule_in(self, precision: str, state_bits: int) -> MomentRule:
        return replace(self.rule, dtype=_DTYPES[precision]).in_bits(state_bits)


class _Kind(NamedTuple):
    """Some of the state, and how often a step reads and writes it if it is not in the pool."""

    nbytes: float
    reads: float
    writes: float
    is_state: bool = True  # and not activations


class Traffic(NamedTuple):
    disk: int
    read: int
    written: int


def state_bytes(job: Job) -> int:
    if job.is_inference:
        return job.weight_bytes
    return round(sum(kind.nbytes for kind in _kinds(job) if kind.is_state))


def traffic(job: Job, budget: int) -> Traffic:
    """A step's traffic over all ranks, each with that budget. The costliest bytes stay in RAM."""
    job, capacity = as_run(job, budget), _capacity(job, budget)
    if state_bytes(job) <= capacity * job.ranks:
        return Traffic(0, 0, 0)
    window = prefetch_window(capacity, job.drives)
    room = (capacity - window / 2) * job.ranks
    # Fitted to real runs: of what the pool holds, this much never gets a place on disk.
    spared = 0 if job.lora_rank else room * (0.3 + 0.5 * room / state_bytes(job))
    read = written = 0.0
    if not (job.lora_rank or _stored_passes(job)):
        # The pool then holds the last layers after forward and the first after backward. That
        # saves two reads, but a write only where those two overlap.
        room = max(0, capacity - window - _UPDATING) * job.ranks
        written = max(0, min(room, job.model.parameters * job.width - room))
        spared = 0.7 * (room - written)
    disk = state_bytes(job) - spared + waiting_bytes(job)
    for kind in sorted(_kinds(job), key=lambda kind: -(kind.reads + kind.writes)):
        swapped, room = max(0, kind.nbytes - room), max(0, room - kind.nbytes)
        read, written = read + swapped * kind.reads, written + swapped * kind.writes
    return Traffic(round(disk), round(read), round(written))


def token_traffic(job: Job, budget: int) -> int:
    """The bytes read for each new token of a batch, if all experts are equally popular."""
    model, capacity = job.model, _capacity(job, budget)
    if job.weight_bytes <= capacity:
        return 0
    room = capacity - prefetch_window(capacity, job.drives) / 2
    experts, table = model.experts * job.width, model.looked_up * job.width
    # Of an embedding that is larger than the pool, only the token's row is read.
    dense = job.weight_bytes - experts - (table if table > capacity else 0)
    used = _used_share(model, job.batch)
    return round(max(0, dense - room) + used * max(0, experts - max(0, room - dense)))


def working_bytes(job: Job) -> int:
    """A rank's activations, or its keys and values once the sequences have their full length."""
    tokens, model = job.batch * job.sequence, job.model
    if job.is_inference:
        return tokens * model.cached * job.width
    layer = replace(job, model=replace(model, layers=1, vocabulary=0), checkpointing=False)
    recomputed = _saved_bytes(layer) * job.checkpointing
    return _saved_bytes(job) + recomputed + 8 * tokens * model.vocabulary


def _capacity(job: Job, budget: int) -> int:
    geometry = choose_geometry(budget, MIN_ALIGNMENT, job.drives, None, DEFAULT_QUEUE_DEPTH)
    return budget - geometry.staging_bytes


def smallest_budget(job: Job) -> int:
    whole = 2 * job.model.largest_untiled * job.gradient_width // job.ranks
    return max(LEAST_BUDGET, round_up(with_staging(whole), MIB))


def bookkeeping(job: Job) -> int:
    """A rank's RAM for the heap's slack, and for keeping track of its tensors."""
    return _HEAP + _PER_TENSOR * job.model.tensors


def outside_pool(job: Job) -> int:
    """That, with fresh gradients and gathered weights."""
    model, width = job.model, job.gradient_width
    if job.is_inference:  # a quantized weight is unpacked for its product
        return bookkeeping(job) + width * model.largest * bool(job.quantization)
    gathered = 2 * (model.largest + model.parameters // model.layers) * (job.ranks > 1)
    return bookkeeping(job) + 2 * width * (model.largest + gathered)


def _saved_bytes(job: Job, least: int = 0) -> int:
    """What a micro-batch keeps for backward, in tensors of at least that size."""
    model, tokens = job.model, job.batch * job.sequence
    # Counts of tensors, and their bytes for a token. Attention does not keep its scores.
    layer = [(14, job.width * model.hidden), (4, job.width * model.intermediate)]
    if job.checkpointing:
        layer = [(1, job.width * model.hidden)]
    saved = [(model.layers * count, width) for count, width in layer]
    saved.append((1, 4 * model.vocabulary))  # the loss keeps its probabilities in fp32
    return sum(count * tokens * width for count, width in saved if tokens * width >= least)


def waiting_bytes(job: Job) -> int:
    """The activations that one group of interleaved micro-batches has in the store."""
    return -(-job.accumulation // job.passes) * _saved_bytes(job, SMALL_BYTES) * job.interleave


def as_run(job: Job, budget: int) -> Job:
    """Without interleaving where its activations cost more than the passes that it saves."""
    size = -(-job.accumulation // job.passes)
    refetched = job.weight_bytes + job.trained * job.gradient_width - _capacity(job, budget)
    pays = job.ranks == 1 and size > 1 and waiting_bytes(job) < refetched * (size - 1)
    return replace(job, interleave=pays)


def _kinds(job: Job) -> list[_Kind]:
    model, passes = job.model, job.passes
    precision, early = "fp32" if job.lora_rank else job.precision, job.update_in_backward
    rule = job.rule_in(precision, job.state_bits)
    trained_width = rule.arrays[0].width
    small = model.small if job.state_bits == 8 and not job.lora_rank else 0
    state = (job.trained - small) * _state_width(rule)
    state += small * _state_width(job.rule_in(precision, 32))
    # A deferred update reads a weight and leaves it for the first forward pass. One in backward
    # finds it there, unless it is only looked up.
    writes = 0 if job.lora_rank else 1
    # Frozen experts are read only if a token is routed to them, unless ranks gather them.
    experts = model.experts * job.width * (not writes and job.ranks == 1)
    used = _used_share(model, job.batch * job.sequence * job.accumulation // passes)
    kinds = [
        _Kind(job.weight_bytes - model.looked_up * job.width - experts, 2 * passes, writes),
        _Kind(experts, 2 * passes * used, 0),
        _Kind(model.looked_up * job.width, passes + early * writes, writes),
    ]
    if stored := _stored_passes(job):
        kinds.append(_Kind(job.trained * max(trained_width, job.gradient_width), stored, stored))
    kinds.append(_Kind(state, 1, 1))
    if job.lora_rank:
        kinds.append(_Kind(job.trained * trained_width, 2 * passes, 1))
    if job.interleave:
        waiting = job.accumulation * _saved_bytes(job, SMALL_BYTES)
        kinds.append(_Kind(waiting, 1, 1, is_state=False))
    return kinds


def _used_share(model: Outline, tokens: int) -> float:
    """Of the experts, if all are equally popular."""
    return 1 - (1 - model.routed_share) ** tokens


def _stored_passes(job: Job) -> int:
    """How many of a step's backward passes leave their gradients in the store."""
    return job.passes - job.update_in_backward


def _state_width(rule: MomentRule) -> float:
    return sum(array.width / array.block for array in rule.arrays[2:])
