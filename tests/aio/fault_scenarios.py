"""Run by `test_faults.py`, in a process that has the fake disk preloaded."""

import errno
import sys

from aio.disks import FakeDisk
from aio.rig import REQUEST, SIZE, Rig

from swapstore.aio import READ, SUM, WRITE, pipeline


def survives(rig, disk, **faults):
    for seed in range(5):
        disk.behave(seed, **faults)
        assert rig.write_random(seed) == rig.read(), f"seed {seed}"
        assert disk.injected
    counters = rig.pipeline.counters
    assert sum(counters.read_bytes) == sum(counters.written_bytes) == 5 * SIZE


def fails(rig, disk, flags, expected, **faults):
    for seed in range(5):
        disk.behave()
        data = rig.write_random(seed)
        disk.behave(seed, **faults)
        failure = rig.run(flags)
        assert failure, f"seed {seed}"
        assert (failure.errno, failure.writing) == (expected, flags != READ), f"seed {seed}"
        assert failure.offset < rig.files[failure.drive].size
        assert expected == errno.EBADMSG or failure.offset % REQUEST == 0
        disk.behave()
        assert rig.read() == data, f"seed {seed}"


SURVIVABLE = {
    "short transfers": {"shorten": 70},
    "interruptions": {"interrupt": 40},
    "late completions": {"delay": 30},
    "refused submissions": {"refuse": 100, "shorten": 30},
    "everything at once": {"shorten": 40, "interrupt": 20, "refuse": 30, "delay": 10},
}
FATAL = {
    "failed reads": (READ, errno.EIO, {"fail_reads": 30}),
    "failed writes": (SUM | WRITE, errno.EIO, {"fail_writes": 30}),
    "refused and failed": (READ, errno.EIO, {"refuse": 50, "fail_reads": 30}),
    "writes that move nothing": (SUM | WRITE, errno.ENOSPC, {"fail_writes": 30, "error": 0}),
    "reads that move nothing": (READ, errno.ENODATA, {"fail_reads": 30, "error": 0}),
    "endless interruptions": (READ, errno.EINTR, {"fail_reads": 100, "error": errno.EINTR}),
    "corrupted reads": (READ, errno.EBADMSG, {"corrupt": 30}),
}

if __name__ == "__main__":
    folder, library, backend = sys.argv[1:]
    pipeline.LIBAIO_NAMES = [library]
    disk = FakeDisk.load(library)
    for name in [*SURVIVABLE, *FATAL]:
        print(name, file=sys.stderr)
        disk.behave()
        with Rig(folder, backend) as rig:
            if name in SURVIVABLE:
                survives(rig, disk, **SURVIVABLE[name])
            else:
                flags, expected, faults = FATAL[name]
                fails(rig, disk, flags, expected, **faults)
        print(name)
