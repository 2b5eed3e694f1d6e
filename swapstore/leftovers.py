"""Temporary names, and telling when the process that wrote under one has gone.

On a shared file system a lock says nothing about other nodes. So a name carries its writer's node
and process id, and what another node wrote counts as abandoned once it has long lain unchanged.
"""

import os
import re
import secrets
import time
from pathlib import Path

import xxhash

IDLE_SECONDS = 6 * 3600

_OWNED = re.compile(r"\..*\.[0-9a-f]{8}-([0-9a-f]{16})-([0-9]{1,7})-[0-9a-f]{16}\.[a-z-]+", re.S)


def beside(path: Path, suffix: str) -> Path:
    """A new, hidden name for what is to become `path`."""
    return path.with_name(f"{prefix(path)}{_node()}-{os.getpid()}-{secrets.token_hex(8)}{suffix}")


def prefix(path: Path) -> str:
    """How all temporary names for `path` begin."""
    return f".{path.name:.40}.{xxhash.xxh32_hexdigest(os.fsencode(path.name))}-"


def has_owner(path: Path) -> bool:
    return bool(_OWNED.fullmatch(path.name))


def is_abandoned(path: Path) -> bool:
    """Whether its writer has gone. False for any name that `beside` did not make."""
    if not (owner := _OWNED.fullmatch(path.name)):
        return False
    if owner[1] == _node() and not _is_running(int(owner[2])):
        return True
    changed = max(entry.lstat().st_mtime for entry in (path, *path.glob("*")))
    return time.time() - changed > IDLE_SECONDS


def _node() -> str:
    """An id that processes share if they see the same process ids: one boot, one container."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return xxhash.xxh3_64_hexdigest((boot + os.readlink("/proc/self/ns/pid")).encode())
    except OSError:
        return secrets.token_hex(8)


def _is_running(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True
