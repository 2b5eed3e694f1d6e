"""What this machine has for this process: its share of the cores, and spare memory."""

import os
import re
from pathlib import Path

from swapstore.sizes import KIB

_UNLIMITED = 1 << 60


def local_ranks() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, int(ranks)) if ranks.isdecimal() else 1


def cores_per_rank() -> int:
    return max(1, len(os.sched_getaffinity(0)) // local_ranks())


def available_memory(root: Path = Path("/")) -> int:
    """What the machine has to spare, or less if this process's cgroups allow less."""
    match = re.search(r"MemAvailable:\s*(\d+)", _read(root / "proc/meminfo"))
    available = int(match[1]) * KIB if match else os.sysconf("SC_AVPHYS_PAGES") * 4 * KIB
    room = cgroup_room(root)
    return available if room is None else min(available, room)


def cgroup_room(root: Path = Path("/")) -> int | None:
    rooms = []
    for controllers, path in re.findall(r"\d+:(.*?):/(.*)", _read(root / "proc/self/cgroup")):
        if controllers == "":
            mount, limit_file, usage_file = "", "memory.max", "memory.current"
        elif "memory" in controllers.split(","):
            mount, limit_file = "memory", "memory.limit_in_bytes"
            usage_file = "memory.usage_in_bytes"
        else:
            continue
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / mount / group
            limit, usage = _read(folder / limit_file).strip(), _read(folder / usage_file).strip()
            if limit.isdecimal() and usage.isdecimal():
                cached = re.findall(r"inactive_file (\d+)", _read(folder / "memory.stat"))
                reclaimable = int(cached[-1]) if cached else 0
                rooms.append(max(0, int(limit) - int(usage) + reclaimable))
    return min((room for room in rooms if room < _UNLIMITED), default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
