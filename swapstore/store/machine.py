"""The cores and the spare memory that this process has, and a rank's share of them."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from swapstore.sizes import KIB
from swapstore.store import cgroups
from swapstore.store.launchers import launcher_pid, local_ranks

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """The cores that this process may run on, or fewer if its cgroups allow it less time."""
    return within_cpu_quota(len(os.sched_getaffinity(0)), root)


def within_cpu_quota(threads: int, root: Path = _ROOT) -> int:
    return min([threads, *(limit.amount for limit in cgroups.cpu_limits(root))])


def cores_per_rank(root: Path = _ROOT) -> int:
    """A rank's part of the launcher's cores. Its own affinity may be that part already."""
    own = shared = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        shared = own | os.sched_getaffinity(launcher_pid(root))
    return max(1, min(len(own), _share(len(shared), cgroups.cpu_limits(root), root)))


def available_memory(root: Path = _ROOT, hard_only: bool = False) -> int:
    """What the machine has to spare, or less if this process's cgroups allow less."""
    limits = cgroups.memory_limits(root, hard_only)
    return min([_spare_on_node(root), *(limit.amount for limit in limits)])


def memory_per_rank(root: Path = _ROOT) -> int:
    return _share(_spare_on_node(root), cgroups.memory_limits(root), root)


def cgroup_room(root: Path = _ROOT) -> int | None:
    return min((limit.amount for limit in cgroups.memory_limits(root)), default=None)


def _spare_on_node(root: Path) -> int:
    match = re.search(r"MemAvailable:\s*(\d+)", cgroups.read(root / "proc/meminfo"))
    return (
        int(match[1]) * KIB if match else os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    )


def _share(on_node: int, limits: Iterable[cgroups.Limit], root: Path) -> int:
    """A rank's part of the node, and of each limit that is not for this rank alone."""
    ranks = local_ranks()
    shares = [on_node // ranks]
    for amount, processes in limits:
        alone = 0 < len(processes) < ranks and launcher_pid(root) not in processes
        shares.append(amount if alone else amount // ranks)
    return min(shares)
