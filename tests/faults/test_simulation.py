"""A quick batch of training runs on the simulated disk. `make soak` runs a long one."""

from faults.simulation import RECOVERED, REFUSED, RIGHT, simulate


def test_every_run_ends_with_the_right_numbers_or_a_typed_error(tmp_path, disk):
    outcomes = set()
    for seed in range(24):
        print("seed", seed)  # shown even after a timeout
        outcomes.add(simulate(seed, tmp_path, disk))
    assert outcomes == {RIGHT, RECOVERED, REFUSED}
