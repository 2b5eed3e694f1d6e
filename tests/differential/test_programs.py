"""Random programs of views, edits, forward, backward and steps, on paged and on plain tensors."""

import contextlib
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracle import assert_same, assert_went_to_disk
from torch import nn

import swapstore
from swapstore.paging import is_paged

WIDTH, LAYERS = 48, 12

VIEWS = {
    "transpose": lambda t, n: t.transpose(0, -1),
    "slice": lambda t, n: t[n % 3 :: 1 + n % 2],
    "columns": lambda t, n: t[..., n % 5 :],
    "select": lambda t, n: t[n % len(t)] if t.dim() > 1 and len(t) else t,
    "reshape": lambda t, n: t.reshape(-1),
    "unsqueeze": lambda t, n: t.unsqueeze(-1),
    "diagonal": lambda t, n: t.diagonal() if t.dim() > 1 else t,
    "chunk": lambda t, n: t.chunk(2)[-1],
    "unsafe chunk": lambda t, n: t.unsafe_chunk(2)[0],
    "unsafe view": lambda t, n: torch.ops.aten._unsafe_view(t, [-1]) if t.is_contiguous() else t,
    "bits": lambda t, n: t.view(torch.int32).view(torch.float32) if t.itemsize == 4 else t,
    "unfold": lambda t, n: t.unfold(0, 2, 2) if len(t) > 1 else t,
    "t_": lambda t, n: t.detach().t_() if t.dim() == 2 else t,
    "squeeze_": lambda t, n: t.unsqueeze(0).squeeze_(0),
}
EDITS = {
    "zero": lambda t, other: t.zero_(),
    "fill": lambda t, other: t.fill_(0.125),
    "scale": lambda t, other: t.mul_(0.7),
    "scale by a tensor": lambda t, other: t.mul_(torch.tensor(-1.3)),
    "add": lambda t, other: t.add_(other.flatten()[:1].sum()),
    "clamp": lambda t, other: t.clamp_(-0.05, 0.05),
    "normal": lambda t, other: t.normal_(std=0.1),
    "copy": lambda t, other: t.copy_(other if other.shape == t.shape else torch.rand(t.shape)),
    "mask": lambda t, other: t.__setitem__(t > 0, 0.01),
    "index": lambda t, other: t.index_fill_(0, torch.arange(len(t))[::2], 0.02),
    "out": lambda t, other: torch.neg(t, out=t),
    "foreach": lambda t, other: torch._foreach_mul_([t, other], 0.9),
    "bad copy": lambda t, other: t.copy_(torch.ones(1001)),
}

numbers = st.integers(0, 100)
places = st.tuples(
    st.integers(0, 2 * LAYERS - 1),
    st.sampled_from(["weight", "weight", "data", "gradient", "gradient", "moment", "kept"]),
    st.lists(st.tuples(st.sampled_from(list(VIEWS)), numbers), max_size=3),
)
instructions = st.one_of(
    st.tuples(st.just("edit"), places, st.sampled_from(list(EDITS)), places),
    st.tuples(st.just("read"), places, st.booleans()),
    st.tuples(st.just("keep"), places),
    st.tuples(st.just("forward"), st.lists(st.integers(0, LAYERS - 1), min_size=1, max_size=12)),
    st.tuples(st.just("backward")),
    st.tuples(st.just("step")),
    st.tuples(st.just("clip")),
    st.tuples(st.just("zero_grad"), st.booleans()),
)


class Machine:
    def __init__(self, dtype, kind, store=None):
        torch.manual_seed(0)
        self.model = nn.ModuleList(nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in range(LAYERS))
        if store:
            swapstore.offload(self.model, store)
        self.parameters = list(self.model.parameters())
        self.optimizer = kind(self.parameters, lr=0.01)
        self.kept, self.loss, self.dtype = self.parameters[0].detach(), None, dtype

    def run(self, seed, name, *arguments):
        """Returns what the instruction shows, or the type of its error."""
        torch.manual_seed(seed)
        try:
            return getattr(self, name)(*arguments)
        except swapstore.SwapError:
            raise
        except (RuntimeError, IndexError) as error:
            return type(error)

    def find(self, index, kind, views):
        parameter = self.parameters[index]
        tensor = {
            "data": parameter.data,
            "gradient": parameter.grad,
            "moment": self.optimizer.state.get(parameter, {}).get("exp_avg"),
            "kept": self.kept,
        }.get(kind)
        tensor = parameter.detach() if tensor is None else tensor
        for view, number in views:
            tensor = VIEWS[view](tensor, number)
        return tensor

    def edit(self, place, edit, other):
        EDITS[edit](self.find(*place), self.find(*other))

    def read(self, place, in_inference_mode):
        with torch.inference_mode(in_inference_mode):
            view = self.find(*place)
            return view.clone(), torch.tensor(view.stride())

    def keep(self, place):
        self.kept = self.find(*place)

    def forward(self, layers):
        x = torch.randn(2, WIDTH).to(self.dtype)
        for layer in layers:
            x = self.model[layer](x).tanh()
        self.loss = x.square().sum()
        return self.loss.detach()

    def backward(self):
        if self.loss is not None:
            self.loss.backward(retain_graph=True)

    def step(self):
        self.optimizer.step()

    def clip(self):
        return nn.utils.clip_grad_norm_(self.parameters, 0.1)

    def zero_grad(self, set_to_none):
        self.optimizer.zero_grad(set_to_none)

    def everything(self):
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        return tuple(t.detach().clone() for t in (*self.parameters, *gradients, self.kept))


def assert_same_outcome(ours, theirs):
    if isinstance(theirs, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, torch.Tensor):
        assert_same(ours, theirs)
    else:
        assert ours is theirs


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [
        (torch.float32, swapstore.AdamW),
        (torch.bfloat16, swapstore.AdamW),
        (torch.float32, torch.optim.AdamW),
    ],
)
@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(program=st.lists(instructions, min_size=15, max_size=40))
def test_random_programs(tmp_path_factory, dtype, kind, program):
    opening = [("forward", range(LAYERS)), ("backward",), ("step",)]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(dir=tmp_path_factory.getbasetemp())
        )
        store = stack.enter_context(swapstore.Store(folder, "96KiB"))
        paged, plain = Machine(dtype, kind, store), Machine(dtype, kind)
        for seed, instruction in enumerate([*opening, *program, ("everything",)]):
            assert_same_outcome(paged.run(seed, *instruction), plain.run(seed, *instruction))
        assert all(map(is_paged, paged.parameters))
        assert_went_to_disk(store)
