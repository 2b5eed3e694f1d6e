"""Finds a model's repeated layers, and cuts them into stages."""

from collections.abc import Iterator

from torch import nn

from swapstore.distributed.units import repeated_layers

Stage = list[nn.Module]


def layers_of(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost that repeat. Those that are only lists of layers give way to their own."""
    for layer in repeated_layers(model):
        inner = list(layers_of(layer))
        is_list = _bytes_of(layer) * 0.9 < sum(map(_bytes_of, inner))
        # Each call takes another route through experts, so they would not keep step there.
        if is_list and not any("expert" in name for name, _ in layer.named_modules()):
            yield from inner
        elif _bytes_of(layer):
            yield layer


def stages_of(layers: list[nn.Module], most_bytes: int) -> list[Stage]:
    """Each is one layer, or neighbours that have at most that many bytes of weights together."""
    stages: list[Stage] = []
    room = 0
    for layer in dict.fromkeys(layers):
        if (size := _bytes_of(layer)) > room:
            stages.append([])
            room = most_bytes
        stages[-1].append(layer)
        room -= size
    return stages


def _bytes_of(module: nn.Module) -> int:
    return sum(p.numel() * p.itemsize for p in module.parameters() if not nn.parameter.is_lazy(p))
