"""Ranks that mpirun or srun started."""

import os
import shutil
import socket
import subprocess
import sys

import pytest
from distributed import launch

import swapstore
from swapstore.distributed import launching


def srun(rank, size, local_rank, per_node, nodes="node1"):
    return {
        "SLURM_PROCID": rank,
        "SLURM_STEP_NUM_TASKS": size,
        "SLURM_NTASKS": size,
        "SLURM_LOCALID": local_rank,
        "SLURM_STEP_TASKS_PER_NODE": per_node,
        "SLURM_STEP_NODELIST": nodes,
    }


def mpirun(rank, size, local_rank, local_size):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": local_rank, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in values.items()}


def as_text(variables):
    return {name: str(value) for name, value in variables.items()}


@pytest.mark.parametrize(
    ("variables", "place", "address"),
    [
        (mpirun(1, 2, 1, 2), (1, 2, 1), "127.0.0.1"),
        (mpirun(5, 8, 1, 4) | {"MASTER_ADDR": "first"}, (5, 8, 1), "first"),
        (
            {"PMI_RANK": 2, "PMI_SIZE": 3, "MPI_LOCALRANKID": 2, "MPI_LOCALNRANKS": 3},
            (2, 3, 2),
            "127.0.0.1",
        ),
        (srun(5, 8, 1, "2(x4)", "gpu[03-04,09],big"), (5, 8, 1), "gpu03"),
        (srun(1, 2, 0, "1(x2)", "a-1,b[2-3]") | {"WORLD_SIZE": 2}, (1, 2, 0), "a-1"),
        (srun(0, 1, 0, 1) | mpirun(3, 4, 3, 4), (3, 4, 3), "127.0.0.1"),
        (srun(1, 2, 0, "1(x2)") | {"RANK": 6, "WORLD_SIZE": 8, "LOCAL_RANK": 2}, (6, 8, 2), None),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 4, "SLURM_LOCALID": 0}, (0, 1, 0), None),
        (srun(0, 4, 0, 4) | {"SLURM_PTY_PORT": 1}, (0, 1, 0), None),
        (srun(3, 4, 3, 4) | {"WORLD_SIZE": 1}, (0, 1, 0), None),
    ],
)
def test_a_ranks_place(monkeypatch, variables, place, address):
    monkeypatch.setattr(os, "environ", as_text(variables))
    assert (launching.global_rank(), launching.world_size(), launching.local_rank()) == place
    launching.export_place()
    assert os.environ.get("MASTER_ADDR") == address
    if address:
        assert tuple(int(os.environ[n]) for n in ("RANK", "WORLD_SIZE", "LOCAL_RANK")) == place


def test_mpirun_across_nodes_needs_an_address(monkeypatch):
    monkeypatch.setattr(os, "environ", as_text(mpirun(5, 8, 1, 4)))
    with pytest.raises(swapstore.ConfigError, match="set MASTER_ADDR"):
        launching.export_place()


def spawn(command, variables):
    ours = {"PYTHONPATH": os.pathsep.join(map(str, (launch.TESTS, launch.TESTS.parent)))}
    return subprocess.Popen(
        command,
        env=os.environ | ours | {"GLOO_SOCKET_IFNAME": "lo"} | as_text(variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.repeat
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("launcher", "first"), [("mpirun", "engine"), ("srun", "trainer")])
def test_two_ranks_train_as_one_process(tmp_path, launcher, first):
    """Open MPI is the real one. Slurm needs a cluster, so only its variables are here."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = {"MASTER_PORT": free.getsockname()[1]}
    program = [sys.executable, "-m", "distributed.bare", str(tmp_path), first]
    if launcher == "srun":
        agents = [spawn(program, srun(rank, 2, rank, 2) | port) for rank in range(2)]
    elif open_mpi := shutil.which("mpirun.openmpi"):
        options = "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 2"
        agents = [spawn([open_mpi, *options.split(), *program], port)]
    else:
        pytest.skip("needs Open MPI")
    statuses, output = launch.finish(agents, seconds=240)
    assert not any(statuses) and output.count("passed") == 2, output[-8000:]
