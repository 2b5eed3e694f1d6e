"""Builds one wheel, for every CPython from 3.11 and every glibc from 2.28, into the given folder.

The system's compiler makes the code, so it is the code that the benchmarks measure. zig only links
it, since it can do so against an older glibc than the machine has.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from compiling import COMPILER, ROOT

GLIBC = "2.28"


def main() -> None:
    target, machine = Path(sys.argv[1]).resolve(), platform.machine()
    libgcc = subprocess.check_output([*COMPILER, "-print-libgcc-file-name"], text=True).strip()
    linker = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu.{GLIBC}"]
    environment = os.environ | {
        "LDSHARED": shlex.join([*linker, "-shared", "-s", libgcc]),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # for patchelf
    }
    policy = f"manylinux_{GLIBC.replace('.', '_')}_{machine}"

    def run(*arguments: object) -> None:
        subprocess.run([sys.executable, "-m", *map(str, arguments)], env=environment, check=True)

    with tempfile.TemporaryDirectory() as scratch:
        # By way of the source archive, so that nothing of an earlier build gets in.
        run("build", "--outdir", scratch, ROOT)
        (plain,) = Path(scratch).glob("*.whl")
        run("auditwheel", "repair", "--plat", policy, "--only-plat", "-w", f"{scratch}/out", plain)
        (wheel,) = Path(scratch, "out").iterdir()
        run("auditwheel", "show", wheel)
        target.mkdir(parents=True, exist_ok=True)
        for earlier in target.glob(f"swapstore-*{machine}.whl"):
            earlier.unlink()
        print(shutil.move(wheel, target))


if __name__ == "__main__":
    main()
