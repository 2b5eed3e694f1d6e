"""Cuts a tensor's index space into boxes, each a short stretch of its memory."""

import itertools
import math

from torch import Tensor

from swapstore.paging.backing import TILE_BYTES

Box = tuple[slice, ...]

_NORMAL_BATCH = 16  # torch makes normal values 16 at a time, and otherwise for shorter tensors


def cuts_of(tensor: Tensor, itemsize: int = 0) -> list[list[slice]]:
    """Each dimension's slices. A box of them holds, and spans, about a tile of such items."""
    shape, strides = tensor.shape, tensor.stride()
    most = TILE_BYTES // (itemsize or tensor.itemsize)
    cuts = [[slice(0, size)] for size in shape]
    dims = sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda d: -strides[d])
    for rank, dim in enumerate(dims if tensor.numel() else ()):
        inner = math.prod(shape[other] for other in dims[rank + 1 :])
        step = max(1, most // max(inner, strides[dim]))
        starts = list(range(0, shape[dim], step))
        if step == most and len(starts) > 1 and shape[dim] - starts[-1] < _NORMAL_BATCH:
            starts.pop()
        cuts[dim] = [slice(*ends) for ends in itertools.pairwise([*starts, shape[dim]])]
    return cuts


def boxes_of(tensor: Tensor, itemsize: int = 0) -> list[Box]:
    """In the order of memory."""
    cuts = cuts_of(tensor, itemsize)
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    boxes = itertools.product(*cuts)
    return sorted(boxes, key=lambda box: [box[dim].start for dim in order])
