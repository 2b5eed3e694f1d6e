"""Nested Python values as JSON that keeps their types, with the tensors kept elsewhere.

None, booleans, integers, finite floats, strings and lists stand for themselves. Anything else is an
object with one key, which names its type. A *path* lists the keys that lead to a value.
"""

import math
import re
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swapstore.checkpoint.manifest import Manifest, Tree, dtype_named, name_of_dtype
from swapstore.errors import ConfigError

Path = tuple[Any, ...]

MAX_DEPTH = 32
_MAPPINGS: dict[str, type[Any]] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_SEQUENCES: dict[str, type[Any]] = {"tuple": tuple, "Size": torch.Size}
_NUMERIC = "biufc"
_SPARSE_PART = "sparse"


def encode(value: Any, path: Path, keep: Callable[[Tensor, Path], str]) -> Tree:
    """The value as a tree. `keep` takes each dense tensor, and returns the key that names it."""
    kind = type(value)
    if len(path) > MAX_DEPTH:
        raise ConfigError(
            f"Cannot save {describe(path[:4])}: it contains itself, or is nested more than "
            f"{MAX_DEPTH} levels deep."
        )
    if kind is int and value.bit_length() > 63:
        return {"int": hex(value)}
    if kind is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list or kind in _SEQUENCES.values():
        items = [encode(item, (*path, index), keep) for index, item in enumerate(value)]
        return items if kind is list else {kind.__name__: items}
    if kind in _MAPPINGS.values():
        pairs = [
            [encode(key, (*path, "(a key)"), keep), encode(item, (*path, key), keep)]
            for key, item in value.items()
        ]
        return {kind.__name__: pairs}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind is torch.dtype:
        return {"dtype": name_of_dtype(value)}
    if isinstance(value, np.generic) and value.dtype.kind in _NUMERIC:
        return {"scalar": [value.dtype.str, value.tobytes().hex()]}
    if kind is np.ndarray and value.dtype.kind in _NUMERIC:
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return {"array": [value.dtype.str, list(value.shape), keep(raw, path)]}
    if isinstance(value, Tensor) and value.is_sparse:
        parts = [keep(part, (*path, _SPARSE_PART)) for part in (value._indices(), value._values())]
        return {"sparse": [*parts, list(value.shape), value.is_coalesced()]}
    if isinstance(value, Tensor):
        return {"tensor": keep(value, path)}
    raise ConfigError(
        f"Cannot save {describe(path)}, of type {kind.__qualname__}: a checkpoint holds only None, "
        "ints, floats, strings, bytes, tensors, numeric arrays, lists, tuples, dicts and Counters. "
        "Convert it, or save its state_dict()."
    )


def decode(tree: Tree, path: Path, fetch: Callable[[str, Path], Tensor], filled: bool) -> Any:
    """The tree's value. Until the tensors are `filled`, it only calls `fetch` for each.

    Raises one of MALFORMED for a tree that `encode` did not make.
    """
    if len(path) > MAX_DEPTH:
        raise ValueError("a value is nested too deeply")
    if isinstance(tree, list):
        return [
            decode(item, (*path, index), fetch, filled) if isinstance(item, list | dict) else item
            for index, item in enumerate(tree)
        ]
    if not isinstance(tree, dict):
        return tree
    ((kind, body),) = tree.items()
    if kind in _SEQUENCES and isinstance(body, list):
        return _SEQUENCES[kind](decode(body, path, fetch, filled))
    if kind in _MAPPINGS and isinstance(body, list):
        mapping = _MAPPINGS[kind]()
        for key_tree, item in body:
            key = decode(key_tree, (*path, None), fetch, filled)
            mapping[key] = decode(item, (*path, key), fetch, filled)
        return mapping
    match kind, body:
        case "int", str():
            return int(body, 16)
        case "float", str():
            return float(body)
        case "bytes", str():
            return bytes.fromhex(body)
        case "dtype", str():
            return dtype_named(body)
        case "scalar", [dtype, digits]:
            return np.frombuffer(bytes.fromhex(digits), _numeric(dtype))[0]
        case "array", [dtype, list(shape), str(key)]:
            raw = fetch(key, (*path, None))
            return np.frombuffer(raw.numpy(), _numeric(dtype)).reshape(shape) if filled else None
        case "sparse", [str(indices_key), str(values_key), list(shape), bool(coalesced)]:
            indices, values = (fetch(k, (*path, _SPARSE_PART)) for k in (indices_key, values_key))
            if not filled:
                return None
            return torch.sparse_coo_tensor(
                indices, values, shape, check_invariants=True, is_coalesced=coalesced
            )
        case "tensor", str():
            return fetch(body, path)
    raise ValueError(f"{describe(path)} has the unknown type {kind!r:.40}")


MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)


def check_trees(manifest: Manifest) -> None:
    """Raises one of MALFORMED unless each value is well formed, with tensors of its own files."""
    blank = torch.empty(0, device="cpu")

    def fetch(key: str, path: Path) -> Tensor:
        if key not in manifest.tensors or not key.startswith(f"{path[0]}/"):
            raise ValueError(f"there is no tensor {key!r:.80} for {path[0]}")
        return blank

    for section, tree in manifest.trees():
        decode(tree, (section,), fetch, filled=False)
    for key in manifest.optimizer.outside if manifest.optimizer else ():
        fetch(key, ("optimizer",))


def tensor_key(tree: Tree) -> str | None:
    """The key, if the tree is just one dense tensor."""
    key = tree.get("tensor") if isinstance(tree, dict) else None
    return key if isinstance(key, str) else None


def describe(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def _numeric(name: str) -> "np.dtype[Any]":
    if not re.fullmatch(f"[<>|][{_NUMERIC}][0-9]{{1,2}}", name):
        raise ValueError(f"{name!r:.40} is not a numeric dtype")
    return np.dtype(name)
