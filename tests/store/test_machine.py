"""What a process, and each rank of a job, takes of the machine's memory and cores."""

import os
import sys

import pytest
import torch
from programs import run

from swapstore.sizes import GIB, MIB
from swapstore.store import blockstore, cgroups, launchers, machine
from swapstore.store.launchers import local_ranks
from swapstore.store.machine import available_memory, cores_per_rank, memory_per_rank, usable_cores

ME, WRAPPER, LAUNCHER = os.getpid(), 10**7 + 1, 10**7 + 2
V2 = {"proc/self/cgroup": "0::/jobs/mine\n", "sys/fs/cgroup/jobs/mine/memory.current": GIB}
MINE, JOBS = "sys/fs/cgroup/jobs/mine/", "sys/fs/cgroup/jobs/"
# A launcher has started this process through a wrapper script.
LAUNCHED = {
    f"proc/{ME}/environ": "A=1\0LOCAL_SIZE=4\0",
    f"proc/{ME}/stat": f"{ME} (a) b) S {WRAPPER} 0",
    f"proc/{WRAPPER}/environ": "LOCAL_SIZE=4\0",
    f"proc/{WRAPPER}/stat": f"{WRAPPER} (sh) S {LAUNCHER} 0",
    f"proc/{LAUNCHER}/environ": "OTHER_LOCAL_SIZE=4\0",
}


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in launchers._VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def root_with(tmp_path):
    def lay_out(files):
        for name, text in {"proc/meminfo": f"MemAvailable:  {16 * MIB} kB\n", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        return tmp_path

    return lay_out


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ("", 1),
        ("LOCAL_WORLD_SIZE=3", 3),
        ("LOCAL_SIZE=3", 3),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=3", 3),
        ("MPI_LOCALNRANKS=3", 3),
        ("MV2_COMM_WORLD_LOCAL_SIZE=3", 3),
        ("SLURM_STEP_TASKS_PER_NODE=8", 8),
        ("SLURM_STEP_TASKS_PER_NODE=2(x3),1,4(x2) SLURM_NODEID=2", 2),
        ("SLURM_STEP_TASKS_PER_NODE=2(x3),1,4(x2) SLURM_NODEID=3", 1),
        ("SLURM_STEP_TASKS_PER_NODE=2(x3),1,4(x2) SLURM_NODEID=5", 4),
        ("SLURM_STEP_TASKS_PER_NODE=2(x3) SLURM_NODEID=3", 1),
        ("SLURM_TASKS_PER_NODE=8 SLURM_NTASKS_PER_NODE=8 SLURM_NODEID=0", 1),  # an sbatch script
        ("SLURM_STEP_TASKS_PER_NODE=1(x2) LOCAL_WORLD_SIZE=8", 8),
        ("SLURM_STEP_TASKS_PER_NODE=1(x2) MPI_LOCALNRANKS=8", 8),
        ("LOCAL_WORLD_SIZE=0 SLURM_STEP_TASKS_PER_NODE=x", 1),
        ("LOCAL_WORLD_SIZE=many LOCAL_SIZE=2", 2),
    ],
)
def test_each_launcher_is_understood(monkeypatch, variables, ranks):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert local_ranks() == ranks


def test_the_launcher_is_found_behind_a_wrapper_script():
    # The path, not the package, for a quick start. `; true` keeps the shell alive.
    find = f"import runpy; print(runpy.run_path({launchers.__file__!r})['launcher_pid']())"
    wrapped = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", find]
    assert int(run(*wrapped, env=os.environ | {"MV2_COMM_WORLD_LOCAL_SIZE": "2"})) == ME


@pytest.mark.parametrize(
    ("files", "gibibytes"),
    [
        ({}, 16),
        ({**V2, MINE + "memory.max": "max"}, 16),
        ({**V2, MINE + "memory.max": 64 * GIB}, 16),
        ({**V2, MINE + "memory.max": 4 * GIB, MINE + "memory.high": "max"}, 3),
        ({**V2, MINE + "memory.max": 4 * GIB, MINE + "memory.high": 3 * GIB}, 2),
        ({**V2, MINE + "memory.max": "max", MINE + "memory.high": 3 * GIB}, 2),
        ({**V2, MINE + "memory.max": MIB}, 0),
        (
            {
                **V2,
                MINE + "memory.max": 8 * GIB,
                JOBS + "memory.max": 6 * GIB,
                JOBS + "memory.current": 5 * GIB,
                JOBS + "memory.stat": f"shmem 5\ninactive_file {GIB}\nactive_file {2 * GIB}\n",
            },
            4,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/other\n4:memory:/not/mounted/here\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GIB,
                "sys/fs/cgroup/memory/memory.usage_in_bytes": 4 * GIB,
                "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\nactive_file 1\n"
                f"total_inactive_file {GIB}\ntotal_active_file {GIB}\n",
            },
            6,
        ),
    ],
)
def test_available_memory_heeds_cgroups(root_with, files, gibibytes):
    assert available_memory(root_with(files)) == gibibytes * GIB


def test_memory_high_is_no_hard_limit(root_with):
    root = root_with({**V2, MINE + "memory.max": 4 * GIB, MINE + "memory.high": 2 * GIB})
    assert available_memory(root, hard_only=True) == 3 * GIB


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({**V2, MINE + "cpu.max": "max 100000"}, 16),
        ({**V2, MINE + "cpu.max": "250000 100000"}, 3),
        ({**V2, MINE + "cpu.max": "800000 100000", JOBS + "cpu.max": "1000 100000"}, 1),
        *(
            (
                {
                    "proc/self/cgroup": "3:cpuset:/a\n2:cpu,cpuacct:/b\n",
                    "sys/fs/cgroup/cpu/b/cpu.cfs_quota_us": quota,
                    "sys/fs/cgroup/cpu/b/cpu.cfs_period_us": 50000,
                },
                cores,
            )
            for quota, cores in [(-1, 16), (200000, 4)]
        ),
    ],
)
def test_usable_cores_heed_cgroups(root_with, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    assert usable_cores(root_with(files)) == cores


@pytest.mark.parametrize(
    ("own", "launchers", "cores"),
    [(32, 32, 8), (8, 8, 2), (8, 32, 8), (16, 32, 8), (1, 32, 1), (2, 2, 1)],
)
def test_cores_that_a_launcher_has_divided_are_not_divided_again(
    root_with, monkeypatch, own, launchers, cores
):
    monkeypatch.setenv("LOCAL_SIZE", "4")
    monkeypatch.setattr(
        os, "sched_getaffinity", lambda pid: set(range(launchers if pid == LAUNCHER else own))
    )
    assert cores_per_rank(root_with(LAUNCHED)) == cores


@pytest.mark.parametrize(
    ("limited", "processes", "sharers"),
    [
        (MINE, [ME, WRAPPER], 1),
        (MINE, [ME, LAUNCHER], 4),
        (MINE, [ME, 1, 2, 3], 4),
        (JOBS, [ME], 4),  # as under srun
    ],
)
def test_a_limit_is_divided_unless_it_is_the_ranks_own(
    root_with, monkeypatch, limited, processes, sharers
):
    monkeypatch.setenv("LOCAL_SIZE", "4")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    limits = {"memory.max": 3 * GIB, "memory.current": GIB, "cpu.max": "800000 100000"}
    files = {limited + name: value for name, value in limits.items()}
    root = root_with(
        V2 | LAUNCHED | files | {MINE + "cgroup.procs": "\n".join(map(str, processes))}
    )
    assert (memory_per_rank(root), cores_per_rank(root)) == (2 * GIB // sharers, 8 // sharers)


@pytest.fixture
def small_node(monkeypatch):
    monkeypatch.setattr(machine, "_spare_on_node", lambda root: 400 * MIB)


def test_the_default_budget_is_a_share_of_what_is_available(open_store, monkeypatch, small_node):
    assert open_store(None).stats().host_memory == 100 * MIB
    assert open_store(None, nvme_path=None).stats().host_memory == 360 * MIB
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "4")
    assert open_store(None).stats().host_memory == 25 * MIB


def test_a_budget_above_what_is_available_is_warned_of(open_store, monkeypatch, caplog, small_node):
    open_store("400MiB")
    assert "may kill" not in caplog.text
    assert open_store("401MiB").stats().host_memory == 401 * MIB
    assert "401 MiB, and only 400 MiB is available." in caplog.text
    monkeypatch.setenv("LOCAL_SIZE", "4")
    open_store("101MiB")
    assert "100 MiB is available to each of this node's 4 ranks" in caplog.text


def test_a_store_has_no_more_workers_than_its_quota(open_store, monkeypatch):
    workers, real = [], blockstore.Pipeline
    monkeypatch.setattr(blockstore, "Pipeline", lambda *a: workers.append(a[3]) or real(*a))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
    monkeypatch.setattr(cgroups, "cpu_limits", lambda root: [cgroups.Limit(3, [])])
    open_store()
    assert workers == [3]


@pytest.mark.parametrize(
    ("variable", "value"), [("LOCAL_WORLD_SIZE", "2"), ("ACCELERATE_MIXED_PRECISION", "no")]
)
def test_a_launchers_one_thread_leaves_adam_all_of_a_ranks_cores(
    open_store, monkeypatch, variable, value
):
    given, real = [], blockstore.Pipeline
    monkeypatch.setattr(blockstore, "Pipeline", lambda *a: given.append(a) or real(*a))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(48)))
    monkeypatch.setattr(cgroups, "cpu_limits", lambda root: [])
    monkeypatch.setenv(variable, value)
    open_store("8GiB")
    ((_, geometry, _, workers, _),) = given
    assert workers == (24 if "LOCAL" in variable else 48)
    assert geometry.staging_slots >= 4 * workers  # each has a chunk of all four operands
