"""The limits that this process's cgroups set, in either version of them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_UNLIMITED = 1 << 60


class Limit(NamedTuple):
    amount: int
    # Those in the cgroup, if it is the innermost. One further out has others below it.
    processes: list[int]


def memory_limits(root: Path, hard_only: bool = False) -> Iterator[Limit]:
    """The bytes left under each. Past a hard limit the kernel kills; past memory.high it stalls."""
    for folder, unified, processes in _cgroups(root, "memory"):
        if unified:
            names = ["memory.max"] if hard_only else ["memory.max", "memory.high"]
            usage, prefix = "memory.current", ""
        else:
            names, usage, prefix = ["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_"
        limit = min((n for name in names for n in _numbers(folder / name)), default=_UNLIMITED)
        if limit < _UNLIMITED and (used := _numbers(folder / usage)):
            # The page cache gives way, active or not. tmpfs, which cannot, is on neither list.
            cache = re.findall(rf"\b{prefix}(?:in)?active_file (\d+)", read(folder / "memory.stat"))
            yield Limit(max(0, limit - used[0] + sum(map(int, cache))), processes)


def cpu_limits(root: Path) -> Iterator[Limit]:
    """Each quota of CPU time, in cores, rounded up."""
    for folder, unified, processes in _cgroups(root, "cpu"):
        names = ["cpu.max"] if unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        match [number for name in names for number in _numbers(folder / name)]:
            case [quota, period]:  # no quota is "max" or -1
                yield Limit(math.ceil(quota / period), processes)


def read(path: Path) -> str:
    """One of the kernel's files, or "" if it has none such."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _cgroups(root: Path, controller: str) -> Iterator[tuple[Path, bool, list[int]]]:
    """This process's cgroups, innermost first. A container may see its own at the top."""
    for controllers, path in re.findall(r"\d+:(.*?):/(.*)", read(root / "proc/self/cgroup")):
        if (unified := not controllers) or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("" if unified else controller)
            yield mount / path, unified, _numbers(mount / path / "cgroup.procs")
            yield from ((mount / outer, unified, []) for outer in Path(path).parents)


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in read(path).split() if word.isdecimal()]
