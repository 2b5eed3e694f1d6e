"""Runs the native tests under AddressSanitizer and UBSan. Arguments go to pytest.

The instrumented extensions are built into a copy of the package, under build/sanitize.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import compiling
from compiling import COMPILER, ROOT

COPY = ROOT / "build/sanitize"
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-omit-frame-pointer"]
TESTS = ["tests/aio", "tests/optim/test_kernel.py", "tests/store/test_blocks.py"]
TESTS += ["tests/store/test_rules.py", "tests/optim/test_compact_kernel.py"]


def build() -> None:
    shutil.rmtree(COPY, ignore_errors=True)
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree("swapstore", COPY / "swapstore", ignore=ignored)
    if not compiling.build(COPY / "swapstore", ["-O1", "-g", *SANITIZE]):
        sys.exit("The instrumented build failed. It needs GCC and its libasan.")


def library(name: str) -> str:
    return subprocess.check_output([*COMPILER, f"-print-file-name={name}"], text=True).strip()


def main() -> int:
    os.chdir(ROOT)
    build()
    environment = os.environ | {
        # Python is not instrumented, so the runtime is preloaded. It looks up C++'s `throw` as
        # it starts, which is long before torch would load that.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so.6')}",
        "PYTHONPATH": str(COPY),
        "PYTHONSAFEPATH": "1",  # or the current folder's package would come first
        "PYTHONMALLOC": "malloc",  # puts guards round Python's small buffers too
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "SWAPSTORE_TEST_CFLAGS": shlex.join(SANITIZE),
    }
    check = "import swapstore.aio._native as module; print(module.__file__)"
    found = subprocess.check_output([sys.executable, "-c", check], env=environment, text=True)
    if not Path(found).is_relative_to(COPY):
        sys.exit(f"Python imports {found.strip()} instead of the instrumented extension.")
    # A sanitizer ends the process, and its report must not go down with pytest's capture.
    pytest = [sys.executable, "-m", "pytest", "--capture=sys", *TESTS, *sys.argv[1:]]
    return subprocess.run(pytest, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
