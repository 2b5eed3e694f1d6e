"""Notices what a call changes on the model, by comparing it with a shallow copy.

It covers each module's attributes, the lists and dictionaries among those (and so parameters,
buffers and hooks), the attributes of objects such as configs, `requires_grad`, and tensors' edits.
It also covers the variables that hooks use, and those of torch's settings that all threads share.
"""

import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, SupportsFloat

import torch
from torch import Tensor, nn
from torch.backends import cuda, cudnn, mkldnn
from torch.utils.hooks import RemovableHandle

from swapstore import internals
from swapstore.paging import difference, store_of, versions_of, watch_of
from swapstore.sizes import MIB

_CONTAINERS = (dict, list, set, deque)
_MOST_ITEMS = 4096  # a larger container is a table, such as a vocabulary
_DEPTH = 2  # of containers inside an attribute
_MISSING = object()
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_MOST_COPIED_BYTES = MIB  # of one buffer

_Variable = tuple[str, Callable[[], Any], Callable[[Any], object]]  # a name, a getter and a setter
_SETTINGS: list[_Variable] = [
    ("sdpa_kernel", cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    ("sdpa_kernel", cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    ("sdpa_kernel", cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    ("sdpa_kernel", cuda.math_sdp_enabled, cuda.enable_math_sdp),
    ("default dtype", torch.get_default_dtype, torch.set_default_dtype),
    *(
        (name, functools.partial(getattr, owner, key), functools.partial(setattr, owner, key))
        for name, owner in [("cudnn.flags", cudnn), ("mkldnn.flags", mkldnn)]
        for key in ("enabled", "deterministic")
    ),
]


class Change(NamedTuple):
    owner: nn.Module
    name: str
    # Puts the old value back (False) or the new one (True). An edit in place has none.
    apply: Callable[[bool], object] | None


class _Findings:
    """All that there is to watch. Containers and tensors are kept by id, with owner and name."""

    def __init__(self) -> None:
        self.containers: dict[int, tuple[nn.Module, str, Any]] = {}
        self.tensors: dict[int, tuple[nn.Module, str, Tensor]] = {}
        self.variables = [(f"torch's {name}", get, put) for name, get, put in _SETTINGS]
        self._hooks: set[int] = set()

    def add_module(self, module: nn.Module) -> None:
        kind, attributes = type(module).__name__, vars(module)
        self.containers[id(attributes)] = module, kind, attributes
        for name, value in attributes.items():
            if "state_dict" not in name or isinstance(value, Tensor):
                # `group` looks after running statistics.
                skips = name == "_buffers" and internals.has_running_statistics(module)
                self._add(module, f"{kind}.{name}", value, 0 if skips else _DEPTH)
            if name.endswith("_hooks") and isinstance(value, dict) and "state_dict" not in name:
                for hook in value.values():
                    self._add_hook(module, hook)

    def _add(self, owner: nn.Module, name: str, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self.tensors.setdefault(id(value), (owner, name, value))
            return
        if not isinstance(value, _CONTAINERS) and _is_record(value):
            # Its own attributes, and the containers among them, but no objects beyond.
            depth, value = 0 if _is_ours(value) else min(depth, 1), vars(value)
        if not isinstance(value, _CONTAINERS) or len(value) > _MOST_ITEMS:
            return
        self.containers.setdefault(id(value), (owner, name, value))
        if depth and value:
            stem = name.removesuffix("._parameters").removesuffix("._buffers")
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if isinstance(item, (Tensor, *_CONTAINERS)):
                    self._add(owner, f"{stem}.{key}", item, depth - 1)

    def _add_hook(self, owner: nn.Module, hook: Any) -> None:
        """Adds the places where it could keep what it sees, as one that collects features does."""
        if id(hook) in self._hooks or _is_ours(hook):
            return
        self._hooks.add(id(hook))
        reached = [hook]
        if isinstance(hook, functools.partial):
            reached = [*hook.args, *hook.keywords.values()]
            self._add_hook(owner, hook.func)
        elif isinstance(hook, MethodType):
            reached = [hook.__self__]
            self._add_hook(owner, hook.__func__)
        elif isinstance(hook, FunctionType):
            variables = list(_variables_of(hook))
            self.variables += variables
            reached = [*(hook.__defaults__ or ()), *(get() for _, get, _ in variables)]
        for value in reached:
            place = f"the state of a hook on {type(owner).__name__}"
            self._add(owner, place, vars(value) if isinstance(value, nn.Module) else value, 1)


class ModelState:
    def __init__(
        self, model: nn.Module, driver: object = None, ignored: Collection[str] = ()
    ) -> None:
        """A `driver`'s attributes count too. `ignored` names attributes and hooks that do not."""
        self._model, self._driver, self._ignored = model, driver, ignored
        self.accept()

    def accept(self) -> None:
        """Compares with the model as it is now from here on."""
        found = _Findings()
        for module in self._model.modules():
            found.add_module(module)
        if (driver := self._driver) is not None:
            found.containers[id(vars(driver))] = self._model, type(driver).__name__, vars(driver)
        containers, tensors = found.containers, found.tensors
        self._places = [(*place, place[2].copy()) for place in containers.values()]
        self._views = [c.values() if isinstance(c, dict) else c for _, _, c in containers.values()]
        self._values = list(itertools.chain.from_iterable(self._views))
        self._tensor_places = [p for p in tensors.values() if not nn.parameter.is_lazy(p[2])]
        self._tensors = [tensor for _, _, tensor in self._tensor_places]
        self._flags, self._versions = self._tensor_state()
        self._variables = [(name, get, put, get()) for name, get, put in found.variables]
        self._copies = [
            (name, tensor, _bytes_of(tensor))
            for _, name, tensor in self._tensor_places
            if _is_small_buffer(tensor)
        ]

    def changes(self, thorough: bool = False) -> list[Change]:
        """A `thorough` look compares small buffers' values, as `.data` hides an edit."""
        changes = self._changes_to_model()
        for name, get, put, old in self._variables:
            if not _is_equivalent(old, new := get()):
                changes.append(Change(self._model, name, _choice(put, old, new)))
        for name, differs in self.compare_buffers() if thorough else ():
            if float(differs):
                changes.append(Change(self._model, name, None))
        return changes

    def compare_buffers(self) -> list[tuple[str, SupportsFloat]]:
        """Each is not zero if that small buffer has changed. Asking may wait for a GPU."""
        store = store_of(self._model.parameters())
        return [(name, difference(store, _bytes_of(t), copy)) for name, t, copy in self._copies]

    def _changes_to_model(self) -> list[Change]:
        values = list(itertools.chain.from_iterable(self._views))
        same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        flags, versions = self._tensor_state()
        if same and flags == self._flags and versions == self._versions:
            return []
        changes = [change for place in self._places for change in self._changes_in(*place)]
        for index, (owner, name, tensor) in enumerate(self._tensor_places):
            if versions[index] != self._versions[index] and not _is_guarded(tensor):
                changes.append(Change(self._model, name, None))
            if (flag := flags[index]) != self._flags[index]:
                put = functools.partial(setattr, tensor, "requires_grad")
                changes.append(Change(owner, f"{name}.requires_grad", _choice(put, not flag, flag)))
        if not changes:
            self._values, self._versions = values, versions
        return changes

    def _tensor_state(self) -> tuple[list[bool], list[object]]:
        with internals.below_torch_function():
            return list(map(_REQUIRES_GRAD, self._tensors)), versions_of(self._tensors)

    def _changes_in(self, owner: nn.Module, name: str, now: Any, before: Any) -> list[Change]:
        if not isinstance(now, dict):
            put = functools.partial(_refill, now)
            same = _is_equivalent(before, now)
            return [] if same else [Change(owner, name, _choice(put, before, now.copy()))]
        if name.endswith("_hooks"):  # one that is removed and added again has another key
            hooks = [
                [
                    hook
                    for hook in each.values()
                    if getattr(hook, "__name__", 0) not in self._ignored
                ]
                for each in (before, now)
            ]
            if _is_equivalent(*hooks):
                return []
        pairs = {key: (before.get(key, _MISSING), now.get(key, _MISSING)) for key in before | now}
        return [
            Change(owner, f"{name}.{key}", _choice(functools.partial(_put, now, key), old, new))
            for key, (old, new) in pairs.items()
            if not (old is new or key in self._ignored or _is_equivalent(old, new))
        ]


def _variables_of(function: FunctionType) -> Iterator[_Variable]:
    """Those of its closure, and the global ones that it may name."""
    code, scope, bind = function.__code__, function.__globals__, functools.partial
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield f"a hook's `{name}`", bind(_contents, cell), bind(setattr, cell, "cell_contents")
    for name in code.co_names:
        yield f"a hook's `{name}`", bind(scope.get, name, _MISSING), bind(_put, scope, name)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _MISSING


def _is_ours(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith("swapstore.")


def _is_small_buffer(tensor: Tensor) -> bool:
    if type(tensor) is not Tensor or tensor.layout != torch.strided:
        return False
    is_plain = not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    return is_plain and 0 < tensor.nbytes <= _MOST_COPIED_BYTES


def _bytes_of(tensor: Tensor) -> Tensor:
    """A copy. Unlike its values, these equal themselves where there is a NaN."""
    flat = tensor.new_empty(tensor.numel())
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8)


def _is_record(value: object) -> bool:
    kinds = nn.Module, type, FunctionType, MethodType, ModuleType, functools.partial
    return not isinstance(value, kinds) and type(getattr(value, "__dict__", None)) is dict


def _is_equivalent(old: Any, new: Any) -> bool:
    """Code that switches something off and on again often makes an equal value afresh."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, list | tuple | deque):
        return len(old) == len(new) and all(map(_is_equivalent, old, new))
    if isinstance(old, dict):
        return _is_equivalent(list(old.items()), list(new.items()))
    if isinstance(old, functools.partial):
        return _is_equivalent(*((p.func, p.args, p.keywords) for p in (old, new)))
    if isinstance(old, RemovableHandle):
        return old.hooks_dict_ref() is new.hooks_dict_ref()
    if isinstance(old, FunctionType):
        closures = old.__closure__, new.__closure__
        cells = [list(map(_contents, closure or ())) for closure in closures]
        return old.__code__ is new.__code__ and all(map(operator.is_, *cells))
    return isinstance(old, int | float | str | set | MethodType) and bool(old == new)


def _choice(put: Callable[[Any], object], old: object, new: object) -> Callable[[bool], object]:
    return lambda is_new: put(new if is_new else old)


def _put(container: dict[Any, Any], key: object, value: object) -> None:
    if value is _MISSING:
        container.pop(key, None)
    else:
        container[key] = value


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _is_guarded(tensor: Tensor) -> bool:
    """Whether the last call's backward has updated it. Then it raises if another call reads it."""
    return bool((watch := watch_of(tensor)) and watch.is_updated)
