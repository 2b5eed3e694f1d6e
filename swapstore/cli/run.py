"""`swapstore run`: becomes the command, in an environment where `deepspeed` is swapstore."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from swapstore import deepspeed, running
from swapstore.errors import ConfigError
from swapstore.sizes import parse_size

_PATH = Path(deepspeed.__file__).with_name("path")
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as shells exit


def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND...", show_default=False)],
    nvme_path: Annotated[
        list[str] | None, typer.Option(help="A folder to swap to. Repeat it for more drives.")
    ] = None,
    host_memory: Annotated[str | None, typer.Option(help="Each rank's pool, as 8GiB.")] = None,
    device_memory: Annotated[str | None, typer.Option(help="Weights to keep on a GPU.")] = None,
    interleave: Annotated[
        bool, typer.Option("--interleave", help="Interleave a Trainer's micro-batches.")
    ] = False,
    state_bits: Annotated[int | None, typer.Option(help="32, 16 or 8, for the moments.")] = None,
    update_in_backward: Annotated[
        bool, typer.Option("--update-in-backward", help="Never store gradients.")
    ] = False,
    no_clip: Annotated[bool, typer.Option("--no-clip", help="Turn clipping off.")] = False,
) -> None:
    """Run a command that was written for DeepSpeed on swapstore. Options override its config."""
    if state_bits not in (None, 32, 16, 8):
        raise ConfigError(f"--state-bits is 32, 16 or 8, not {state_bits}.")
    if "" in (nvme_path or ()):
        raise ConfigError("--nvme-path is empty. Name a folder on the drive.")
    chosen: dict[str, Any] = {
        "swapstore.host_memory": _size(host_memory, "--host-memory"),
        "swapstore.device_memory": _size(device_memory, "--device-memory"),
        "swapstore.interleave": interleave or None,
        "swapstore.state_bits": state_bits,
        "swapstore.update_in_backward": update_in_backward or None,
        "gradient_clipping": 0 if no_clip else None,
    }
    if nvme_path:
        folders = [os.path.abspath(os.path.expanduser(folder)) for folder in nvme_path]
        for section in ("offload_param", "offload_optimizer"):
            chosen[f"zero_optimization.{section}"] = {"device": "nvme", "nvme_path": folders}
    overrides = running.overrides() | {key: v for key, v in chosen.items() if v is not None}
    environment = os.environ | {
        running.VARIABLE: json.dumps(overrides),
        "SWAPSTORE_PYTHON": sys.executable,
        "PYTHONPATH": _before(os.environ.get("PYTHONPATH"), _PATH),
        "PATH": _before(os.environ.get("PATH", os.defpath), _PATH / "bin"),
    }
    if command[0] == "deepspeed":
        command = [sys.executable, "-P", "-m", "swapstore.deepspeed.launcher", *command[1:]]
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        typer.echo(f"swapstore: Cannot run {command[0]!r}: {reason}.", err=True)
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
        raise typer.Exit(status) from None


def _size(text: str | None, option: str) -> int | None:
    return None if text is None else parse_size(text, option)


def _before(paths: str | None, first: Path) -> str:
    return f"{first}{os.pathsep}{paths}" if paths else str(first)
