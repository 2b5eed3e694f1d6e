"""Trains beside DeepSpeed and plain PyTorch, and writes the results into docs/performance.md.

Each run is its own process. The systems take turns, round after round, and medians are compared,
because a machine's speed drifts. DeepSpeed first runs at two sub-group sizes, and keeps the faster.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import report

HERE = Path(__file__).parent
# DeepSpeed compiles its operators on first use, and looks for ninja on the path.
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
LOSS_TOLERANCE = 1e-4
LOOSE_TOLERANCE = 5e-2  # the peers round bf16 masters differently, and compact state approximates
SUB_GROUPS = ("3e6", "1e7")
_EIGHT = "--accumulate 8 --steps 4"
_LORA = f"{_EIGHT} --checkpointing --lora"
_BF16 = "--dtype bf16 --tokens 8"
_BF16_PEERS = "deepspeed --reflow|deepspeed --state-bits 16"
_COMPACT = "--state-bits 8"
_EARLY = "--state-bits 8 --update-in-backward"


def _command(*parts: str) -> str:
    return " ".join(filter(None, parts))


@dataclass(frozen=True)
class Case:
    name: str
    budget: str
    peer: str | None = None  # or several, between bars, of which the fastest counts
    target: float | None = None
    options: str = ""  # for both sides
    own_options: str = ""
    system: str = "swapstore"

    @property
    def ours(self) -> str:
        return _command(self.system, self.options, self.own_options, "--host-memory", self.budget)

    @property
    def theirs(self) -> dict[str, str]:
        budget = f"--host-memory {self.budget}" * (self.peer == "swapstore")
        peers = self.peer.split("|") if self.peer else []
        return {peer: _command(peer, self.options, budget) for peer in peers}

    @property
    def commands(self) -> list[str]:
        return [self.ours, *self.theirs.values()]

    @property
    def approximates(self) -> bool:
        return "--state-bits" in self.own_options


SUITES = {
    "headline": [
        Case("fp32, 32 tokens", "512MiB", "deepspeed", 2.0),
        Case("bf16, 8 tokens", "512MiB", "deepspeed --reflow", 1.8, _BF16),
        Case("bf16, 8 tokens, 8-bit state", "512MiB", _BF16_PEERS, 2.0, _BF16, _COMPACT),
        Case("fp32, 512 tokens", "512MiB", "torch", 0.8, "--tokens 512"),
        Case(
            "fp32, 8 x 32 tokens, interleaved", "512MiB", "deepspeed", 2.0, _EIGHT, "--interleave"
        ),
    ],
    "speed": [
        Case("fp32, 32 tokens", "2GiB", "deepspeed", 2.5),
        Case("fp32, 32 tokens", "6GiB", "torch", 0.9),
        Case("fp32, 1024 tokens", "512MiB", "torch", 0.9, "--tokens 1024"),
    ],
    "compact": [
        Case("fp32, 8-bit state", "512MiB", "deepspeed", 3.0, "", _COMPACT),
        Case("fp32, early", "512MiB", "deepspeed", 3.5, "--no-clip", _EARLY),
        Case("bf16, early", "512MiB", options=f"{_BF16} --no-clip", own_options=_EARLY),
        Case(
            "bf16, early, 8 interleaved micro-batches",
            "512MiB",
            options=f"{_BF16} --no-clip {_EIGHT}",
            own_options=f"{_EARLY} --interleave",
        ),
    ],
    "accumulation": [
        Case(name, "512MiB", peer, target, options, "" if "plain loop" in name else "--interleave")
        for name, peer, target, options in [
            ("4 micro-batches in a plain loop", "deepspeed", 1.5, "--accumulate 4 --steps 4"),
            ("8 micro-batches", "torch", 0.7, _EIGHT),
            ("2, with checkpointing", None, None, "--accumulate 2 --checkpointing"),
            ("16, with checkpointing", None, None, "--accumulate 16 --steps 4 --checkpointing"),
            ("LoRA, 8, with checkpointing", None, None, _LORA),
            ("The same in a plain loop", None, None, _LORA),
        ]
    ],
    "service": [Case("fp32, 32 tokens", "512MiB", "swapstore", 0.85, system="service")],
    "budget": [Case("fp32, 32 tokens", f"{mib}MiB") for mib in (128, 1024, 4096)],
    "size": [
        Case("7 layers", "168MiB", options="--layers 7"),
        Case("19 wide layers", "1600MiB", options="--layers 19 --hidden 2048"),
        Case("39 wide layers", "1GiB", options="--layers 39 --hidden 2048 --steps 4"),
        Case("1,111 narrow layers", "352MiB", "torch", 0.6, "--layers 1111 --hidden 128"),
    ],
}


def run(command: str, options: argparse.Namespace) -> dict:
    if command.startswith("deepspeed") and "--sub-group" not in command:
        sizes = [options.sub_group] if options.sub_group else SUB_GROUPS
        results = {size: run(f"{command} --sub-group {size}", options) for size in sizes}
        options.sub_group = min(results, key=lambda size: results[size]["step_s"])
        return results[options.sub_group]
    started = time.monotonic()
    arguments = ["--steps", str(options.steps), "--dir", options.dir, *command.split()]
    arguments += ["--device", options.device]
    arguments += ["--device-memory", options.device_memory] if options.device_memory else []
    done = subprocess.run(
        [sys.executable, HERE / "workload.py", *arguments],
        env=os.environ | {"PATH": PATH},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{done.stderr[-3000:]}\n`{command}` failed.")
    result = json.loads(next(line for line in done.stdout.splitlines()[::-1] if line[:1] == "{"))
    print(f"{result['step_s']:6.2f} s a step, {result['peak_mib']:5} MiB: {command}", flush=True)
    return result | {"took_s": time.monotonic() - started}


def summarize(runs: list[dict]) -> dict:
    medians = {
        key: statistics.median(run[key] for run in runs)
        for key in ("step_s", "bytes_per_parameter")
    }
    peak = max(run["peak_mib"] for run in runs)
    return runs[0] | medians | {"peak_mib": peak, "runs": len(runs)}


def compare(case: Case, runs: dict[str, list[dict]]) -> report.Row:
    ours = summarize(runs[case.ours])
    peers = {name: summarize(runs[command]) for name, command in case.theirs.items()}
    is_loose = case.approximates or "bf16" in case.options
    for name, peer in peers.items():
        gap = max(abs(a - b) for a, b in zip(ours["losses"], peer["losses"], strict=True))
        if not gap <= (LOOSE_TOLERANCE if is_loose else LOSS_TOLERANCE):
            sys.exit(f"{case.name}: the losses differ from {name}'s by {gap}.")
    fastest = min(peers, key=lambda name: peers[name]["step_s"], default=None)
    label = case.name + " (approximates)" * case.approximates
    return report.Row(label, case.budget, ours, fastest, peers.get(fastest), case.target)


def measure(
    suite: str, runs: dict[str, list[dict]], rounds: int, end: float, options: argparse.Namespace
) -> None:
    """Runs each command once, if no earlier suite has, and again only if that is over by `end`."""
    cases = SUITES[suite]
    for number in range(1, rounds + 1):
        for case in cases:
            due = [command for command in case.commands if len(runs[command]) < number]
            seconds = sum(runs[command][-1]["took_s"] for command in due if runs[command])
            if number == 1 or time.monotonic() + 1.25 * seconds < end:
                for command in due:
                    runs[command].append(run(command, options))
        # After every round, so that stopping a long run early still leaves its results.
        table = report.publish(suite, [compare(case, runs) for case in cases], options)
    print(table)


def measure_the_rest(folder: str) -> None:
    environment = os.environ | {"PATH": PATH, "BENCH_DIR": folder}
    parts = "-m", "pytest", HERE, "-o", f"pythonpath={HERE}"
    for arguments in (parts, (HERE / "frozen.py", "--rounds", "1")):
        subprocess.run([sys.executable, *arguments], env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--all", action="store_true", help="every table, and not only the headline one")
    add("--suite", choices=list(SUITES), action="append", help="just these tables")
    add("--rounds", type=int, help="default: 1, and for the headline up to 3 as time allows")
    add("--minutes", type=float, default=19, help="that time (default: %(default)s)")
    add("--steps", type=int, default=5, help="of which the first two are untimed")
    add("--dir", default="/var/tmp", help="a folder on the drive to measure")
    add("--sub-group", help="DeepSpeed's sub_group_size; default: the faster one")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda only prints")
    add("--device-memory", help="swapstore's budget on the GPU")
    options = parser.parse_args()
    if (options.rounds is not None and options.rounds < 1) or options.steps < 3:
        parser.error("at least 1 round and 3 steps are needed")

    runs: dict[str, list[dict]] = defaultdict(list)
    end = math.inf if options.rounds else time.monotonic() + 60 * options.minutes
    for suite in options.suite or (SUITES if options.all else ["headline"]):
        measure(suite, runs, options.rounds or (3 if suite == "headline" else 1), end, options)
    if options.all:
        measure_the_rest(options.dir)


if __name__ == "__main__":
    main()
