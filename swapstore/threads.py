"""Starting a thread on a machine that may have none to give."""

import threading
from collections.abc import Callable

from swapstore.errors import StorageError

THREAD_ADVICE = (
    "Raise the limit on threads (`ulimit -u`, the cgroup's pids.max) or on memory (`ulimit -v`)."
)


def start_thread(function: Callable[..., object], *args: object, name: str) -> threading.Thread:
    """Runs `function(*args)` in a new daemon thread, or raises `StorageError`."""
    try:
        thread = threading.Thread(target=function, args=args, name=name, daemon=True)
        thread.start()
    except (RuntimeError, MemoryError) as error:
        raise StorageError(f"Cannot start the thread {name!r}. {THREAD_ADVICE}") from error
    return thread
