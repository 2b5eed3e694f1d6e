"""Checks swapstore on this machine's GPU in under ten minutes, and writes a report.

It installs nothing, and needs torch, transformers, pytest and swapstore's dependencies. Each stage
runs in processes of its own, under a time limit. The exit status is 1 if anything failed or ran
out of time. A missed speed target is only reported.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import compiling
from gpu_report import Report, Result

ROOT = compiling.ROOT
NEEDED = "cffi hjson msgspec numpy prometheus_client pydantic pytest rich safetensors torch"
NEEDED += " transformers typer xxhash zstandard"


class Stage(NamedTuple):
    seconds: int
    jobs: list[str]  # tests, each before the optional packages that it needs


STAGES = {
    "tier": Stage(
        60,
        [f"paging/device/test_{name}.py" for name in ("tier", "traffic", "streams", "activations")],
    ),
    "comparisons": Stage(
        100,
        [
            "differential/test_loops.py",
            "differential/test_functions.py",
            "gpu/test_kernels.py",
            "training/test_interleaving.py",
            "optim/test_compact_paged.py",
            "optim/test_in_backward.py",
            "differential/test_models.py",
            "differential/test_our_adam.py",
            "differential/test_optimizers.py",
            "differential/test_resident.py",
        ],
    ),
    "trainers": Stage(
        80,
        [
            "gpu/test_trainers.py::test_a_script_under_run accelerate",
            "gpu/test_trainers.py::test_our_trainer accelerate",
            "engine/test_training.py",
            "engine/test_fp32_gradients.py",
            "hf/test_experts.py accelerate",
            "cli/test_doctor.py",
        ],
    ),
    "nccl": Stage(40, ["gpu/test_collectives.py"]),
    "memory": Stage(40, ["paging/device/test_out_of_memory.py"]),
    "speed": Stage(230, ["swapstore-ram", "torch", "fsdp2", "swapstore-disk"]),
}
SHAPES = {"real": (32, 2048, 4096), "rehearsal": (24, 256, 8)}  # layers, width, tokens
_DESCRIBE = """
import platform, sys, torch, transformers
if len(sys.argv) > 1 and not torch.cuda.is_available():
    sys.exit("torch sees no GPU. Without one, use --rehearse.")
where = "no GPU: a rehearsal on the CPU twin"
if len(sys.argv) > 1:
    card = torch.cuda.get_device_properties(0)
    where = f"{card.name} ({card.total_memory >> 30} GiB), CUDA {torch.version.cuda}"
print(f"{where}; torch {torch.__version__}, transformers {transformers.__version__}, "
      f"Python {platform.python_version()}, Linux {platform.release()}")
"""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)}; by default all")
    parser.add_argument("--rehearse", action="store_true", help="run small, on the CPU twin")
    parser.add_argument("--out", type=Path, help="the report's folder; default: build/gpu-check")
    parser.add_argument("--dir", type=Path, default="/var/tmp", help="a folder on the fast drive")
    parser.add_argument("--layers", type=int, help="of the speed stage's model, 51M weights each")
    parser.add_argument("--patience", type=float, help="multiplies each time limit")
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(STAGES)}")
    if not os.access(options.dir, os.W_OK) or not options.dir.is_dir():
        parser.error(f"--dir {str(options.dir)!r} is not a folder that can be written to")
    options.dir, options.out = (
        options.dir.resolve(),
        (options.out or ROOT / "build/gpu-check").resolve(),
    )
    options.patience = options.patience or (3 if options.rehearse else 1)
    return options


def lacking(packages: list[str]) -> list[str]:
    return [name for name in packages if not importlib.util.find_spec(name)]


def prepare(rehearses: bool) -> str:
    """Sets up the environment that the stages inherit, and describes the machine."""
    if missing := lacking(NEEDED.split()):
        sys.exit(f"The check needs {', '.join(missing)}, which {sys.executable} cannot import.")
    os.chdir(ROOT)
    is_built = len(list(ROOT.glob("swapstore/*/_native*.so"))) >= len(compiling.EXTENSIONS)
    if not (
        is_built or (shutil.which(compiling.COMPILER[0]) and compiling.build(ROOT / "swapstore"))
    ):
        sys.exit("The C extensions could not be built. That takes cc and Python's headers.")
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        CUDA_VISIBLE_DEVICES="" if rehearses else first_gpu,
        PYTHONUNBUFFERED="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        HF_HUB_OFFLINE="1",
    )
    command = [sys.executable, "-c", _DESCRIBE, *["cuda"] * (not rehearses)]
    described = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if described.returncode:
        sys.exit(1)
    return f"{described.stdout.strip()}; {cores()} cores, {spare_memory() >> 30} GiB of spare RAM"


def cores() -> int:
    return len(os.sched_getaffinity(0))


def spare_memory() -> int:
    return int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1]) << 10


_running: set[subprocess.Popen] = set()


def run_until(deadline: float, command: list, **variables: str) -> tuple[int | None, str]:
    """The exit status, or None if time ran out, and all that it printed."""
    if time.monotonic() >= deadline:
        return None, ""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | variables,
            start_new_session=True,
        )
        _running.add(process)
        try:
            status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            status = None
            process.send_signal(signal.SIGABRT)  # so that each thread shows where it is
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
        finally:
            end(process)
        output.seek(0)
        return status, output.read()


def end(process: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    _running.discard(process)


def run_tests(job: str, options: argparse.Namespace, deadline: float) -> Result:
    tests, *needs = job.split()
    if missing := lacking(needs):
        return Result(tests, "skipped", f"needs {', '.join(missing)}")
    with tempfile.TemporaryDirectory(dir=options.dir) as scratch:
        command = [sys.executable, "-m", "pytest", f"tests/{tests}", "-v", "-rsfE", "--tb=short"]
        command += ["-m", "twin" if options.rehearse else "gpu", "-p", "no:cacheprovider"]
        command += ["--basetemp", f"{scratch}/tests", "--color=no", "--disable-warnings"]
        status, output = run_until(deadline, command, OMP_NUM_THREADS="1", COLUMNS="200")
    outcomes = re.findall(r"^\S+?::(.*) (PASSED|FAILED|ERROR|SKIPPED)\b.*%\]$", output, re.M)
    counts = Counter(outcome.lower() for _, outcome in outcomes)
    notes = [", ".join(f"{count} {outcome}" for outcome, count in counts.items())]
    notes += [name for name, outcome in outcomes if outcome in ("FAILED", "ERROR")][:5]
    notes += [f"needs {name}" for name in set(re.findall(r"could not import '(\w+)'", output))]
    return Result(tests, verdict(status), "; ".join(filter(None, notes)), output)


def run_speed(system: str, options: argparse.Namespace, deadline: float) -> Result:
    layers, width, tokens = SHAPES["rehearsal" if options.rehearse else "real"]
    layers = options.layers or layers
    count = 13 * layers * width * width
    on_disk = system == "swapstore-disk"
    memory = count * {"swapstore-ram": 18, "fsdp2": 12}.get(system, 3)
    if spare_memory() < memory or (on_disk and shutil.disk_usage(options.dir).free < 16 * count):
        needs = f"{memory >> 30} GiB of RAM" + f" and {16 * count >> 30} GiB in --dir" * on_disk
        return Result(system, "skipped", f"needs {needs}, or fewer --layers")
    command = [sys.executable, *["tests/device_twin.py"] * options.rehearse, "bench/gpu.py", system]
    command += ["--layers", layers, "--hidden", width, "--tokens", tokens, "--dir", options.dir]
    command += ["--device", "cpu" if options.rehearse else "cuda"]
    command += ["--accumulate", 8, "--steps", 1] * on_disk  # a step takes as long as 50 GB of I/O
    status, output = run_until(deadline, command, PYTHONFAULTHANDLER="1")
    figures = [json.loads(line) for line in output.splitlines() if line.startswith('{"system"')]
    cause = output.strip().rpartition("\n")[2] if status else ""
    return Result(system, verdict(status), cause, output, figures)


def verdict(status: int | None) -> str:
    return "out of time" if status is None else "failed" if status else "passed"


def main() -> int:
    options = parse_options()
    report = Report(options.out, prepare(options.rehearse), options.rehearse)
    deadline = time.monotonic()
    for name in (name for name in STAGES if name in (options.stages or STAGES)):
        # What a stage has not used goes to the next, up to as much again.
        seconds, started = STAGES[name].seconds * options.patience, time.monotonic()
        deadline = min(max(deadline, started), started + seconds) + seconds
        run = run_speed if name == "speed" else run_tests
        with ThreadPoolExecutor(1 if name == "speed" else min(cores(), 10)) as pool:
            try:
                jobs = [pool.submit(run, job, options, deadline) for job in STAGES[name].jobs]
                for job in as_completed(jobs):
                    report.add(name, job.result(), time.monotonic() - started)
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                for process in list(_running):
                    end(process)
    print(f"\n{report.text()}\nThis is report.md in {options.out}, beside report.json and log.txt.")
    return 0 if report.has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
