"""What the two state machines share."""

import os

from aio.disks import need_libaio
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

# Budget, drives, back end. The fake disk reorders, delays, shortens and refuses requests.
SETUPS = [
    ("64KiB", 1, "libaio"),
    ("100KB", 2, "threads"),
    ("128KiB", 2, "fake"),
    ("320KiB", 1, "fake"),  # the least that has slabs
    ("400KiB", 1, "threads"),
    ("1MiB", 3, "libaio"),
    ("128KiB", 0, "auto"),
    ("2MiB", 0, "auto"),
]

seeds = st.integers(0, 999)
# Hypothesis favours small numbers, and these must often be large enough to fill the pool.
fractions = st.sampled_from([0.3, 0.45, 0.2, 0.12, 0.05, 0.01, 0.002, 0.0003, 0, 0.7, 1, 2.3])


def store_options(request, tmp_path, setup):
    budget, drives, backend = setup
    if backend == "libaio":
        need_libaio()
    if backend == "fake":
        request.getfixturevalue("disk").behave(shorten=10, interrupt=5, refuse=5, delay=5)
        backend = "libaio"
    return [tmp_path / str(drive) for drive in range(drives)], budget, backend


def run_machine(factory, examples, steps):
    """SWAPSTORE_TEST_EFFORT multiplies the number of examples."""
    run_state_machine_as_test(
        factory,
        settings=settings(
            derandomize=True,
            database=None,
            deadline=None,
            max_examples=examples * int(os.environ.get("SWAPSTORE_TEST_EFFORT", "1")),
            stateful_step_count=steps,
            suppress_health_check=list(HealthCheck),
        ),
    )
