"""Quantizes a weight a tile at a time. On a whole one, bitsandbytes' CPU kernels would take about
seven times its size. Each block or row is quantized by itself, so the result is the same."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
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
        results = [function(tile, *args[1:], **kwargs) for tile in tiles]
        return tuple(map(_join, zip(*results, strict=True)))


def _has_no_outliers(matrix: Tensor, threshold: float = 0.0) -> bool:
    return matrix.dim() == 2 and matrix.numel() > 0 and not threshold


def _join(parts: Sequence[Any]) -> Tensor | None:
    return None if parts[0] is None else torch.cat(list(parts))
