"""`swapstore doctor`: options and output. `probes` does the trying."""

import json
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table
from rich.text import Text

from swapstore.cli.console import plain_console
from swapstore.log import logger
from swapstore.paths import temporary_folders

if TYPE_CHECKING:
    from swapstore.cli.probes import Finding


def doctor(
    path: Annotated[
        Path | None,
        typer.Argument(help="A folder to swap in; by default the config's, or this one."),
    ] = None,
    config: Annotated[Path | None, typer.Option(help="Explain this config too.")] = None,
    ranks: Annotated[int, typer.Option(min=1, help="That the config is meant for.")] = 1,
    device: Annotated[str | None, typer.Option(help="Train on this GPU too, as cuda.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Try all that training needs of this machine. Exits with 1 only if it cannot work."""
    from swapstore.cli import probes

    logger.setLevel(logging.ERROR)  # the findings say the same
    findings, settings = probes.of_config(config, ranks) if config else ([], None)
    folders = [str(path)] if path else settings.folders_for(0) if settings else [os.getcwd()]
    with temporary_folders(list(map(Path, folders))):
        findings += [finding for folder in folders for finding in probes.of_drive(folder)]
        pool = settings.swapstore.host_memory if settings else None
        can_swap = folders and all(finding.status != "error" for finding in findings)
        findings += probes.of_machine(pool, bool(folders))
        if device is not None:
            from swapstore.cli.device_probes import of_device

            findings += of_device(device, folders[0] if can_swap else None)
    works = all(finding.status != "error" for finding in findings)
    if as_json:
        typer.echo(json.dumps({"ok": works, "findings": [f._asdict() for f in findings]}, indent=2))
    else:
        _show(findings, works)
    raise typer.Exit(not works)


def _show(findings: "list[Finding]", works: bool) -> None:
    colours = {"ok": "green", "warning": "yellow", "error": "red"}
    table = Table(show_header=False, box=None)
    for _ in range(3):
        table.add_column(overflow="fold")
    for check, status, finding, fix in findings:
        table.add_row(Text(status, colours[status]), check, finding + f"\nFix: {fix}" * bool(fix))
    console = plain_console()
    console.print(table)
    console.print(
        "Training can work here." if works else "Training cannot work until that is fixed."
    )
