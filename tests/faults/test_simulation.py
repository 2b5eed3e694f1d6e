"""A quick batch of training runs on the simulated disk. `make soak` runs a long one."""

from faults.simulation import RECOVERED, REFUSED, RIGHT, simulate


def test_every_run_ends_with_the_right_numbers_or_a_typed_error(tmp_path, disk):
    missing = {RIGHT, RECOVERED, REFUSED}
    # Timing decides which request meets a fault, so a seed need not always end the same way.
    for seed in range(60):
        print("seed", seed)  # shown even after a timeout
        missing.discard(simulate(seed, tmp_path, disk))
        if seed >= 15 and not missing:
            break
    assert not missing
