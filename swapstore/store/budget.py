"""How much memory the pool may take, and how that is divided."""

from swapstore.aio import MIN_STAGING_SLOTS, Geometry
from swapstore.errors import ConfigError
from swapstore.log import logger
from swapstore.sizes import KIB, MIB, format_size, parse_size
from swapstore.store.machine import memory_per_rank

MIN_BUDGET = 64 * KIB
DEFAULT_QUEUE_DEPTH = 16
_MAX_QUEUE_DEPTH = 1024
_DEFAULT_REQUEST = 4 * MIB
_MAX_REQUEST = 256 * MIB
SMALL_BYTES = 64 * KIB  # a smaller activation is not worth a place in the store
MOST_INTERLEAVED = 32  # micro-batches whose activations wait in the store together
_PAGE = 64 * KIB
_STAGING_SLOTS = 12
_STAGING_SHARE = 10  # staging buffers take up to one part in this many of a pool with drives
_MAX_WINDOW_PER_LANE = 256 * MIB


def choose_budget(host_memory: int | str | None, has_drives: bool) -> int:
    if host_memory is None:
        return default_budget(memory_per_rank(), has_drives)
    budget = parse_size(host_memory, "host_memory")
    if budget < MIN_BUDGET:
        raise ConfigError(
            f"host_memory={host_memory!r} is {format_size(budget)}, "
            f"and a store needs at least {format_size(MIN_BUDGET)}."
        )
    return budget


def default_budget(available: int, has_drives: bool) -> int:
    return max(MIB, int(available * (0.25 if has_drives else 0.9)) // MIB * MIB)


def with_staging(nbytes: int) -> int:
    """The budget that leaves `nbytes` for tensors once staging has taken its share."""
    return nbytes * _STAGING_SHARE // (_STAGING_SHARE - 1)


def warn_if_too_large(budget: int, available: int, ranks: int = 1) -> None:
    """Warns of a budget above the spare RAM. It is no error, since the pool may never fill."""
    if budget > available:
        each = f" to each of this node's {ranks} ranks" * (ranks > 1)
        logger.warning(
            f"host_memory is {format_size(budget)}, and only {format_size(available)} is "
            f"available{each}. As the pool fills, the kernel may kill or stall this process. "
            "Lower host_memory, or raise the job's memory limit."
        )


def choose_geometry(
    budget: int,
    alignment: int,
    drives: int,
    request_size: int | str | None,
    queue_depth: int,
    workers: int = 1,
) -> Geometry:
    """Sizes the I/O. Staging takes its share of a small pool, and at most so much per lane."""
    if type(queue_depth) is not int or not 1 <= queue_depth <= _MAX_QUEUE_DEPTH:
        raise ConfigError(f"queue_depth={queue_depth!r} is not between 1 and {_MAX_QUEUE_DEPTH}.")
    wanted = _DEFAULT_REQUEST if request_size is None else parse_size(request_size, "request_size")
    request = min(wanted, _MAX_REQUEST, budget // (128 if request_size is None else 32))
    request = max(2 * alignment, 1 << max(0, request.bit_length() - 1))
    slots = _STAGING_SLOTS * max(1, _DEFAULT_REQUEST // request) * _lanes(drives, workers)
    slots = min(slots, budget // _STAGING_SHARE // request)
    slots = max(MIN_STAGING_SLOTS, slots) if drives else 0
    if (slots + 1) * request > budget:
        raise ConfigError(
            f"host_memory is {format_size(budget)}, and these drives' alignment needs "
            f"at least {format_size((slots + 1) * request)}."
        )
    page = max(alignment, min(_PAGE, request // 2))
    padding = 5 * alignment if request >= 256 * alignment else 0
    return Geometry(alignment, page, request, slots, queue_depth, padding)


def prefetch_window(capacity: int, drives: int, workers: int = 1) -> int:
    """The bytes of expected accesses that are kept in the pool."""
    return min(capacity // 8, _MAX_WINDOW_PER_LANE * _lanes(drives, workers))


def _lanes(drives: int, workers: int) -> int:
    """A lane is one drive and two workers. Whichever there are more of have to be kept busy."""
    return max(1, drives, workers // 2)
