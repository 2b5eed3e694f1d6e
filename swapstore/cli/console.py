"""How commands print their tables."""

from collections.abc import Mapping

from rich.console import Console
from rich.table import Table


def plain_console() -> Console:
    """A console without markup or emoji, since paths and names are users' text."""
    return Console(markup=False, highlight=False, emoji=False)


def table_of(rows: Mapping[str, str]) -> Table:
    """A table of names and values, without the rows whose value is empty."""
    table = Table(show_header=False)
    for name, value in rows.items():
        if value:
            table.add_row(name, value)
    return table
