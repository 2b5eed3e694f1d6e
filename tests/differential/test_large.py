"""Tensors larger than the pool. Tiles are shrunk, so that these tensors can be small."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    assert_same,
    assert_same_gradients,
    assert_same_weights,
    assert_went_to_disk,
    drawn,
)
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import swapstore
from swapstore.paging import is_paged, layouts
from swapstore.paging.ops.tiled import operators, rows

ROWS, WIDTH = 2049, 67  # 536 KiB, which no tile divides
ROUNDING = {"rtol": 1e-5, "atol": 1e-5}
IN_BF16 = {"rtol": 2**-6, "atol": 2**-6}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for module in layouts, rows, operators:
        monkeypatch.setattr(module, "TILE_BYTES", 64 << 10)


@pytest.fixture
def pair(open_store):
    """Builds a model twice: under `building`, and plainly."""
    store = open_store("256KiB")

    def build(make):
        torch.manual_seed(0)
        with swapstore.building(store):
            model = make()
        torch.manual_seed(0)
        plain = make()
        assert any(p._storage.oversize for p in model.parameters())
        assert_same_weights(model, plain)
        return model, plain

    yield build
    assert_went_to_disk(store)


def two_matrices():
    return nn.ParameterList(torch.randn(ROWS, WIDTH) for _ in range(2))


def noise(*shape):
    return drawn(shape, torch.Generator().manual_seed(1))


def ids():
    return torch.tensor([[5, 5, 2048, 0, 700, 5, *range(1000, 1024)], [*range(0, 2040, 68)]])


class Tied(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.embedding = nn.Embedding(ROWS, WIDTH, **options)
        self.body = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, ROWS)
        self.embedding.weight = self.head.weight

    def hidden(self):
        return self.body(self.embedding(ids()) * 10).tanh()

    def forward(self, head=None):
        logits = (head or self.head)(self.hidden())
        return F.cross_entropy(logits.float().flatten(0, 1), ids().roll(1).flatten())


def under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        return model()


def with_grad_of_a_checkpoint(model):
    loss = model(partial(checkpoint, model.head, use_reentrant=False))
    (gradient,) = torch.autograd.grad(loss, model.head.weight)
    assert is_paged(gradient) == is_paged(model.head.weight)
    return model() * gradient.norm(dtype=torch.float64)


LOSSES = {
    "plain": lambda model: model(),
    "checkpoint": lambda model: model(partial(checkpoint, model.head, use_reentrant=False)),
    "reentrant": lambda model: model(partial(checkpoint, model.head, use_reentrant=True)),
    "autograd.grad": with_grad_of_a_checkpoint,
    "@": lambda model: model(lambda hidden: hidden @ model.head.weight.T),
    "matmul": lambda model: model(lambda hidden: torch.matmul(hidden, model.head.weight.t())),
    "penalty": lambda model: model() + model.head.weight.square().mean() + model.head.weight.norm(),
    "indexing": lambda model: model() + model.head.weight[ids() - 1].mean(),
    "some rows": lambda model: model() + F.linear(model.hidden(), model.head.weight[9:]).mean(),
    "replaced rows": lambda model: model(
        lambda hidden: F.linear(hidden, model.head.weight.index_copy(0, ids()[1], hidden[0]))
    ),
    "no rows": lambda model: model() + model.head(model.embedding(ids()[:0])).sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_tied_layers_with_accumulation(pair, name):
    model, plain = pair(Tied)
    for _ in range(2):
        losses = [LOSSES[name](network) for network in (model, plain)]
        assert_same(*losses, **ROUNDING)
        for loss in losses:
            loss.backward()
        assert is_paged(model.head.weight.grad)
        assert_same_gradients(model, plain, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16(pair, autocast):
    model, plain = pair(partial(nn.Linear, WIDTH, ROWS, dtype=None if autocast else torch.bfloat16))
    results = []
    for layer in model, plain:
        inputs = noise(2, 3, WIDTH).to(layer.weight.dtype).requires_grad_()
        with torch.autocast("cpu", enabled=autocast):
            output = layer(inputs)
            loss = (output * noise(ROWS)).sum() + (inputs @ inputs.mT).sum() / 100
        loss.backward()
        results.append((output, inputs.grad))
    for ours, theirs in zip(*results, strict=True):
        assert_same(ours, theirs, **IN_BF16)
    assert_same_gradients(model, plain, **IN_BF16)


def test_frozen_and_in_inference_mode(pair):
    model, plain = pair(Tied)
    for network in model, plain:
        network.head.weight.requires_grad_(False)
        network().backward()
    assert_same_gradients(model, plain, **ROUNDING)
    with torch.inference_mode():
        assert_same(model(), plain(), **ROUNDING)


def test_attention(pair):
    model, plain = pair(partial(nn.MultiheadAttention, 192, 2))
    for layer in model, plain:
        layer(*[noise(3, 192)] * 3)[0].sum().backward()
    assert_same_gradients(model, plain, **ROUNDING)


def test_generate(pair):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=ROWS, n_positions=16, n_embd=32, n_layer=1, n_head=2, eos_token_id=0
    )
    model, plain = pair(lambda: transformers.GPT2LMHeadModel(config).eval())
    assert_same(*(m.generate(ids()[:, :3], max_new_tokens=4) for m in (model, plain)))


@pytest.mark.parametrize(
    "options",
    [{}, {"padding_idx": 5}, {"padding_idx": -1}, {"scale_grad_by_freq": True}],
    ids=str,
)
def test_embedding(pair, options):
    model, plain = pair(partial(nn.Embedding, ROWS, WIDTH, **options))
    outputs = [layer(ids().int()) for layer in (model, plain)]
    assert_same(*outputs)
    for output in outputs:
        output.backward(noise(*output.shape))
    assert_same_gradients(model, plain)
    for bad in -1, ROWS:
        with pytest.raises(IndexError, match="out of range"):
            model(torch.tensor([bad]))


@pytest.mark.parametrize("kind", [optim.SGD, optim.SparseAdam, optim.Adagrad])
@pytest.mark.not_on("mock", reason="it has no sparse tensors")
def test_sparse_embedding(pair, kind):
    model, plain = pair(partial(nn.Embedding, ROWS, WIDTH, padding_idx=0, sparse=True))
    for layer in model, plain:
        optimizer = kind(layer.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            layer(ids()).square().sum().backward()
            optimizer.step()
    assert_same_weights(model, plain)


@pytest.mark.not_on("mock", reason="it has no sparse tensors")
def test_a_sparse_embedding_tied_to_a_head(pair):
    model, plain = pair(partial(Tied, sparse=True))
    for network in model, plain:
        network().backward()
    assert_same_gradients(model, plain, **ROUNDING)


EXACT = {
    "binary": lambda a, b: a * b + 2,
    "row": lambda a, b: a + noise(WIDTH),
    "column": lambda a, b: a / b[:, :1],
    "grown": lambda a, b: a - noise(2, 1, 1),
    "one element": lambda a, b: a * noise(1, 1, 1),
    "promotion": lambda a, b: (a + noise().double(), a + noise(1).double(), a > b),
    "transposes": lambda a, b: (a.t() + b.t(), noise(WIDTH, ROWS) + a.t(), a.t().contiguous()),
    "two layouts": lambda a, b: a.add_(b.view(WIDTH, ROWS).t()),
    "two outputs": lambda a, b: torch.frexp(a),
    "where": lambda a, b: (torch.where(a > 0, a, b), a.masked_fill(b > 0, 1)),
    "in place": lambda a, b: a.clamp_(-1, 1).mul_(b).add_(a).masked_fill_(b > 1, 3).neg_(),
    "out": lambda a, b: (torch.mul(a, 2, out=b), torch.add(a, b, out=torch.empty(0))),
    "halves": lambda a, b: (a[:1000].copy_(a[1000:2000]), b[:1000] + b[1049:]),
    "shifted": lambda a, b: a[1:] - a[:-1],
    "far rows": lambda a, b: (a[0].add_(a[-1]), torch.dot(b[0], b[-1]), torch.cat([a[0], a[-1]])),
    "columns": lambda a, b: (a[:, 3].sort(), a[:, ::2].add_(1), b[:, :2].copy_(b[:, 2:4])),
    "fills": lambda a, b: (a.fill_(2), b[5:].zero_(), a[:, 1].fill_(noise())),
    "copies": lambda a, b: (a.clone(), a.copy_(b), b.copy_(noise(WIDTH)), a.half(), a.long()),
    "equal": lambda a, b: [torch.equal(a, x) for x in (a, a.clone(), b, a[1:])],
    "last differs": lambda a, b: (b.copy_(a)[-1, -1].add_(1), a.equal(b), a.allclose(b, atol=2)),
    "selections": lambda a, b: (
        a.max(),
        a.min(),
        a.amax(0),
        a.t().amin(0, True),
        a.any(1),
        b.all(),
    ),
    "lookups": lambda a, b: (a[ids()], a[-ids()[0]], a.index_select(0, ids()[1])),
    "row edits": lambda a, b: (a.__setitem__(-ids(), 1) or a, b.index_put_((ids(),), a[5], True)),
    "rows in place": lambda a, b: (
        a.index_copy_(0, ids()[1], b[:30]).index_fill_(0, -ids()[0], 2),
        b.index_add_(0, ids()[0].int(), noise(30, WIDTH), alpha=2),
    ),
    "rows of a copy": lambda a, b: (
        a.index_copy(0, ids()[1], noise(30, WIDTH)),
        a.index_add(-2, ids()[0], b[:30]),
        a.index_fill(0, torch.tensor(-1), noise()),
        a.index_put((ids(),), b[5]),
    ),
    "counts": lambda a, b: (a.norm(0), a.view(torch.int32).sum(), a.norm(torch.inf)),
    "foreach": lambda a, b: (torch._foreach_max([a, b]), torch._foreach_add([a, b], [b, a])),
    "joins": lambda a, b: (torch.cat([a, noise(0), b.half()], -1), torch.stack([a, b], 1)),
    "nothing": lambda a, b: a * torch.empty(0, 1, 1),
    "normal": lambda a, b: (a.normal_(1, 2), b.view(-1)[: 5 * 2**14 + 3].normal_(), torch.rand(1)),
    "uniform": lambda a, b: (a.uniform_(), b.random_(9), torch.rand(1)),
    "truncated": lambda a, b: nn.init.trunc_normal_(a),
}
ROUNDED = {
    "sums": lambda a, b: (a.sum(), a.sum(0), a.t().sum(0, True), a.sum(dtype=torch.float64)),
    "means": lambda a, b: (a.mean(), a.mean(-1), a.view(3, 683, WIDTH).mean((0, 2))),
    "norms": lambda a, b: (a.norm(), a.norm(1), a.norm(dim=0), a[:, ::2].norm(3), a.norm(-1)),
    "spreads": lambda a, b: (a.std(), a.var(0), a.var(1, correction=0, keepdim=True)),
    "foreach norms": lambda a, b: torch._foreach_norm([a, b], 2, torch.float64),
    "foreach powers": lambda a, b: torch._foreach_powsum([a, b], 3, torch.float64),
}


def assert_same_results(ours, theirs, **tolerance):
    if isinstance(theirs, torch.Tensor):
        assert ours.stride() == theirs.stride() or not theirs.numel()
        assert_same(ours, theirs, **tolerance)
    elif isinstance(theirs, bool):
        assert ours is theirs
    else:
        for parts in zip(ours, theirs, strict=True):
            assert_same_results(*parts, **tolerance)


@pytest.mark.parametrize("name", EXACT | ROUNDED)
def test_operations(pair, name):
    model, plain = pair(two_matrices)
    results = []
    for matrices in model, plain:
        torch.manual_seed(2)
        with torch.no_grad():
            results.append((EXACT | ROUNDED)[name](*matrices))
    assert_same_results(*results, **({"rtol": 2e-5, "atol": 1e-4} if name in ROUNDED else {}))
    assert_same_weights(model, plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_building_and_casting_in_other_dtypes(pair, dtype):
    def make():
        return nn.Sequential(
            nn.Embedding(ROWS, WIDTH, dtype=dtype), nn.Linear(WIDTH, ROWS).to(dtype)
        )

    model, plain = pair(make)
    ulp = torch.finfo(dtype).eps
    for reduce in torch.norm, torch.sum, torch.std:
        exact = reduce(plain[0].weight.double()).to(dtype)
        assert_same(reduce(model[0].weight), exact, rtol=max(ulp, 1e-12))
    assert_same_weights(copy.deepcopy(model).float().half(), plain.float().half())
    assert all(map(is_paged, model.half().parameters()))


OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "SGD fused": partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "AdamW": optim.AdamW,
    "AdamW foreach": partial(optim.AdamW, foreach=True, amsgrad=True),
    "AdamW fused": partial(optim.AdamW, fused=True),
    "Adafactor": optim.Adafactor,
    "RMSprop": optim.RMSprop,
    "ours": partial(swapstore.AdamW, max_grad_norm=0.5),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_with_clipping_and_a_loss_scale(pair, name):
    model, plain = pair(partial(nn.Embedding, ROWS, WIDTH))
    for layer in model, plain:
        optimizer, scaler = OPTIMIZERS[name](layer.parameters()), torch.GradScaler("cpu")
        for step in range(2):
            optimizer.zero_grad()
            scaler.scale((layer(ids().roll(step)) * noise(*ids().shape, WIDTH)).sum()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(layer.parameters(), 1.0, foreach=bool(step))
            scaler.step(optimizer)
            scaler.update()
    assert_same_weights(model, plain, **ROUNDING)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_our_adam_with_a_gradient_in_another_layout_and_edits(pair, dtype):
    model, plain = pair(partial(nn.Embedding, ROWS, WIDTH, dtype=dtype))
    for layer in model, plain:
        optimizer = swapstore.AdamW(layer.parameters())
        layer.weight.grad = noise(WIDTH, ROWS).to(dtype).t()
        for _ in range(2):
            optimizer.step()
            layer.weight.data.clamp_(-1, 1)
    assert_same_weights(model, plain)


def penalize_gradient(model):
    (gradient,) = torch.autograd.grad(model(), model.body.weight, create_graph=True)
    gradient.square().sum().backward()


UNTILED = {
    "product": lambda model: (noise(2, ROWS) @ model.head.weight).sum().backward(),
    "max_norm": lambda model: F.embedding(ids(), model.head.weight, max_norm=0.1),
    "sort": lambda model: model.head.weight.sort(0),
    "bernoulli_": lambda model: model.head.weight.data.bernoulli_(),
    "strided normal_": lambda model: model.head.weight.data[:, ::2].normal_(),
    "create_graph": penalize_gradient,
    "Muon": lambda model: (model().backward(), optim.Muon([model.head.weight]).step()),
}


@pytest.mark.parametrize("name", UNTILED)
def test_what_cannot_be_tiled_names_a_budget_that_works(pair, open_store, name):
    model, plain = pair(Tied)
    with pytest.raises(swapstore.BudgetError, match=r"embedding\.weight") as caught:
        UNTILED[name](model)
    budget = re.search(r"at least (\d+MiB)", str(caught.value))[1]
    model = swapstore.offload(copy.deepcopy(plain), open_store(budget))
    for network in model, plain:
        torch.manual_seed(0)
        UNTILED[name](network)
    assert_same_weights(model, plain)
    assert_same_gradients(model, plain)


def test_bad_arguments_get_torchs_errors(pair):
    (a, _), _ = pair(two_matrices)
    with pytest.raises(IndexError, match="out of range"):
        a.sum(2)
    with pytest.raises(IndexError, match="out of range"):
        a.index_copy(0, torch.tensor([-1]), noise(1, WIDTH))
    with pytest.raises(RuntimeError, match="floating point"):
        a.data.view(torch.int32).mean()
    with pytest.raises(RuntimeError, match="broadcast"):
        a + noise(3)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        F.linear(noise(2, 3), a)
