"""Checks that 16-bit and 8-bit state learn as well as 32-bit, and writes docs/learning.md.

Each finished run is kept under build/learning, so an interrupted benchmark carries on where it
stopped. A change to the tasks, the optimizers or the kernels starts it afresh.
"""

import argparse
import hashlib
import itertools
import json
import os
import platform
import re
import statistics
import sys
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import learning_tasks
import report
import torch
import transformers
from learning_tasks import TASKS, Curve, Task
from matplotlib.figure import Figure

import swapstore

BETAS = (0.999, 0.95)
BITS = (32, 16, 8)
SEEDS = (0, 1, 2)
TOLERANCE = 0.005


@dataclass(frozen=True)
class Comparison:
    task: Task
    beta2: float
    curves: dict[int, list[Curve]]  # by state_bits, one for each seed

    def losses(self, bits: int) -> list[float]:
        return [curve[-1][1] for curve in self.curves[bits]]

    def gap(self, bits: int) -> float:
        """How far the mean loss is above that of 32-bit state, as a share of it."""
        return statistics.fmean(self.losses(bits)) / statistics.fmean(self.losses(32)) - 1

    def allowed(self) -> float:
        exact = self.losses(32)
        return max((max(exact) - min(exact)) / statistics.fmean(exact), TOLERANCE)

    def passes(self, bits: int) -> bool:
        return abs(self.gap(bits)) <= self.allowed()


def versions() -> str:
    packages = (f"{name} {version(name)}" for name in ("torch", "transformers"))
    return ", ".join([f"Python {platform.python_version()}", *packages])


def fingerprint() -> str:
    package = Path(swapstore.__file__).parent
    patterns = "optim/*.py", "kernels/*.py", "kernels/*.so"
    files = [Path(learning_tasks.__file__), *sorted(f for p in patterns for f in package.glob(p))]
    contents = b"".join(file.read_bytes() for file in files)
    return hashlib.sha256(versions().encode() + contents).hexdigest()[:12]


def curve_of(folder: Path, task: Task, beta2: float, bits: int, seed: int) -> Curve:
    name = f"{task.name}, beta2 {beta2}, {bits} bits, seed {seed}"
    path = folder / f"{name}.json"
    start = time.process_time()
    if not path.exists():
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(learning_tasks.train(task, beta2, bits, seed)))
        partial.replace(path)
    curve = json.loads(path.read_text())
    print(f"{name}: {curve[-1][1]:.4f} ({time.process_time() - start:.0f} s of CPU)", flush=True)
    return curve


def compare(folder: Path, task: Task, beta2: float) -> Comparison:
    curves = {bits: [curve_of(folder, task, beta2, bits, seed) for seed in SEEDS] for bits in BITS}
    return Comparison(task, beta2, curves)


def cells_of(comparison: Comparison) -> dict[str, str]:
    cells = {"Task": comparison.task.name, "β₂": str(comparison.beta2)}
    for bits in BITS:
        losses = comparison.losses(bits)
        mean = f"{statistics.fmean(losses):.4f}"
        if bits == 32:
            cells["32 bits (exact)"] = f"{mean} ({min(losses):.4f} to {max(losses):.4f})"
            cells["Allowed"] = f"±{comparison.allowed():.2%}"
        else:
            verdict = "passes" if comparison.passes(bits) else "**fails**"
            cells[f"{bits} bits"] = f"{mean} ({comparison.gap(bits):+.3%}), {verdict}"
    return cells


def draw(comparisons: list[Comparison]) -> None:
    """The curves lie on top of each other, so a second row magnifies their differences."""
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    panels = figure.subplots(2, len(comparisons), sharex="col")
    styles = {32: ("#8a8f98", "-"), 16: ("#d9822b", "--"), 8: ("#1f6fb2", ":")}
    for comparison, (upper, lower) in zip(comparisons, panels.T, strict=True):
        steps = comparison.task.measure_at
        losses = {b: torch.tensor(c, dtype=float)[..., 1] for b, c in comparison.curves.items()}
        for bits, (colour, dashes) in styles.items():
            label = f"state_bits={bits}"
            upper.plot(steps, losses[bits].mean(0), dashes, color=colour, lw=2, label=label)
            lower.plot(steps, 100 * (losses[bits] / losses[32].mean(0) - 1).T, dashes, color=colour)
        upper.set_title(f"{comparison.task.name}, β₂ = {comparison.beta2}", fontsize=9)
        lower.set_xlabel("Step")
    for panel in panels.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=8)
    panels[0, 0].set_ylabel("Held-out loss,\nmean of the seeds")
    panels[1, 0].set_ylabel("Each seed, % above\nthe 32-bit mean")
    legend = panels[0, 0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(BITS), frameon=False)
    figure.savefig(report.DOCS / "learning.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = report.DOCS.parent / "build/learning"
    parser.add_argument("--dir", type=Path, default=default, help="where finished runs are kept")
    folder = parser.parse_args().dir / fingerprint()
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # so that the losses do not depend on the number of cores
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    comparisons = [compare(folder, *case) for case in itertools.product(TASKS, BETAS)]
    draw(comparisons)
    rows = [cells_of(comparison) for comparison in comparisons]
    method = f"Final held-out loss, as the mean of {len(SEEDS)} seeds; {versions()}."
    text = report._table(rows, method)
    page = report.DOCS / "learning.md"
    place = re.compile(r"(?<=<!-- learning -->\n).*?(?=<!-- end -->)", re.S)
    page.write_text(place.sub(lambda _: text, page.read_text(), count=1))
    print(f"\n{text}")
    if not all(comparison.passes(bits) for comparison in comparisons for bits in BITS):
        sys.exit("A format's held-out loss is too far from that of 32-bit state.")


if __name__ == "__main__":
    main()
