"""Where commands print their tables."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


def plain_console() -> "Console":
    """Paths and names are users' text, so nothing in them is taken for markup or emoji."""
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False)
