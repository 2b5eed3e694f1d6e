"""The process group, and this process's place among the ranks."""

import os
import re
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from swapstore.errors import ConfigError
from swapstore.store.launchers import local_ranks
from swapstore.store.machine import cores_per_rank

_TIMEOUT = timedelta(minutes=30)  # DeepSpeed's. The others may wait while rank 0 builds or exports.

_PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK")  # as torchrun and deepspeed give it
# Other launchers' names for those. mpirun may run inside a Slurm job, so it comes first.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),  # MPICH, Intel MPI
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),  # sbatch alone sets SLURM_NTASKS
)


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
    if auto_mpi_discovery:
        export_place(distributed_port, with_address=init_method is None)
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(gpu_index())
    # Scripts name NCCL outright, and should still run where there is no GPU.
    backend = (dist_backend or "nccl").lower()
    backend = "gloo" if backend == "nccl" and not on_gpu else backend
    options: dict[str, Any] = {"init_method": init_method, "rank": rank, "world_size": world_size}
    if init_method is None and max(world_size, _variable("WORLD_SIZE", 1)) == 1:
        options = {"store": vars(dist)["HashStore"](), "rank": 0, "world_size": 1}
    elif init_method is None:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    dist.init_process_group(backend, timeout=timeout or _TIMEOUT, **options)


def export_place(port: int = 29500, with_address: bool = True) -> None:
    """Under mpirun or srun, sets the variables that torchrun would, for torch and accelerate."""
    if not (place := _from_launcher()):
        return
    if with_address and not (os.environ.get("MASTER_ADDR") or dist.is_initialized()):
        os.environ["MASTER_ADDR"] = _first_node(place["WORLD_SIZE"])
    os.environ.setdefault("MASTER_PORT", str(port))
    os.environ.update({name: str(_variable(name, value)) for name, value in place.items()})


def export_any_place(port: int = 29500) -> None:
    """The same, and with no launcher those of a lone rank. DeepSpeed's scripts read them."""
    export_place(port)
    for name, value in zip(_PLACE, (global_rank(), world_size(), local_rank()), strict=True):
        os.environ[name] = str(value)


def spans_nodes() -> bool:
    """Whether the ranks are on several nodes. All of them have to ask."""
    nodes: list[object] = [None] * world_size()
    if len(nodes) > 1:
        init_distributed()
        dist.all_gather_object(nodes, (socket.gethostname(), os.environ.get("GROUP_RANK")))
    return len(set(nodes)) > 1


def share_threads() -> None:
    """torchrun sets one thread a rank by default, and other launchers leave each with them all."""
    if torch.get_num_threads() > cores_per_rank():
        torch.set_num_threads(cores_per_rank())


def was_launched() -> bool:
    return ("WORLD_SIZE" in os.environ and "RANK" in os.environ) or bool(_from_launcher())


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else max(1, _place("WORLD_SIZE"))


def global_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else _place("RANK")


def local_rank() -> int:
    return _place("LOCAL_RANK")


def gpu_index() -> int:
    """srun may show each rank only its own GPU."""
    return 0 if torch.cuda.device_count() == 1 else local_rank()


def _place(name: str) -> int:
    return _variable(name, _from_launcher().get(name, 0))


def _from_launcher() -> dict[str, int]:
    """This rank's place, by torchrun's names, if mpirun or srun started it as one of several."""
    names = next((n for n in _LAUNCHERS if all(name in os.environ for name in n)), None)
    # Under `srun --pty` only the first task has the terminal, and the others never come.
    if names is None or (names is _LAUNCHERS[-1] and "SLURM_PTY_PORT" in os.environ):
        return {}
    place = {ours: _variable(theirs, 0) for ours, theirs in zip(_PLACE, names, strict=True)}
    size = place["WORLD_SIZE"]
    # Another WORLD_SIZE is that of a launcher inside this one, or keeps the processes apart.
    return place if 1 < size == _variable("WORLD_SIZE", size) else {}


def _first_node(ranks: int) -> str:
    if local_ranks() == ranks:
        return "127.0.0.1"
    nodes = os.environ.get("SLURM_STEP_NODELIST")
    if nodes and _variable("SLURM_STEP_NUM_TASKS", 0) == ranks:
        return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).partition(",")[0]  # "gpu[03-06,09],big"
    raise ConfigError(
        f"The {ranks} ranks are on several nodes, so set MASTER_ADDR to rank 0's host, as in "
        "`mpirun -x MASTER_ADDR=HOST`. For separate runs, set WORLD_SIZE=1."
    )


def _variable(name: str, default: int) -> int:
    try:
        value = int(os.environ.get(name) or default)
    except ValueError:
        raise ConfigError(f"{name}={os.environ[name]!r} is not a whole number.") from None
    return default if value < 0 else value
