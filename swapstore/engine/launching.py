"""The command line's arguments, and this process's place among the ranks."""

import argparse
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from swapstore.errors import ConfigError
from swapstore.store.machine import cores_per_rank

_TIMEOUT = timedelta(minutes=30)  # DeepSpeed's. The others may wait while rank 0 builds or exports.


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds DeepSpeed's flags, which `initialize(args=...)` reads, and returns the parser."""
    group = parser.add_argument_group("swapstore", "Offloading")
    for prefix in ("deepspeed", "deepscale"):  # the second is the older name
        hidden = argparse.SUPPRESS if prefix == "deepscale" else None
        group.add_argument(f"--{prefix}", action="store_true", help=hidden or "for your script")
        group.add_argument(f"--{prefix}_config", help=hidden or "the config file")
    return parser


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts torch's process group, unless there is one. With no launcher it has a single rank."""
    if dist.is_initialized() or dist_init_required is False:
        return
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(local_rank())
    # Scripts name NCCL outright, and should still run where there is no GPU.
    backend = (dist_backend or "nccl").lower()
    backend = "gloo" if backend == "nccl" and not on_gpu else backend
    options: dict[str, Any] = {"init_method": init_method, "rank": rank, "world_size": world_size}
    if init_method is None and max(world_size, _variable("WORLD_SIZE", 1)) == 1:
        options = {"store": vars(dist)["HashStore"](), "rank": 0, "world_size": 1}
    elif init_method is None:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    dist.init_process_group(backend, timeout=timeout or _TIMEOUT, **options)


def share_threads() -> None:
    """torchrun sets one thread a rank by default, and other launchers leave each with them all."""
    if torch.get_num_threads() > cores_per_rank():
        torch.set_num_threads(cores_per_rank())


def was_launched() -> bool:
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else max(1, _variable("WORLD_SIZE", 1))


def global_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else _variable("RANK", 0)


def local_rank() -> int:
    return _variable("LOCAL_RANK", 0)


def _variable(name: str, default: int) -> int:
    try:
        value = int(os.environ.get(name) or default)
    except ValueError:
        raise ConfigError(f"{name}={os.environ[name]!r} is not a whole number.") from None
    return default if value < 0 else value
