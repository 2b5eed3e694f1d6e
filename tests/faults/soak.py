"""`make soak`: simulated runs, one seed after another, on both back ends."""

import argparse
import faulthandler
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from aio.disks import FakeDisk, compile_library

from swapstore.aio import pipeline

HANG_SECONDS = 60


def soak(first_seed, seconds, folder, library):
    from faults.simulation import simulate

    logging.getLogger("swapstore").setLevel(logging.ERROR)
    pipeline.LIBAIO_NAMES = [str(library)]
    disk, outcomes = FakeDisk.load(library), Counter()
    seed, deadline = first_seed, time.monotonic() + seconds
    while not outcomes or time.monotonic() < deadline:
        # Written first, so that a crash or a hang leaves its seed behind.
        (folder / "seed").write_text(str(seed))
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        outcomes[simulate(seed, folder, disk, ("libaio", "threads"))] += 1
        seed += 1
    print(f"Seeds {first_seed} to {seed - 1}: {dict(outcomes)}")


def main():
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="0 runs one seed")
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return soak(arguments.seed, arguments.seconds, arguments.inside, os.environ["LD_PRELOAD"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        library = compile_library(Path(__file__).parents[1] / "aio/fake_disk.c", folder)
        (folder / "seed").write_text(str(arguments.seed))
        # The threads back end meets the fake disk only if that is preloaded.
        command = [sys.executable, "-m", "faults.soak", "--inside", folder]
        command += [f"--seed={arguments.seed}", f"--seconds={arguments.seconds}"]
        if subprocess.run(command, env={**os.environ, "LD_PRELOAD": str(library)}).returncode:
            seed = (folder / "seed").read_text()
            sys.exit(f'Seed {seed} failed. Try it again: make soak ARGS="--seed {seed}"')


if __name__ == "__main__":
    main()
