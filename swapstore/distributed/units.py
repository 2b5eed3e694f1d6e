"""Chooses the *units* that FSDP gathers one at a time. The model itself takes what is left."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

_LARGE = 1 << 20  # parameters

# Attributes of a module, set to True.
LEAF = "_z3_leaf"  # it is gathered whole, whichever of its children run
NOT_CALLED = "_is_not_called"  # other methods than `forward` use its children

# Their forward passes read their children's weights without calling those children.
_INDIVISIBLE = (
    nn.MultiheadAttention,
    nn.TransformerEncoderLayer,
    nn.utils.parametrize.ParametrizationList,
)


def units_of(model: nn.Module) -> list[nn.Module]:
    """Inner ones first: by `_no_split_modules`, else repeated blocks, else by size."""
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    places = Counter(id(m) for _, m in model.named_modules(remove_duplicate=False))

    def stands_alone(unit: nn.Module) -> bool:
        """Weights that are tied to others outside it have to be gathered with those."""
        inside = Counter(id(p) for _, p in unit.named_parameters(remove_duplicate=False))
        tied = any(uses[key] > count * places[id(unit)] for key, count in inside.items())
        return bool(inside) and not tied

    names = {name for m in model.modules() for name in getattr(m, "_no_split_modules", None) or ()}
    if any(type(module).__name__ in names for module in model.modules()):
        units = list(filter(stands_alone, _named(model, names)))
    else:
        units = list(filter(stands_alone, repeated_layers(model)))
        units = units or list(filter(stands_alone, _large(model, set())))
    tops = _callable_tops(model)
    if vars(model).get(NOT_CALLED):
        tops = (top for child in model.children() for top in _callable_tops(child))
        tops = filter(stands_alone, tops)
    return list(dict.fromkeys([*units, *tops]))


def _is_callable(module: nn.Module) -> bool:
    containers = nn.ParameterList, nn.ParameterDict
    return type(module).forward is not nn.Module.forward and not isinstance(module, containers)


def _children(module: nn.Module) -> list[nn.Module]:
    is_whole = isinstance(module, _INDIVISIBLE) or nn.utils.parametrize.is_parametrized(module)
    return [] if is_whole or vars(module).get(LEAF) else list(module.children())


def _callable_tops(module: nn.Module) -> Iterator[nn.Module]:
    if _is_callable(module):
        yield module
    else:
        for child in module.children():
            yield from _callable_tops(child)


def _named(module: nn.Module, names: set[str]) -> Iterator[nn.Module]:
    for child in _children(module):
        yield from [child] if type(child).__name__ in names else _named(child, names)


def repeated_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that are in a list with others of their class."""
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    kinds = Counter(map(type, _children(module)))
    for child in _children(module):
        repeats = is_list and kinds[type(child)] > 1 and _is_callable(child)
        yield from [child] if repeats else repeated_layers(child)


def _large(module: nn.Module, taken: set[int]) -> Iterator[nn.Module]:
    for child in _children(module):
        yield from _large(child, taken)
        left = {id(p): p.numel() for p in child.parameters() if id(p) not in taken}
        if _is_callable(child) and sum(left.values()) >= _LARGE:
            taken |= left.keys()
            yield child
