"""What a process holds, as /proc tells it."""

import os
import re
from pathlib import Path


def swap_files(folder, pid="self"):
    links = [os.path.realpath(path) for path in Path(f"/proc/{pid}/fd").iterdir()]
    return [link for link in links if link.startswith(str(folder))]


def inherits(address):
    """Whether a forked child gets the mapping that holds `address`."""
    pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
    for first, end, flags in re.findall(pattern, Path("/proc/self/smaps").read_text(), re.M | re.S):
        if int(first, 16) <= address < int(end, 16):
            return "dc" not in flags.split()
    raise AssertionError(f"{address:#x} is not mapped")


def holdings():
    """Threads, descriptors, mappings and KiB of memory."""
    status = Path("/proc/self/status").read_text()
    return (
        int(re.search(r"Threads:\s*(\d+)", status)[1]),
        len(os.listdir("/proc/self/fd")),
        len(Path("/proc/self/maps").read_text().splitlines()),
        int(re.search(r"RssAnon:\s*(\d+)", status)[1]),
    )
