"""What a job's launcher tells a rank about the others on its node."""

import contextlib
import os
import re
from pathlib import Path

# Launchers nest, as in `srun torchrun`, and the innermost one counts. So it comes first.
_VARIABLES = (
    "LOCAL_WORLD_SIZE",  # torchrun, accelerate launch
    "LOCAL_SIZE",  # deepspeed
    "OMPI_COMM_WORLD_LOCAL_SIZE",  # Open MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",  # MVAPICH
    "MPI_LOCALNRANKS",  # MPICH, Intel MPI
    "SLURM_STEP_TASKS_PER_NODE",  # srun. SLURM_TASKS_PER_NODE is also set in an sbatch script.
)
_REPEATED = re.compile(r"(\d+)(?:\(x(\d+)\))?")


def local_ranks() -> int:
    """The job's ranks on this node."""
    return _announced()[1]


def is_under_accelerate() -> bool:
    return "ACCELERATE_MIXED_PRECISION" in os.environ  # which `accelerate launch` always sets


def launcher_pid(root: Path = Path("/")) -> int:
    """The process that started the ranks: the nearest ancestor that was not itself told their
    number, which skips wrapper scripts. This process, if it set the variable itself."""
    entry, pid = f"\0{_announced()[0]}=".encode(), os.getpid()
    with contextlib.suppress(OSError):  # srun's daemon is root's, and its environment private
        while entry in b"\0" + (root / f"proc/{pid}/environ").read_bytes():
            status = (root / f"proc/{pid}/stat").read_bytes()
            if not (parent := int(status.rpartition(b")")[2].split()[1])):
                break
            pid = parent
    return pid


def _announced() -> tuple[str, int]:
    for name in _VARIABLES:
        value = os.environ.get(name, "")
        if name.startswith("SLURM"):
            value = _for_this_node(value)
        if value.isdecimal():
            return name, max(1, int(value))
    return "", 1


def _for_this_node(counts: str) -> str:
    """This node's count from Slurm's list, where "2(x3),1" stands for 2, 2, 2, 1."""
    node = os.environ.get("SLURM_NODEID", "")
    left = int(node) if node.isdecimal() else 0
    for match in _REPEATED.finditer(counts):
        if (left := left - int(match[2] or 1)) < 0:
            return match[1]
    return ""
