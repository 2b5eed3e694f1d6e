"""The `swapstore` command. Commands import what they need when they run, so that help is quick."""

import typer

from swapstore.cli.bench import bench
from swapstore.cli.doctor import doctor
from swapstore.cli.plan import plan
from swapstore.cli.run import run
from swapstore.cli.serve import serve
from swapstore.cli.top import top
from swapstore.cli.verify import verify
from swapstore.errors import SwapError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(bench)
app.command()(plan)
app.command()(doctor)
app.command()(serve)
app.command()(top)
app.command()(verify)


@app.callback()
def _describe() -> None:
    """Train PyTorch models whose state is far larger than GPU memory and RAM."""


def main() -> None:
    try:
        app(prog_name="swapstore")
    except SwapError as error:
        typer.echo(f"swapstore: {error}", err=True)
        raise SystemExit(1) from None
