"""Runs torch's OpInfo samples on ordinary and on paged operands, and lists what differs.

python tests/opinfo.py FOLDER DTYPE PART PARTS
"""

import contextlib
import ctypes
import faulthandler
import json
import sys
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import swapstore
from swapstore.paging.layouts import view_on
from swapstore.paging.models import page_parameters
from swapstore.store import Access, blocks_of
from swapstore.store.residency import Residency


def forward(op, args, kwargs, out):
    return op(*args, **kwargs)


def inference(op, args, kwargs, out):
    with torch.inference_mode():
        return op(*args, **kwargs)


def in_place(op, args, kwargs, out):
    result = op.inplace_variant(*args, **kwargs)
    return result, result is args[0]


def into_out(op, args, kwargs, out):
    return op(*args, **kwargs, out=out)


def backward(op, args, kwargs, out):
    results = op(*args, **kwargs)
    torch.autograd.backward(*with_upstream(results))
    return results, [leaf.grad for leaf in leaves_of(args, kwargs)]


def backward_twice(op, args, kwargs, out):
    leaves = leaves_of(args, kwargs)
    outputs, upstream = with_upstream(op(*args, **kwargs))
    first = torch.autograd.grad(outputs, leaves, upstream, create_graph=True, allow_unused=True)
    torch.autograd.backward(*with_upstream(first))
    return first, [leaf.grad for leaf in leaves]


def leaves_of(*operands):
    return [tensor for tensor in tensors_of(operands) if tensor.requires_grad]


def with_upstream(results):
    outputs = [t if t.layout == torch.strided else t.to_dense() for t in leaves_of(results)]
    return outputs, [torch.randn(t.shape, dtype=t.dtype) for t in outputs]


def differences(op, dtype, store):
    """Returns how many calls were compared, and an example for each (way, kind of difference)."""
    ways = [forward, inference]
    ways += [in_place] if op.inplace_variant else []
    ways += [into_out] if op.supports_out else []
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    backwards = [backward, backward_twice] if differentiable else []
    torch.manual_seed(0)
    count, found = 0, {}
    for sample in op.sample_inputs("cpu", dtype, requires_grad=differentiable):
        operands = (sample.input, *sample.args), sample.kwargs
        runs, out = [], None
        for way in ways + backwards:
            given = (*operands, out if way is into_out else None)
            plain = copies(given, way in backwards)
            expected = attempt(way, op, plain)
            if isinstance(expected, Exception):
                continue  # such as an in-place call that would have to broadcast
            if way is forward and op.supports_out:
                out = tree_map_only(Tensor, torch.ones_like, as_builtin(expected))
            runs.append((way, (expected, plain), copies(given, way in backwards, store)))
        empty_the_pool(store)
        results = [attempt(way, op, paged) for way, _, paged in runs]
        empty_the_pool(store)  # so that a write that was not declared is lost
        for (way, expected, paged), result in zip(runs, results, strict=True):
            count += 1
            for difference in compare((result, paged), expected, op.has_nondeterministic_output):
                kind = difference.partition(":")[0]
                found.setdefault((way.__name__, kind), f"{difference}; in {sample.summary()}")
    return count, found


def tensors_of(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def as_builtin(result):
    return tuple(result) if isinstance(result, tuple) else result


def copies(values, with_gradients, store=None):
    """Parameters with the same strides and offsets, which share what the originals share."""
    memories, made = {}, {}

    def copy(tensor):
        if id(tensor) not in made:
            if tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                if storage._cdata not in memories:
                    memory = torch.empty(0, dtype=torch.uint8).set_(storage).clone()
                    memories[storage._cdata] = nn.Parameter(memory, False)
                values = view_on(memories[storage._cdata], tensor)
            else:
                values = tensor.detach().clone()
            made[id(tensor)] = nn.Parameter(values, with_gradients and tensor.requires_grad)
        return made[id(tensor)]

    values = tree_map_only(Tensor, copy, values)
    if store:
        page_parameters([("operand", t) for t in (*memories.values(), *made.values())], store)
    return values


def attempt(way, op, operands):
    torch.default_generator.manual_seed(0)
    try:
        return way(op, *operands)
    except Exception as error:
        return error


def empty_the_pool(store):
    blocks = blocks_of(store)
    filler = blocks.allocate(blocks.capacity, "filler")
    with contextlib.ExitStack() as stack:
        stack.callback(blocks.free, filler)
        stack.enter_context(blocks.lease({filler: Access.OVERWRITE}))


def compare(actual, expected, only_layouts):
    if isinstance(error := actual[0], Exception):
        yield f"{type(error).__name__}: {error}"
        return
    ours, theirs = tree_leaves(actual), tree_leaves(expected)
    if len(ours) != len(theirs):
        yield "another number of results"
        return
    for one, other in zip(ours, theirs, strict=True):
        if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
            if one is not other and repr(one) != repr(other):
                yield f"other values: {one!r} for {other!r}"
            continue
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            yield f"another type: {one.dtype} {one.shape} for {other.dtype} {other.shape}"
            continue
        if layout_of(one) != layout_of(other):
            yield f"another layout: {layout_of(one)} for {layout_of(other)}"
        if not only_layouts and not torch.equal(bits_of(one), bits_of(other)):
            close = torch.allclose(dense(one), dense(other), 1e-4, 1e-4, equal_nan=True)
            yield "other rounding" if close else "other values"


def layout_of(tensor):
    strided = tensor.layout == torch.strided and tensor.numel()
    steps = zip(tensor.shape, tensor.stride(), strict=True) if strided else ()
    strides = [stride for size, stride in steps if size > 1]
    return tensor.layout, strides, tensor.requires_grad


def dense(tensor):
    with torch.inference_mode():
        values = tensor if tensor.layout == torch.strided else tensor.to_dense()
        return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(values)


def bits_of(tensor):
    return dense(tensor).view(-1).view(torch.uint8)


def poison_vacated_memory():
    """Fills operands that leave the pool with NaNs, so that a use after the lease shows."""
    vacate = Residency._vacate

    def poisoning(self, segment):
        ctypes.memset(self.address_of(segment), 0xFF, min(segment.size, 16384))
        return vacate(self, segment)

    Residency._vacate = poisoning


def main(folder, dtype, part, parts):
    from torch.testing._internal.common_methods_invocations import op_db

    faulthandler.enable()
    warnings.simplefilter("ignore")
    poison_vacated_memory()
    calls, listed = 0, []
    with swapstore.Store(folder, "64MiB") as store:
        for op in op_db[part::parts]:
            supported = op.supported_dtypes("cpu")
            # The run in float32 also covers the operators that take only other types.
            if dtype in supported or (supported and dtype == torch.float32):
                print(op.full_name, file=sys.stderr)  # shown if it crashes
                widest = max(supported, key=lambda other: (other.itemsize, str(other)))
                count, found = differences(op, dtype if dtype in supported else widest, store)
                calls += count
                listed += [(op.full_name, *key, example) for key, example in found.items()]
        report = {"calls": calls, "read_bytes": store.stats().read_bytes, "differences": listed}
    (folder / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]), getattr(torch, sys.argv[2]), *map(int, sys.argv[3:]))
