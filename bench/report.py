"""Writes measured tables, and the chart, into their marked places in docs/performance.md."""

import argparse
import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).resolve().parent.parent / "docs"
PEER_NAMES = {
    "deepspeed": "DeepSpeed",
    "deepspeed --reflow": "DeepSpeed with Reflow",
    "deepspeed --state-bits 16": "DeepSpeed with bf16 state",
    "torch": "PyTorch in RAM",
    "swapstore": "Embedded",
}


class Row(NamedTuple):
    name: str
    budget: str
    ours: dict
    peer_name: str | None
    peer: dict | None
    target: float | None


def publish(suite: str, rows: list[Row], options: argparse.Namespace) -> str:
    packages = ["torch", *{"deepspeed"} & {str(row.peer_name).split()[0] for row in rows}]
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    method = f"Medians over the runs; {machine()}; {versions}."
    if "deepspeed" in packages:
        method += f" DeepSpeed's `sub_group_size` is {options.sub_group}."
    cells = [_cells(suite, row) for row in rows]
    if options.device != "cpu":  # the page's tables and targets are the CPU's
        return _table(cells, f"On {rows[0].ours['device']}. {method}")
    if suite == "headline":
        _draw_chart(rows)
    return write_section(suite, cells, method)


def _table(rows: list[dict[str, str]], method: str) -> str:
    columns = list(max(rows, key=len))
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{method}\n"


def write_section(name: str, rows: list[dict[str, str]], method: str) -> str:
    text = _table(rows, method)
    page = DOCS / "performance.md"
    place = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.S)
    page.write_text(place.sub(lambda _: text, page.read_text(), count=1))
    return text


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else os.uname().machine}"


def ratio_cell(ratio: float, target: float | None) -> str:
    if target is None:
        return f"{ratio:.2f}"
    return f"**{ratio:.2f}** ({target}{'' if ratio >= target else ', missed'})"


def _cells(suite: str, row: Row) -> dict[str, str]:
    ours = row.ours
    cells = {"Workload": row.name}
    if suite == "size":
        cells["Parameters"] = f"{ours['parameters'] / 1e6:,.0f}M in {ours['tensors']:,} tensors"
    cells |= {
        "Budget": row.budget,
        "Runs": str(ours["runs"]),
        "Step": f"{ours['step_s']:.2f} s",
        "Peak RAM": f"{ours['peak_mib']:,} MiB",
        "Disk bytes per parameter": f"{ours['bytes_per_parameter']:.1f}",
    }
    if suite == "accumulation":
        cells["Of those, read"] = f"{ours['read_per_parameter']:.1f}"
    if suite == "compact":
        cells["Swap space per parameter"] = f"{ours['swap_per_parameter']:.1f}"
    if suite == "size":
        cells["Time per parameter"] = f"{1e9 * ours['step_s'] / ours['parameters']:.1f} ns"
    if peer := row.peer:
        cells["Peer"] = (
            f"{PEER_NAMES[row.peer_name]}: {peer['step_s']:.2f} s, {peer['peak_mib']:,} MiB"
        )
        cells["Ratio (target)"] = ratio_cell(peer["step_s"] / ours["step_s"], row.target)
    return cells


def _draw_chart(rows: list[Row]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    colours = {"swapstore": "#1f6fb2", "DeepSpeed": "#d9822b", "PyTorch in RAM": "#8a8f98"}
    measures = ("step_s", 1, "Seconds per step"), ("peak_mib", 1024, "Peak RAM, GiB")
    legend = {}
    for panel, (key, unit, title) in zip(panels, measures, strict=True):
        for position, row in enumerate(rows):
            peer = PEER_NAMES[row.peer_name.split()[0]]
            pair = (-0.2, "swapstore", row.ours), (0.2, peer, row.peer)
            for shift, system, result in pair:
                bar = panel.barh(position + shift, result[key] / unit, 0.38, color=colours[system])
                panel.bar_label(bar, fmt="%.1f", padding=2, fontsize=8)
                legend[system] = bar
        panel.set_title(title, fontsize=10)
        panel.margins(x=0.08)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [row.name for row in rows])
    panels[0].invert_yaxis()
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(DOCS / "performance.png", dpi=110)
