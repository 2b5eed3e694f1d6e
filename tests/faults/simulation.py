"""One training run on the simulated disk. The seed picks the job, the store and the faults.

After an error the run tries again, as a user might. So it is also checked that whatever can be
repeated gives the right numbers, and that whatever was lost keeps raising.
"""

import contextlib
import errno
import random

from faults.training import RECIPES, STEPS, Job
from store.books import check_books
from store.raw import KIB, files_limited_to

from swapstore import StorageError, Store
from swapstore.store import blocks_of

RIGHT, RECOVERED, REFUSED = "right", "right after errors", "typed error"
BUDGETS = ["300KiB", "512KiB", "1MiB", "2MiB"]
NUISANCES = ["shorten", "interrupt", "refuse", "delay"]
HARMS = ["fail_reads", "fail_writes", "corrupt", "corrupt_writes", "lose_writes", "misplace"]
ATTEMPTS = 4


def simulate(seed, folder, disk, backends=("libaio",)):
    """Returns how the run ended. Wrong numbers and untyped errors raise."""
    choose = random.Random(seed)
    recipe = list(RECIPES)[seed % len(RECIPES)]
    budget, drives = choose.choice(BUDGETS), choose.randint(1, 3)
    faults = {name: choose.choice([0, 2, 10]) for name in NUISANCES}
    faults |= dict.fromkeys(choose.sample(HARMS, choose.choice([0, 1, 1, 2, 6])), 1)
    faults["rarity"] = choose.choice([3, 30, 100, 300])
    faults["error"] = choose.choice([errno.EIO, errno.EIO, errno.ENOSPC, 0])
    room = choose.randint(1, 4000) * KIB // drives if choose.random() < 0.3 else None
    options = {"queue_depth": choose.choice([1, 4, 16]), "io_backend": choose.choice(backends)}
    folders = [folder / str(drive) for drive in range(drives)]
    try:
        with Store(folders, budget, **options) as store:
            disk.behave(seed, **faults)
            outcome = _run(store, recipe, room)
            check_books(blocks_of(store))
            harm_possible = disk.harmed or room
            assert outcome == RIGHT or harm_possible, "an error without a fault"
            assert outcome != REFUSED or disk.harmed or recipe == "torch", "a full disk lost work"
        return outcome
    except BaseException as error:
        error.add_note(f"seed {seed}: {recipe}, {budget}, {drives=}, {room=}, {options}, {faults}")
        raise


def _run(store, recipe, room):
    errors = 0
    job = Job(None, recipe)
    with contextlib.ExitStack() as full_disk:
        if room:
            full_disk.enter_context(files_limited_to(room))

        def persist(action, attempts=ATTEMPTS):
            nonlocal errors
            for _ in range(attempts):
                try:
                    action()
                    return True
                except StorageError:
                    errors += 1
                    full_disk.close()
            return False

        # A torch optimizer changes one tensor after another, so its step cannot be repeated.
        step_attempts = 1 if recipe == "torch" else ATTEMPTS
        going = persist(lambda: job.offload(store))
        while going and job.steps < STEPS:
            going = persist(job.backward) and persist(job.step, step_attempts)
        job.check_losses()
        if not (going and persist(job.check)):
            return REFUSED
    return RECOVERED if errors else RIGHT
