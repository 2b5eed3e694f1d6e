"""Mixtures of experts, in a pool that is smaller than one layer's."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from memory import growth_mib
from oracle import (
    assert_same,
    assert_same_gradients,
    assert_same_weights,
    assert_went_to_disk,
    final_stats,
    weight_bytes,
)
from torch import nn
from twins import language_model, tokens, train

import swapstore
from swapstore.hf import from_pretrained

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_key_value_heads": 2, "vocab_size": 64}
KINDS = {  # an expert has 96 KiB, and a layer's have 3 MiB
    "MixtralForCausalLM": {"intermediate_size": 128, "num_local_experts": 32},
    "Qwen3MoeForCausalLM": {"moe_intermediate_size": 128, "num_experts": 32},
}


def saved(folder, kind="Qwen3MoeForCausalLM", **options):
    model = language_model(kind, **SIZES, **KINDS[kind], num_experts_per_tok=2, **options)
    model.save_pretrained(folder, max_shard_size="2MB")
    return model.eval()


def generate(model, count=4):
    ids = torch.tensor([[5]], device=model.device)
    options = {"return_dict_in_generate": True, "output_logits": True}
    return torch.cat(
        model.generate(ids, min_new_tokens=count, max_new_tokens=count, **options).logits
    )


@pytest.mark.parametrize(("kind", "in_place"), zip(KINDS, (False, True), strict=True))
def test_it_generates_and_trains(tmp_path, open_store, anywhere, kind, in_place):
    plain, store = saved(tmp_path / "model", kind).to(anywhere), open_store()
    paged = from_pretrained(tmp_path / "model", store, in_place=in_place)
    swapstore.offload(paged, store, anywhere)
    assert_same(generate(paged), generate(plain))
    assert (final_stats(store).written_bytes == 0) == in_place
    for model in (paged, plain):
        for ids in tokens().to(anywhere):
            model(input_ids=ids[None], labels=ids[None]).loss.backward()
    assert_same_gradients(paged, plain)
    train(paged, swapstore.AdamW(paged.parameters(), eps=1e-5), steps=2)
    train(plain, torch.optim.AdamW(plain.parameters(), eps=1e-5), steps=2)
    assert_same(generate(paged), generate(plain), rtol=1e-4, atol=1e-5)
    assert_went_to_disk(store, weight_bytes(plain))
    paged.save_pretrained(tmp_path / "trained")
    assert_same_weights(paged, type(plain).from_pretrained(tmp_path / "trained").to(anywhere))


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager", "batched_mm"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_token_reads_only_its_experts(tmp_path, open_store, implementation, in_place):
    plain = saved(tmp_path / "model", experts_implementation=implementation)
    experts = sum(p.nbytes for p in plain.parameters() if p.dim() == 3)
    active, expected, read = weight_bytes(plain) - experts * 30 / 32, generate(plain, 12), []
    for pool in ("256KiB", "1MiB", "3MiB", "5MiB"):
        store, options = open_store(pool), {"experts_implementation": implementation}
        paged = from_pretrained(tmp_path / "model", store, in_place=in_place, **options)
        store.flush()
        before = store.stats().read_bytes
        assert_same(generate(paged, 12), expected)
        read.append((final_stats(store).read_bytes - before) / 12)
    assert read == sorted(read, reverse=True) and 0 < read[-1] < read[0] < 1.5 * active


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_interleaving(tmp_path, open_store, reentrant):
    plain, store = saved(tmp_path / "model"), open_store()
    paged = from_pretrained(tmp_path / "model", store, in_place=True)

    def step(model, ids):
        model(input_ids=ids[None], labels=ids[None]).loss.backward()

    for model in (paged, plain):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    for _ in range(2):
        swapstore.interleave(paged, lambda ids: step(paged, ids), list(tokens()))
        for ids in tokens():
            step(plain, ids)
    assert_same_gradients(paged, plain)


def test_the_update_in_backward(tmp_path, open_store):
    saved(tmp_path / "model")
    early, late = (from_pretrained(tmp_path / "model", open_store()) for _ in range(2))
    train(early, swapstore.AdamW(early.parameters(), update_in_backward=True), steps=2)
    train(late, swapstore.AdamW(late.parameters()), steps=2)
    assert_same_weights(early, late)


class Experts(nn.Module):
    def __init__(self, transposed, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.transposed = transposed
        self.weight = nn.Parameter(torch.randn(8, 64, 64, dtype=dtype))
        self.bias = nn.Parameter(torch.randn(8, 64, dtype=dtype))

    def forward(self, rows):
        ends = torch.tensor([0, 3, 3, 4, 4, 4, 9, 9], dtype=torch.int32)
        weight = self.weight.mT if self.transposed else self.weight
        product = F.grouped_mm(rows, weight, offs=ends).add_(self.bias[0])
        return product + F.linear(rows, self.weight[-1], self.bias[-1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("pool", ["96KiB", "1MiB"])
def test_a_grouped_product_and_its_derivatives(open_store, transposed, pool, dtype):
    plain = Experts(transposed, dtype)
    paged, results = swapstore.offload(copy.deepcopy(plain), open_store(pool)), []
    for model in (paged, plain):
        rows = torch.linspace(-1, 1, 9 * 64, dtype=dtype).view(9, 64).requires_grad_()
        with torch.inference_mode():
            inferred = model(rows)
        model(rows).square().sum().backward()
        (slope,) = torch.autograd.grad(model(rows).square().sum(), rows, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.square().sum(), model.weight)
        results.append([inferred, rows.grad, model.weight.grad, slope, curvature])
    for number, pair in enumerate(zip(*results, strict=True)):
        assert_same(*pair, str(number))


def test_an_expert_that_is_changed_is_read_anew(open_store):
    plain = Experts(False).requires_grad_(False)
    paged, rows = swapstore.offload(copy.deepcopy(plain), open_store("96KiB")), torch.ones(9, 64)
    for edit in (lambda w: w[1].add_(1), lambda w: w.mul_(2), torch.Tensor.zero_):
        for model in (paged, plain):
            model(rows)
            edit(model.weight)
        assert_same(paged(rows), plain(rows))
        ids = torch.tensor([[7, -7], [7, 0]])
        assert_same(paged.weight[ids], plain.weight[ids])
    with pytest.raises(IndexError):
        paged.weight[torch.tensor([8])]


def test_a_layers_experts_never_pass_through_ram_whole(tmp_path):
    sizes = {"hidden_size": 256, "num_hidden_layers": 1, "intermediate_size": 512}
    config = transformers.MixtralConfig(**SIZES | sizes, num_local_experts=160)
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(config)
    assert weight_bytes(model) > 240 << 20
    model.bfloat16().to_empty(device="cpu")
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.01)
    model.save_pretrained(tmp_path / "model")
    setup = """
        import transformers
        transformers.MixtralForCausalLM, swapstore.hf.from_pretrained
        store, ids = swapstore.Store(folder, "16MiB"), torch.arange(8)[None]
    """
    measured = """
        model = swapstore.hf.from_pretrained(folder + "/model", store, dtype="float32")
        model.generate(ids, max_new_tokens=2)
        model(input_ids=ids, labels=ids).loss.backward()
        swapstore.SGD(model.parameters(), lr=0.1).step()
        model.save_pretrained(folder + "/trained")
    """
    # The smaller of the layer's two tensors has 80 MiB.
    assert growth_mib(tmp_path, setup, measured) < 16 + 80
