"""Builds the C extensions with only cffi and a compiler."""

import os
import runpy
import shlex
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMPILER = shlex.split(os.environ.get("CC", "cc"))
EXTENSIONS = ["aio", "kernels"]  # each a folder of native/, and a package


def build(package: Path, more_flags: Sequence[str] = ()) -> bool:
    """Into that copy of the package. Run it from the root. Says whether it worked."""
    described = runpy.run_path("native/build.py")
    flags = [*described["FLAGS"], *more_flags, "-shared", "-fPIC", "-pthread"]
    with tempfile.TemporaryDirectory() as scratch:
        compilers = []
        for name in EXTENSIONS:
            glue, folder = Path(scratch, f"{name}.c"), Path("native", name)
            described[name].emit_c_code(str(glue))
            command = [*COMPILER, *flags, f"-I{folder}", f"-I{sysconfig.get_path('include')}", glue]
            command += [*folder.glob("*.c"), "-o", package / name / "_native.abi3.so"]
            compilers.append(subprocess.Popen([*command, "-ldl", "-lm"]))
        statuses = [compiler.wait() for compiler in compilers]
    return not any(statuses)
