"""Quantizes a weight a tile at a time. On a whole one, bitsandbytes' CPU kernels would take about
seven times its size. Each block or row is quantized by itself, so the result is the same."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_TILE = 1 << 18  # elements: a multiple of every block size, and few enough to stay in the cache


class InTiles(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = str(function), kwargs or {}
        if name == "bitsandbytes.quantize_4bit.default":
            tiles = args[0].reshape(-1).split(_TILE)
        elif name == "bitsandbytes.int8_vectorwise_quant.default" and _has_no_outliers(
            *args, **kwargs
        ):
            tiles = args[0].split(max(1, _TILE // args[0].shape[1]))
        else:
            return function(*args, **kwargs)
        return _joined(lambda tile: function(tile, *args[1:], **kwargs), tiles)


def _has_no_outliers(matrix: Tensor, threshold: float = 0.0) -> bool:
    return matrix.dim() == 2 and matrix.numel() > 0 and not threshold


def _joined(quantize: Callable[[Tensor], Any], tiles: Sequence[Tensor]) -> tuple[Any, ...]:
    """Results that were kept until the end would fragment the heap between the temporaries."""
    last = quantize(tiles[-1])
    wholes: list[Tensor | None] = []
    for number, tile in enumerate(tiles[:-1]):
        parts = quantize(tile)
        wholes = wholes or [
            None if part is None else _with_room(end, (len(tiles) - 1) * len(part))
            for part, end in zip(parts, last, strict=True)
        ]
        for whole, part in zip(wholes, parts, strict=True):
            if whole is not None:
                whole[number * len(part) : (number + 1) * len(part)] = part
    return tuple(wholes or last)


def _with_room(end: Tensor, rows: int) -> Tensor:
    whole = end.new_empty(rows + len(end), *end.shape[1:])
    whole[rows:] = end
    return whole
