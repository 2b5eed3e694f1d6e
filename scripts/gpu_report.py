"""What gpu_check.py has found so far. The files are rewritten after each result."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

NAMES = {
    "swapstore-ram": "swapstore from RAM",
    "swapstore-disk": "swapstore from disk",
    "torch": "PyTorch, all on the GPU",
    "fsdp2": "FSDP2 with CPU offload",
}
TARGETS = {("fsdp2", 1): 1.5, ("fsdp2", 8): 1.5, ("torch", 8): 0.8}  # of swapstore from RAM
LOSS_TOLERANCE = 0.02  # the peers' bf16 weights have no masters


class Result(NamedTuple):
    job: str
    verdict: str
    notes: str
    output: str = ""
    figures: Sequence[dict] = ()


class Report:
    def __init__(self, folder: Path, machine: str, is_rehearsal: bool) -> None:
        self._folder, self._machine, self._is_rehearsal = folder, machine, is_rehearsal
        self._results: list[dict] = []
        self._figures: dict[tuple[str, int], dict] = {}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "log.txt").write_text("")
        print(machine, flush=True)
        self._write()

    @property
    def has_passed(self) -> bool:
        return all(result["verdict"] in ("passed", "skipped") for result in self._results)

    def add(self, stage: str, result: Result, seconds: float) -> None:
        job, verdict, notes, output, figures = result
        for new in figures:
            if wrong := self._wrong_losses(new):
                verdict, notes = "failed", wrong
            self._figures[new["system"], new["micro_batches"]] = new
        entry = {"stage": stage, "job": job, "verdict": verdict, "ended_s": round(seconds)}
        self._results.append(entry | {"notes": notes})
        with open(self._folder / "log.txt", "a") as log:
            log.write(f"===== {stage}: {job}: {verdict}\n{output}\n")
        self._write()
        print(f"{stage:12}{seconds:4.0f} s  {verdict:12}{job}  {notes}", flush=True)

    def text(self) -> str:
        header = "Stage", "Job", "Result", "Seconds into the stage", "Notes"
        parts = [self._machine + "\n", _table(header, (r.values() for r in self._results))]
        if self._figures:
            count = next(iter(self._figures.values()))["parameters"]
            header = ("System", "Tokens", "Step", "Peak GPU", "Peak RAM", "PCIe up", "PCIe down")
            parts += [
                f"{count / 1e6:,.0f}M parameters in bf16. Traffic is in bytes a parameter and step."
                + " A rehearsal's times mean nothing." * self._is_rehearsal
                + "\n",
                _table(
                    (*header, "Disk", "swapstore's speed from RAM (target)"), self._speed_rows()
                ),
            ]
        return "\n".join(parts)

    def _wrong_losses(self, new: dict) -> str | None:
        """Only a run's first workload starts from the same weights as the others'."""
        if not all(map(math.isfinite, new["losses"])):
            return "a loss is not finite"
        other = next(
            (f for (_, n), f in self._figures.items() if n == new["micro_batches"] == 1), {}
        )
        pairs = zip(new["losses"], other.get("losses", ()), strict=False)
        if not all(math.isclose(*pair, rel_tol=LOSS_TOLERANCE) for pair in pairs):
            return f"the losses differ from those of {NAMES[other['system']]}"
        return None

    def _speed_rows(self) -> Iterator[list[str]]:
        for (system, count), run in sorted(self._figures.items(), key=lambda pair: pair[0][1]):
            ours, target, ratio = self._figures.get(("swapstore-ram", count)), "", ""
            if ours and ours is not run:
                ratio = f"{(value := run['step_s'] / ours['step_s']):.2f}"
                if (wanted := TARGETS.get((system, count))) and not self._is_rehearsal:
                    target = f" ({wanted}{', missed' * (value < wanted)})"
            yield [
                NAMES[system],
                f"{count} x {run['tokens']}",
                f"{run['step_s']:.2f} s",
                *(f"{run[key]:,} MiB" if run[key] else "" for key in ("gpu_mib", "host_mib")),
                *(f"{run[f'{key}_per_parameter']:.1f}" for key in ("up", "down", "disk")),
                ratio + target,
            ]

    def _write(self) -> None:
        data = {"machine": self._machine, "rehearsal": self._is_rehearsal, "results": self._results}
        data["speed"] = list(self._figures.values())
        (self._folder / "report.json").write_text(json.dumps(data, indent=1))
        (self._folder / "report.md").write_text(self.text())


def _table(header: Sequence[str], rows: Iterator) -> str:
    lines = header, ["---"] * len(header), *rows
    cells = ([str(cell).replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)
