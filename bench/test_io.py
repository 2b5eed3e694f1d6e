"""Bandwidth through the pool and its checksums, beside fio, which has neither."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from swapstore.cli.bandwidth import Rig
from swapstore.store import Access

SIZE = 2 << 30
SECONDS = 2


def fio(folder, direction, size=SIZE, ending=f"--time_based --runtime={SECONDS}"):
    options = f"--ioengine=libaio --direct=1 --bs=4M --iodepth=16 --size={size} --rw={direction}"
    timing = f"{ending} --output-format=json"
    output = subprocess.check_output(
        ["fio", "--name=peer", "--filename=fio.dat", *options.split(), *timing.split()],
        cwd=folder,
        # Without huge pages fio is half as fast.
        env=os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
    )
    return json.loads(output)["jobs"][0][direction]["bw_bytes"] / 1e9


@pytest.mark.skipif(not shutil.which("fio"), reason="needs fio")
@pytest.mark.parametrize(
    ("direction", "access"), [("read", Access.READ), ("write", Access.OVERWRITE)]
)
def test_bandwidth(versus, folder, direction, access):
    fio(folder, "write")
    with contextlib.closing(Rig([Path(folder)], SIZE)) as rig:
        rig.lay_out(seconds=30)
        versus(
            f"{direction.capitalize()} bandwidth",
            "GB/s",
            lambda: rig.bandwidth(access, SECONDS),
            "fio",
            lambda: fio(folder, direction),
            target=0.9,
        )
