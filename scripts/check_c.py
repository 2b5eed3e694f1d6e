"""Compiles the C as the build does, but with warnings as errors."""

import os
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

WARNINGS = ["-Wall", "-Wextra", "-Werror"]


def main() -> int:
    os.chdir(Path(__file__).resolve().parents[1])
    flags = runpy.run_path("native/build.py")["FLAGS"]
    compiler = shlex.split(os.environ.get("CC", "cc"))
    failed = False
    for source in sorted(Path("native").glob("*/*.c")):
        command = [*compiler, *flags, *WARNINGS, "-fPIC", "-c", str(source), "-o", os.devnull]
        print(shlex.join(command), flush=True)
        failed |= subprocess.run(command).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
