"""`swapstore doctor`: options and output. `probes` does the trying."""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from swapstore.cli.console import plain_console
from swapstore.errors import SwapError
from swapstore.log import logger
from swapstore.paths import borrowed_folders
from swapstore.sizes import format_size

if TYPE_CHECKING:
    from swapstore.cli.probes import Finding
    from swapstore.engine.config import Config


def doctor(
    path: Annotated[
        Path | None,
        typer.Argument(help="A folder to swap in; by default the config's, or this one."),
    ] = None,
    config: Annotated[Path | None, typer.Option(help="Explain this config too.")] = None,
    ranks: Annotated[int, typer.Option(min=1, help="That the config is meant for.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Try all that training needs of this machine. Exits with 1 only if it cannot work."""
    from swapstore.cli import probes

    logger.setLevel(logging.ERROR)  # the findings say the same
    findings, settings = _read(config, ranks) if config else ([], None)
    folders = [str(path)] if path else settings.folders_for(0) if settings else [os.getcwd()]
    with borrowed_folders(list(map(Path, folders))):
        findings += [finding for folder in folders for finding in probes.of_drive(folder)]
    findings += probes.of_machine(
        settings.swapstore.host_memory if settings else None, bool(folders)
    )
    works = all(finding.status != "error" for finding in findings)
    if as_json:
        typer.echo(json.dumps({"ok": works, "findings": [f._asdict() for f in findings]}, indent=2))
    else:
        _show(findings, works)
    raise typer.Exit(not works)


def _read(path: Path, ranks: int) -> "tuple[list[Finding], Config | None]":
    from swapstore.cli.probes import Finding
    from swapstore.engine.config.loading import load_for, remarks_on

    try:
        config = load_for(path, ranks)
    except SwapError as error:
        return [Finding("config", "error", str(error), "Correct the config.")], None
    findings = [Finding("config", "ok", line) for line in _explain(config, ranks)]
    for text, matters in remarks_on(path):
        fix = "Correct or remove it." if matters else None
        findings.append(Finding("config", "warning" if matters else "ok", text, fix))
    if server := config.swapstore.server:
        findings.append(_service(server))
    return findings, config


def _explain(config: "Config", ranks: int) -> Iterator[str]:
    pool = config.swapstore.host_memory
    where = (
        f"RAM and {', '.join(map(repr, config.nvme_paths))}" if config.nvme_paths else "RAM only"
    )
    if config.swapstore.server:
        yield f"State lives in the service at {config.swapstore.server!r}."
    else:
        yield f"State lives in {where}, with {format_size(pool) if pool else 'the default'} pool."
    total, micro, steps = config.batches(ranks)
    yield f"A batch of {total} is {steps} micro-batches of {micro} on each of {ranks} ranks."
    precision = "the model's precision" if config.precision_is_auto else config.precision
    clipping = (
        f"clipping at {config.gradient_clipping}" if config.gradient_clipping else "no clipping"
    )
    optimizer = config.optimizer.type if config.optimizer else "the script's optimizer"
    scheduler = f" and {config.scheduler.type}" if config.scheduler else ""
    yield f"It trains in {precision}, by {optimizer}{scheduler}, with {clipping}."
    if config.auto:
        yield f'Filled by a Trainer, and else by default ("auto"): {", ".join(config.auto)}'


def _service(socket: str) -> "Finding":
    from swapstore.cli.probes import Finding
    from swapstore.service import connect

    try:
        with connect(socket) as store:
            return Finding("service", "ok", f"connected to {store!r}")
    except SwapError as error:
        return Finding("service", "error", str(error), "Start `swapstore serve` as this user.")


def _show(findings: "list[Finding]", works: bool) -> None:
    from rich.table import Table
    from rich.text import Text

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
