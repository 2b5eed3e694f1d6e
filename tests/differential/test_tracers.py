"""The parts of torch that need a whole graph: each works, or its error gives a way round."""

import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from scenarios import both_ways, dense, stack
from torch import nn
from torch._higher_order_ops import scan
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

import swapstore

pytestmark = [
    pytest.mark.not_on("mock", reason="the compiler does not know it"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def whole(function):
    return torch.compile(function, backend="eager", fullgraph=True)


def attend(bias):
    q = torch.randn(1, 1, 4, 16)
    return flex_attention(q, q, q, score_mod=lambda score, b, h, i, j: score + bias[j])


WHOLE_GRAPHS = {
    "fullgraph": lambda bias: whole(lambda x: x * bias)(torch.ones(64)),
    "cond": lambda bias: torch.cond(
        torch.tensor(True), lambda x: x * bias, lambda x: x - bias, (torch.ones(64),)
    ),
    "operand of cond": lambda bias: torch.cond(
        torch.tensor(False), lambda x: x.sin(), lambda x: x.cos(), (bias,)
    ),
    "while_loop": lambda bias: torch.while_loop(
        lambda i, x: i < 2, lambda i, x: (i + 1, x * bias), (torch.tensor(0), torch.ones(64))
    ),
    "scan": lambda bias: scan(lambda c, x: (c + x * bias, -c), torch.ones(64), torch.ones(2, 64)),
    "flex_attention": attend,
}


@pytest.mark.parametrize("name", WHOLE_GRAPHS)
def test_a_whole_graph_is_refused_by_name_and_takes_a_clone(open_store, name):
    def scenario(model):
        return WHOLE_GRAPHS[name](model[0][0].bias.clone()), model(torch.ones(64))

    with torch.no_grad():
        model = both_ways(open_store, lambda: stack(dense), scenario)
        with pytest.raises(swapstore.SwapError, match=r"0\.0\.bias is paged.*clone"):
            WHOLE_GRAPHS[name](model[0][0].bias)


def test_a_clone_in_a_whole_graph_passes_gradients_on(open_store):
    def scenario(model):
        model(WHOLE_GRAPHS["cond"](model[0][0].bias.clone())).sum().backward()

    both_ways(open_store, lambda: stack(dense), scenario)


@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: whole(model)(x),
        lambda model, x: torch.export.export(model, (x,), strict=True).module()(x),
    ],
)
def test_a_whole_model_can_be_traced_once_materialized(open_store, trace):
    model, x = swapstore.offload(dense(), open_store()), torch.ones(2, 64)
    expected = model(x)
    with pytest.raises(swapstore.SwapError, match=r"0\.(weight|bias) is paged.*materialize"):
        trace(model, x)
    assert torch.equal(trace(swapstore.materialize(model), x), expected)


def test_other_graph_breaks_keep_torchs_error(open_store):
    swapstore.offload(dense(), open_store())
    with pytest.raises(torch._dynamo.exc.Unsupported):
        whole(lambda x: torch._dynamo.graph_break())(torch.ones(1))


def test_export_that_is_not_strict(open_store):
    def scenario(model):
        x = torch.randn(2, 64)
        return torch.export.export(model, (x,), strict=False).module()(x)

    both_ways(open_store, lambda: stack(dense), scenario)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_is_refused_by_name(open_store, dynamo):
    model = swapstore.offload(dense(), open_store())
    with pytest.raises(swapstore.SwapError, match=r"0\.weight is paged.*materialize"):
        torch.onnx.export(model, (torch.ones(64),), io.BytesIO(), dynamo=dynamo)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.convolution = nn.Embedding(9, 64), nn.Conv1d(5, 5, 3, padding=1)
        self.norm, self.layers = nn.LayerNorm(64), stack(dense)
        self.recurrent = nn.GRU(64, 8, batch_first=True)

    def forward(self, ids):
        hidden = self.norm(F.relu(self.convolution(self.embedding(ids))))
        return self.recurrent(self.layers(hidden))[0]


def test_per_sample_gradients(open_store):
    def scenario(model):
        call_for_per_sample_grads(model)(torch.randint(9, (3, 5))).square().sum().backward()
        return [parameter.grad_sample for parameter in model.parameters()]

    both_ways(open_store, Tagger, scenario)


@pytest.mark.not_on("twin", "service", "cuda", reason="it starts a process of its own")
def test_a_tracer_that_is_imported_after_paging():
    script = """if True:
        import sys, torch, swapstore
        with swapstore.Store(None, "1MiB") as store:
            layer = swapstore.offload(torch.nn.Linear(2, 2), store)
            assert not {"torch.onnx", "torch._dynamo"} & sys.modules.keys()
            torch.onnx.export(layer, (torch.ones(2),))
    """
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "SwapError: weight is paged" in errors
