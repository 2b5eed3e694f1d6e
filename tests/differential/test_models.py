"""Each kind of model trains, and then evaluates, exactly as it does unpaged."""

import pytest
import torch
import transformers as hf
from scenarios import both_ways, dense, stack, training
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import swapstore

SMALL = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
TEXT = {**SMALL, "intermediate_size": 128, "vocab_size": 128}
T5 = {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "decoder_start_token_id": 0}

TRANSFORMERS = {
    "Llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)),
    "tied Llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, tie_word_embeddings=True)),
    "GPT-2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, vocab_size=128, n_positions=64)),
    "T5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5, vocab_size=128)),
    "BERT": lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT, max_position_embeddings=64)),
    "Mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=4)
    ),
}


def then_evaluate(loss_of):
    def scenario(model):
        losses = training(loss_of)(model)
        model.eval()
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                losses.append(loss_of(model, 0).clone())
        return losses

    return scenario


def language_loss(model, step):
    ids = torch.randint(1, 128, (2, 3 + step))
    return model(input_ids=ids, labels=ids).loss


def loss_on(*shape, dtype=torch.float32):
    return lambda model, step: model(torch.randn(shape).to(dtype)).abs().square().mean()


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_language_models(open_store, name):
    both_ways(open_store, TRANSFORMERS[name], then_evaluate(language_loss))


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_building_gives_the_same_language_model(open_store, name):
    torch.manual_seed(0)
    expected = TRANSFORMERS[name]()
    torch.manual_seed(0)
    store = open_store("256KiB")
    with swapstore.building(store):
        model = TRANSFORMERS[name]()
    assert list(dict(model.named_parameters())) == list(dict(expected.named_parameters()))
    assert all(map(torch.equal, model.parameters(), expected.parameters()))
    assert store.stats().read_bytes > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_llama(open_store, dtype):
    both_ways(open_store, lambda: TRANSFORMERS["Llama"]().to(dtype), then_evaluate(language_loss))


def test_vision_transformer(open_store):
    config = hf.ViTConfig(**SMALL, intermediate_size=128, image_size=16, patch_size=8)

    def loss_of(model, step):
        return model(torch.randn(2, 3, 16, 16), labels=torch.tensor([0, 1])).loss

    both_ways(open_store, lambda: hf.ViTForImageClassification(config), then_evaluate(loss_of))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_with_batch_norm(open_store, layout):
    def block():
        return nn.Sequential(nn.Conv2d(24, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU())

    def build():
        return stack(block).append(nn.ConvTranspose2d(24, 3, 2)).to(memory_format=layout)

    both_ways(open_store, build, then_evaluate(loss_on(2, 24, 6, 6)))


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_that_are_parameters(open_store, kind):
    def block():
        norm = kind(4, track_running_stats=True)
        for name in "running_mean", "running_var":
            setattr(norm, name, nn.Parameter(getattr(norm, name), requires_grad=False))
        return dense().append(norm)

    both_ways(open_store, lambda: stack(block), then_evaluate(loss_on(3, 4, 64)))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers(open_store, kind, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # as it is for one so large

    def loss_of(model, step):
        return model(torch.randn(5, 2, 48))[0].square().mean()

    def build():
        return kind(48, 48, num_layers=6, bidirectional=True, dropout=0.1)

    both_ways(open_store, build, then_evaluate(loss_of))


def test_multihead_attention_and_its_fast_path(open_store):
    def build():
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        return nn.ModuleList(
            [nn.TransformerEncoder(layer, 8), nn.MultiheadAttention(32, 4, batch_first=True)]
        )

    def loss_of(model, step):
        padding = torch.arange(6) >= torch.tensor([[6], [4]])
        hidden = model[0](torch.randn(2, 6, 32), src_key_padding_mask=padding)
        return model[1](hidden, hidden, hidden)[0].square().mean()

    both_ways(open_store, build, then_evaluate(loss_of))


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).t()


REWRITES = {
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "old weight norm": nn.utils.weight_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "custom": lambda layer: parametrize.register_parametrization(layer, "weight", Symmetric()),
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
}
REMOVALS = {
    "old weight norm": nn.utils.remove_weight_norm,
    "old spectral norm": nn.utils.remove_spectral_norm,
    "pruning": lambda layer: prune.remove(layer, "weight"),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("before_paging", [True, False])
@pytest.mark.parametrize("name", REWRITES)
def test_parametrizations(open_store, name, before_paging):
    def rewrite(model):
        for block in model[::3]:
            REWRITES[name](block[0])
        return model

    def scenario(model):
        losses = then_evaluate(loss_on(4, 64))(model if before_paging else rewrite(model))
        model(torch.ones(64))
        remove = REMOVALS.get(name, lambda m: parametrize.remove_parametrizations(m, "weight"))
        for block in model[::3]:
            remove(block[0])
        return losses, training(loss_on(4, 64), steps=1)(model)

    both_ways(
        open_store, lambda: rewrite(stack(dense)) if before_paging else stack(dense), scenario
    )


class Oddities(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = stack(dense)
        self.transposed = nn.Parameter(torch.randn(64, 64).t())
        self.gapped = nn.Parameter(torch.randn(64, 128)[:, 1::2])
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.empty = nn.Parameter(torch.zeros(0, 64))
        self.order = nn.Parameter(torch.randperm(64), requires_grad=False)
        self.mask = nn.Parameter(torch.rand(64) > 0.2, requires_grad=False)
        self.wide = nn.Linear(64, 64, dtype=torch.float64)
        self.narrow = nn.Linear(64, 64, dtype=torch.bfloat16)
        self.complex = nn.Parameter(torch.randn(64, dtype=torch.complex64))
        shared = torch.randn(100)
        self.first, self.second = nn.Parameter(shared[3:67]), nn.Parameter(shared[30:94])
        self.body[1][0].weight = self.body[0][0].weight

    def forward(self, x):
        x = (self.body(x) @ self.transposed).tanh() @ self.gapped * self.scalar
        x = x[:, self.order] * self.mask + self.empty.sum(0) + self.first * self.second
        x = self.narrow(self.wide(x.double()).bfloat16()).float()
        return (x * self.complex.conj() + self.complex.conj().imag).abs() / 10


def test_odd_parameters_and_mixed_dtypes(open_store):
    model = both_ways(open_store, Oddities, then_evaluate(loss_on(4, 64)))
    assert (model.transposed.stride(), model.gapped.stride()) == ((1, 64), (128, 2))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad])
@pytest.mark.not_on("mock", reason="it has no sparse tensors")
def test_sparse_gradients(open_store, kind):
    def scenario(model):
        optimizer = kind(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(2):
                ids = torch.randint(64, (5,))
                sum(table(ids) for table in model).square().sum().backward()
            optimizer.step()

    both_ways(open_store, lambda: stack(lambda: nn.Embedding(64, 64, sparse=True)), scenario)


@pytest.mark.not_on("mock", reason="it has no sparse tensors")
def test_our_adam_refuses_sparse_gradients_by_name(open_store):
    table = swapstore.offload(nn.Embedding(8, 8, sparse=True), open_store())
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match=r"sparse gradients.*SparseAdam"):
        swapstore.AdamW(table.parameters()).step()


def test_embeddings_that_renormalise_in_place(open_store):
    def loss_of(model, step):
        ids = torch.randint(64, (2, 5))
        return sum(table(ids).square().mean() for table in model)

    def build():
        kinds = [nn.Embedding, nn.EmbeddingBag] * 6
        return nn.ModuleList(kind(64, 64, max_norm=1.0, padding_idx=0) for kind in kinds)

    both_ways(open_store, build, then_evaluate(loss_of))


def test_a_frozen_teacher_beside_a_student(open_store):
    def build():
        return nn.ModuleDict(
            {"teacher": stack(dense).requires_grad_(False), "student": stack(dense)}
        )

    def loss_of(model, step):
        x = torch.randn(4, 64)
        return (model["student"](x) - model["teacher"](x)).square().mean()

    both_ways(open_store, build, training(loss_of))


def test_lazy_and_meta_parameters_are_left_for_a_later_offload(open_store):
    store = open_store("128KiB")
    model = stack(dense).append(nn.LazyLinear(8))
    model.unused = nn.Parameter(torch.empty(2, device="meta"))
    expected = swapstore.offload(model, store)(torch.ones(64))
    assert type(model[-1].weight) is nn.Parameter and model.unused.is_meta
    assert torch.equal(swapstore.offload(model, store)(torch.ones(64)), expected)
    assert type(model[-1].weight) is not nn.Parameter
    assert store.stats().read_bytes > 0
