"""Trains beside DeepSpeed and plain PyTorch, and writes the results into docs/performance.md.

Each run is its own process. The systems take turns, round after round, and medians are compared,
because a machine's speed drifts. DeepSpeed first runs at two sub-group sizes, and keeps the faster.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import report

LOSS_TOLERANCE = 1e-4
LOOSE_TOLERANCE = 5e-2  # the peers round bf16 masters differently, and compact state approximates
SUB_GROUPS = ("3e6", "1e7")
_LORA = "--accumulate 8 --checkpointing --lora"
_BF16 = "--dtype bf16 --tokens 8"
_BF16_PEERS = "deepspeed --reflow|deepspeed --state-bits 16"
_COMPACT = "--state-bits 8"
_EARLY = "--state-bits 8 --update-in-backward"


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
        return f"{self.system} {self.options} {self.own_options} --host-memory {self.budget}"

    @property
    def theirs(self) -> dict[str, str]:
        budget = f" --host-memory {self.budget}" if self.peer == "swapstore" else ""
        peers = self.peer.split("|") if self.peer else []
        return {peer: f"{peer} {self.options}{budget}" for peer in peers}

    @property
    def commands(self) -> list[str]:
        return [self.ours, *self.theirs.values()]

    @property
    def approximates(self) -> bool:
        return "--state-bits" in self.own_options


SUITES = {
    "speed": [
        Case("fp32, 32 tokens", "512MiB", "deepspeed", 2.0),
        Case("fp32, 32 tokens", "2GiB", "deepspeed", 2.5),
        Case("fp32, 32 tokens, 4 micro-batches", "512MiB", "deepspeed", 1.5, "--accumulate 4"),
        Case("fp32, 512 tokens", "512MiB", "torch", 0.8, "--tokens 512"),
        Case("fp32, 1024 tokens", "512MiB", "torch", 0.9, "--tokens 1024"),
        Case("fp32, 32 tokens", "6GiB", "torch", 0.9),
    ],
    "compact": [
        Case("fp32", "512MiB", "deepspeed", 2.0),
        Case("fp32, 8-bit state", "512MiB", "deepspeed", 3.0, "", _COMPACT),
        Case("fp32, 8-bit state", "512MiB", "torch", None, "", _COMPACT),
        Case("fp32, early", "512MiB", "deepspeed", 3.5, "--no-clip", _EARLY),
        Case("fp32, early", "512MiB", "torch", None, "--no-clip", _EARLY),
    ],
    "bf16": [
        Case("bf16", "512MiB", "deepspeed --reflow", 1.8, _BF16),
        Case("bf16, 8-bit state", "512MiB", _BF16_PEERS, 2.0, _BF16, _COMPACT),
        Case("bf16, 8-bit state", "512MiB", "torch", None, _BF16, _COMPACT),
        Case("bf16, early", "512MiB", options=f"{_BF16} --no-clip", own_options=_EARLY),
        Case(
            "bf16, early, 8 interleaved micro-batches",
            "512MiB",
            options=f"{_BF16} --no-clip --accumulate 8",
            own_options=f"{_EARLY} --interleave",
        ),
    ],
    "accumulation": [
        Case(name, "512MiB", peer, target, options, "" if "plain loop" in name else "--interleave")
        for name, peer, target, options in [
            ("8 micro-batches", "torch", 0.7, "--accumulate 8"),
            ("8 micro-batches", "deepspeed", 2.0, "--accumulate 8"),
            ("2, with checkpointing", None, None, "--accumulate 2 --checkpointing"),
            ("16, with checkpointing", None, None, "--accumulate 16 --checkpointing"),
            ("LoRA, 8, with checkpointing", None, None, _LORA),
            ("The same in a plain loop", None, None, _LORA),
        ]
    ],
    "service": [Case("fp32, 32 tokens", "512MiB", "swapstore", 0.85, system="service")],
    "budget": [Case("fp32, 32 tokens", f"{mib}MiB") for mib in (128, 512, 1024, 2048, 4096)],
    # The budget grows with the model, so that the same share of it is on disk.
    "size": [
        Case("7 layers", "168MiB", options="--layers 7"),
        Case("24 layers", "512MiB"),
        Case("19 wide layers", "1600MiB", options="--layers 19 --hidden 2048"),
        Case("1,111 narrow layers", "352MiB", "torch", 0.6, "--layers 1111 --hidden 128"),
    ],
}


def run(command: str, options: argparse.Namespace) -> dict:
    if command.startswith("deepspeed") and "--sub-group" not in command:
        sizes = [options.sub_group] if options.sub_group else SUB_GROUPS
        results = {size: run(f"{command} --sub-group {size}", options) for size in sizes}
        options.sub_group = min(results, key=lambda size: results[size]["step_s"])
        return results[options.sub_group]
    arguments = [*command.split(), "--steps", str(options.steps), "--dir", options.dir]
    arguments += ["--device", options.device]
    arguments += ["--device-memory", options.device_memory] if options.device_memory else []
    # DeepSpeed compiles its operators on first use, and looks for ninja on the path.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("workload.py"), *arguments],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{done.stderr[-3000:]}\n`{command}` failed.")
    result = json.loads(next(line for line in done.stdout.splitlines()[::-1] if line[:1] == "{"))
    print(f"{result['step_s']:6.2f} s a step, {result['peak_mib']:5} MiB: {command}", flush=True)
    return result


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=list(SUITES), action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-rounds", type=int, help="fewer, for all but fp32 at 32 tokens")
    parser.add_argument("--steps", type=int, default=7, help="of which the first two are untimed")
    parser.add_argument("--dir", default="/var/tmp", help="a folder on the drive to measure")
    parser.add_argument("--sub-group", help="DeepSpeed's sub_group_size; default: the faster one")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda only prints")
    parser.add_argument("--device-memory", help="swapstore's budget on the GPU")
    options = parser.parse_args()
    if min(options.rounds, options.long_rounds or 1) < 1 or options.steps < 3:
        parser.error("at least 1 round and 3 steps are needed")

    for suite in options.suite or SUITES:
        cases = SUITES[suite]
        runs = {command: [] for case in cases for command in case.commands}
        long = {command for case in cases if case.options for command in case.commands}
        for round_number in range(1, options.rounds + 1):
            for command, results in runs.items():
                if command not in long or round_number <= (options.long_rounds or options.rounds):
                    results.append(run(command, options))
            # After every round, so that stopping a long run early still leaves its results.
            rows = [compare(case, runs) for case in cases]
            table = report.publish(suite, rows, options.steps, options.device)
        print(table)


if __name__ == "__main__":
    main()
