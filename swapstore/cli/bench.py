"""`swapstore bench`: options and output. `bandwidth` does the measuring."""

import dataclasses
import itertools
import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from swapstore.cli.console import plain_console
from swapstore.errors import ConfigError
from swapstore.paths import temporary_folders
from swapstore.sizes import KIB, MIB, format_size, parse_size

_SWEPT_SIZES = (256 * KIB, MIB, 4 * MIB, 16 * MIB)
_SWEPT_DEPTHS = (4, 16, 64)
_MAX_SECONDS = 600


def bench(
    paths: Annotated[
        list[Path], typer.Argument(help="A folder on each drive.", show_default=False)
    ],
    size: Annotated[
        str | None,
        typer.Option(
            help="Data to cycle through. By default 2GiB a drive, or half of what is free."
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(help="Time for each measurement.")] = 2.5,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Find the best request size and queue depth.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Measure swap bandwidth and latency through the pool, checksums and direct I/O."""
    from swapstore.cli import bandwidth

    if not 0 < seconds <= _MAX_SECONDS:
        raise ConfigError(f"--seconds {seconds} is not between 0 and {_MAX_SECONDS}.")
    wanted = None if size is None else parse_size(size, "--size")
    errors = Console(stderr=True)
    errors.quiet = not errors.is_terminal  # an older rich ends even a disabled bar with a newline
    result: dict[str, Any]
    with (
        temporary_folders(paths),
        Progress(console=errors, transient=True, disable=errors.quiet) as progress,
    ):
        data_size = bandwidth.choose_size(paths, wanted)
        settings = list(itertools.product(_SWEPT_SIZES, _SWEPT_DEPTHS))
        task = progress.add_task("", total=len(settings) if sweep else len(bandwidth.STAGES))
        stages = itertools.count()

        def report(stage: str) -> None:
            progress.update(task, description=stage, completed=next(stages))

        if sweep:
            trials = []
            for request_size, depth in settings:
                report(f"{format_size(request_size)}, depth {depth}")
                trials.append(bandwidth.trial(paths, data_size, seconds / 10, request_size, depth))
            # Training reads and writes about as much, so the time for one byte of each decides.
            best = min(trials, key=lambda trial: 1 / trial.read_gb_s + 1 / trial.write_gb_s)
            aio = {"block_size": best.request_size, "queue_depth": best.queue_depth}
            result = dataclasses.asdict(best) | {"aio": aio}
            result["trials"] = [dataclasses.asdict(trial) for trial in trials]
        else:
            result = dataclasses.asdict(bandwidth.measure(paths, data_size, seconds, report))

    if as_json:
        typer.echo(json.dumps(result, indent=2))
        return
    console = plain_console()
    console.print(f"Swapping to {', '.join(map(str, paths))}")
    console.print(_sweep_table(result) if sweep else _table(result))
    if sweep:
        console.print("The best, for your config:")
        typer.echo(f'"aio": {json.dumps(result["aio"])}')
    else:
        io = f"{result['backend']}, {'direct' if result['direct'] else 'buffered'}"
        console.print(f"{io}, checksums on, {format_size(result['data_bytes'])} of data")


def _table(result: dict[str, Any]) -> Table:
    table = Table("", "GB/s", "64 KiB latency, median", "99th percentile")
    for name in ("write", "read", "mixed"):
        latency = result.get(f"{name}_latency_ms")
        cells = [f"{latency[key]:.2f} ms" for key in ("median", "p99")] if latency else []
        table.add_row(name, f"{result[f'{name}_gb_s']:.2f}", *cells)
    return table


def _sweep_table(result: dict[str, Any]) -> Table:
    table = Table("Request size", "Queue depth", "Write GB/s", "Read GB/s")
    for trial in result["trials"]:
        speeds = f"{trial['write_gb_s']:.2f}", f"{trial['read_gb_s']:.2f}"
        table.add_row(format_size(trial["request_size"]), str(trial["queue_depth"]), *speeds)
    return table
