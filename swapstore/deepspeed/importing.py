"""Makes the modules that `names` lists. They hold no code, and no package has DeepSpeed's name."""

import importlib
import importlib.metadata
import pkgutil
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from swapstore.deepspeed.names import INSTEAD, MODULES, VERSION
from swapstore.log import announce

_METADATA = (
    f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {VERSION}\n"
    "Summary: swapstore, standing in for DeepSpeed\n"
)


def lacking(name: str) -> str:
    """The message for a dotted name that is not offered."""
    advice = next((INSTEAD[p] for p in reversed(name.split(".")) if p in INSTEAD), None)
    return (
        f"This is swapstore, not DeepSpeed, and it has no {name}. "
        f"{advice or 'Use one of the names in its manual, docs/deepspeed.md'}."
    )


def resolve(root: str, path: str, name: str) -> Any:
    """The attribute `name` of the module at `path` below `root`."""
    inner = f"{path}.{name}".lstrip(".")
    if target := MODULES[path].get(name):
        return pkgutil.resolve_name(target)
    if inner in MODULES:
        return importlib.import_module(f"{root}.{inner}")
    raise AttributeError(lacking(f"{root}.{inner}"))


class Aliases:
    """A finder and loader of the modules, below `root`."""

    root = "swapstore"

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        root, _, inner = name.partition(".")
        if root != self.root:
            return None
        if inner in MODULES:
            return ModuleSpec(name, self, origin=__file__, is_package=True)  # type: ignore[arg-type]
        top = inner.partition(".")[0]
        if root == "deepspeed" or top in INSTEAD or (top in MODULES and top != "checkpoint"):
            raise ModuleNotFoundError(lacking(name))  # with a `name`, `from` would replace it
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        root, _, path = module.__name__.partition(".")
        names = [name for name in MODULES[path] if not name.startswith("_")]
        vars(module).update(
            __getattr__=lambda name: resolve(root, path, name),
            __dir__=lambda: names,
            __all__=names,
            __file__=__file__,
        )
        if module.__name__ == "deepspeed":
            announce("swapstore: standing in for DeepSpeed")


class StandIn(Aliases):
    """The same as `deepspeed`, with the package metadata that libraries look for."""

    root = "deepspeed"

    def find_distributions(self, context: Any) -> Iterator[importlib.metadata.Distribution]:
        if str(context.name).lower() == self.root:
            yield _Distribution()


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return _METADATA if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / str(path)
