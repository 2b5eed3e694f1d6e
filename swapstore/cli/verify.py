"""`swapstore verify`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from swapstore.errors import SwapError
from swapstore.sizes import format_size


def verify(
    path: Annotated[Path, typer.Argument(help="A checkpoint's folder.", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Check every byte of a checkpoint. Exits with 1 if it could not be loaded."""
    from swapstore.checkpoint import reader

    try:
        manifest = reader.verify(path)
    except SwapError as error:
        if as_json:
            typer.echo(json.dumps({"ok": False, "path": str(path), "error": str(error)}, indent=2))
        raise
    files = manifest.files.values()
    size, on_disk = sum(f.size for f in files), sum(f.size_on_disk for f in files)
    optimizer = manifest.optimizer.kind if manifest.optimizer else None
    if as_json:
        result = {"ok": True, "path": str(path), "version": manifest.version}
        result |= {"tensors": len(manifest.tensors), "optimizer": optimizer}
        typer.echo(json.dumps(result | {"bytes": size, "bytes_on_disk": on_disk}, indent=2))
        return
    packed = f" compressed to {format_size(on_disk)}" if any(f.frames for f in files) else ""
    typer.echo(
        f"{str(path)!r} is whole: format version {manifest.version}, {len(manifest.tensors):,} "
        f"tensors, {format_size(size)}{packed}, optimizer: {optimizer!r}."
    )
