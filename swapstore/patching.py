"""Declares and installs changes to other people's code and to the process.

A `Patch` is checked before it is applied. If this version of its package lacks a name, the patch
is left out, and the calls that depend on it raise. `docs/process-effects.md` lists every patch.
"""

import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from swapstore.errors import ConfigError

Function = Callable[..., Any]


@dataclass(eq=False)
class Patch:
    """One change. Names are dotted paths inside `module`, and "a|b" is whichever of them exist."""

    feature: str
    what: str
    why: str
    when: str = "From the first `offload` or `building`"
    module: str = "torch"  # never imported for the patch, which waits until something else does
    wraps: Mapping[str, Callable[[Function], Function]] = field(default_factory=dict)
    action: Callable[[], object] | None = None  # any change that is not a wrapper
    needs: Sequence[str] = ()  # other names that it uses
    optional: bool = False  # results are right without it, so it wraps whatever it finds
    # If a name is missing, each of these raises instead when its test holds for its arguments.
    refuses: Mapping[str, Callable[..., bool]] = field(default_factory=dict)
    way_round: str = ""  # the end of that error's last sentence
    missing: list[str] = field(default_factory=list, init=False)
    is_checked: bool = field(default=False, init=False)

    def require(self) -> None:
        """Raises `ConfigError` if a name was found missing."""
        if self.missing:
            package = self.module.partition(".")[0]
            raise ConfigError(
                f"swapstore cannot support {self.feature} with {package} "
                f"{sys.modules[package].__version__}, which has no {', '.join(self.missing)}. "
                f"Use another version of {package}{self.way_round}."
            )

    def _apply(self) -> None:
        with _lock:
            if self.is_checked:
                return
            self.is_checked = True
            absent = [names for names in (*self.wraps, *self.needs) if not self._find(names)]
            self.missing = [f"{self.module}.{names}".replace("|", " or ") for names in absent]
            wraps = self.wraps
            if absent and not self.optional:
                wraps = {n: functools.partial(self._refusing, t) for n, t in self.refuses.items()}
            elif self.action:
                self.action()
            for names, wrapper in wraps.items():
                for owner, name in self._find(names):
                    _wrap(owner, name, wrapper)

    def _find(self, names: str) -> list[tuple[Any, str]]:
        """The owner and the last part of each name that exists."""
        found = []
        for alternative in names.split("|"):
            *path, name = f"{self.module}.{alternative}".split(".")
            owner = None
            for end, part in enumerate(path, 1):  # a package may hide its submodules
                owner = sys.modules.get(".".join(path[:end])) or getattr(owner, part, None)
            if hasattr(owner, name) or name in getattr(owner, "__annotations__", ()):
                found.append((owner, name))
        return found

    def _refusing(self, test: Callable[..., bool], function: Function) -> Function:
        def checked(*args: Any, **kwargs: Any) -> Any:
            if test(*args, **kwargs):
                self.require()
            return function(*args, **kwargs)

        return checked


def install(*patches: Patch) -> None:
    """Applies each patch once: now, or as soon as its module is imported. Cheap to repeat."""
    for patch in patches:
        if patch.is_checked:
            continue
        if not sys.modules.get(patch.module):
            _waiting.setdefault(patch.module, {})[patch] = None
            if _ImportHook not in sys.meta_path:
                sys.meta_path.insert(0, _ImportHook)
        if sys.modules.get(patch.module):
            importlib.import_module(patch.module)  # waits, if another thread is importing it
            patch._apply()


_lock = threading.RLock()
_waiting: dict[str, dict[Patch, None]] = {}  # an ordered set for each module


class _ImportHook:
    """A finder that applies the patches which wait for a module, once that has run."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            for patch in _waiting.get(module.__name__, ()):
                patch._apply()

        loader.exec_module = execute_and_patch
        return spec


def _wrap(owner: Any, name: str, wrapper: Callable[[Function], Function]) -> None:
    original, declared = getattr(owner, name), inspect.getattr_static(owner, name, None)
    if inspect.isdatadescriptor(declared):  # of an attribute, the setter is wrapped
        return setattr(owner, name, property(original.__get__, wrapper(original.__set__)))
    if isinstance(declared, classmethod):  # the wrapper gets the class first
        original = declared.__func__
    wrapped = functools.wraps(original)(wrapper(original))
    is_bound = isinstance(declared, staticmethod | classmethod)
    setattr(owner, name, type(declared)(wrapped) if is_bound else wrapped)
