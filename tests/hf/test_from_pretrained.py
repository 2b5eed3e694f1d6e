"""`from_pretrained` against transformers' own, on small saved models."""

import copy
import json
import logging
import os
import subprocess
import sys
import threading

import pytest
import torch
import transformers
from oracle import assert_same, assert_same_weights, assert_went_to_disk, weight_bytes
from safetensors.torch import load_file, save_file

import swapstore
from swapstore.hf import from_pretrained
from swapstore.paging import is_paged
from swapstore.paging.files.saved import tensors_in

DECODER = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "tied": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 3, "num_hidden_layers": 6}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 512, "n_embd": 64, "n_layer": 10, "n_head": 4}),
    "t5": ("T5ForConditionalGeneration", {"vocab_size": 512, "d_model": 64, "d_ff": 128}),
    "resnet": ("ResNetModel", {"hidden_sizes": [64] * 4, "layer_type": "basic"}),
}
TOKENS = torch.arange(3, 19).view(2, 8)


def save(folder, kind="llama", max_shard_size="1GB", dtype=torch.float32, **settings):
    name, defaults = MODELS[kind]
    cls = getattr(transformers, name)
    torch.manual_seed(0)
    model = cls(cls.config_class(**defaults | settings)).to(dtype)
    with torch.no_grad():  # so that a tensor that is initialised again, not loaded, shows
        for tensor in model.state_dict().values():
            tensor.add_(torch.rand(tensor.shape) / 64 if tensor.is_floating_point() else 7)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return cls


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(edit(weights), path, metadata={"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_both(folder, store, cls, model_class=None, **options):
    torch.manual_seed(1)
    paged = from_pretrained(folder, store, model_class=model_class, **options)
    torch.manual_seed(1)
    plain = cls.from_pretrained(folder, **options)

    assert type(paged) is type(plain)
    assert paged.config.to_dict() == plain.config.to_dict()
    assert not any(module.training for module in paged.modules())
    assert_same_weights(paged, plain)
    # Tied parameters are listed once, so this compares the ties too.
    assert [(name, p.requires_grad) for name, p in paged.named_parameters()] == [
        (name, p.requires_grad) for name, p in plain.named_parameters()
    ]
    assert all(map(is_paged, paged.parameters()))
    for (name, ours), theirs in zip(paged.named_buffers(), plain.buffers(), strict=True):
        assert not is_paged(ours), name
        assert_same(ours, theirs, name)
    assert_went_to_disk(store)
    return paged, plain


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.mark.parametrize("max_shard_size", ["1GB", "200KB"])
@pytest.mark.parametrize("kind", MODELS)
def test_equals_transformers(folder, open_store, kind, max_shard_size):
    cls = save(folder, kind, max_shard_size)
    assert (folder / "model.safetensors.index.json").exists() == (max_shard_size == "200KB")
    paged, plain = load_both(folder, open_store(), cls)
    inputs = {
        "t5": {"input_ids": TOKENS, "decoder_input_ids": TOKENS},
        "resnet": {"pixel_values": torch.randn(1, 3, 32, 32)},
    }.get(kind, {"input_ids": TOKENS})
    # Off the mapped file: BLAS rounds differently on weights that are not aligned like torch's.
    plain = copy.deepcopy(plain)
    with torch.no_grad():
        assert_same(paged(**inputs)[0], plain(**inputs)[0])


def test_experts_saved_one_by_one_are_fused(folder, open_store):
    cls = save(folder, "mixtral")
    assert any(".experts.2.w1" in name for name in load_file(folder / "model.safetensors"))
    paged, _ = load_both(folder, open_store(), cls, dtype=torch.float64)
    assert paged.model.layers[0].mlp.experts.gate_up_proj.shape == (3, 256, 64)


def test_keys_without_their_prefix(folder, open_store):
    cls = save(folder, "gpt2")
    edit_weights(folder, lambda old: {k.removeprefix("transformer."): v for k, v in old.items()})
    paged, _ = load_both(folder, open_store(), cls)
    assert paged.lm_head.weight is paged.transformer.wte.weight


@pytest.mark.parametrize("difference", [0, 1])
def test_both_halves_of_a_tie_are_in_the_file(folder, open_store, difference):
    cls = save(folder, "tied", vocab_size=8192)
    embedding = "model.embed_tokens.weight"
    edit_weights(folder, lambda old: old | {"lm_head.weight": old[embedding] + difference})
    load_both(folder, open_store(), cls)


@pytest.mark.parametrize(
    ("kind", "saved", "wanted"),
    [
        ("llama", torch.bfloat16, "auto"),
        ("llama", torch.bfloat16, torch.float32),
        ("llama", torch.float32, "bfloat16"),
        ("t5", torch.float32, torch.float16),  # keeps some layers in fp32
    ],
)
def test_dtype(folder, open_store, kind, saved, wanted):
    cls = save(folder, kind, dtype=saved, vocab_size=4096)
    load_both(folder, open_store(), cls, dtype=wanted)


def test_a_tensor_larger_than_the_pool_and_than_a_tile(folder, open_store):
    cls = save(folder, "tied", dtype=torch.bfloat16, vocab_size=70_001)
    paged, _ = load_both(folder, open_store(), cls, dtype=torch.float32)
    assert paged.lm_head.weight.nbytes > 16 << 20


def test_a_missing_head_is_initialised(folder, open_store):
    save(folder)
    auto = transformers.AutoModelForSequenceClassification
    paged, _ = load_both(folder, open_store(), auto, model_class=auto, num_labels=5)
    assert paged.score.weight.shape == (5, 64)
    assert 0.01 < paged.score.weight.std() < 0.03


def test_a_resized_layer_is_initialised(folder, open_store):
    cls = save(folder)
    store = open_store()
    paged, _ = load_both(folder, store, cls, vocab_size=9000, ignore_mismatched_sizes=True)
    assert paged.lm_head.weight.shape == (9000, 64)


def test_options_and_generation_config(folder, open_store):
    cls = save(folder / "inner")
    transformers.GenerationConfig(max_new_tokens=5, min_new_tokens=5).save_pretrained(
        folder / "inner"
    )
    (folder / "inner/model.safetensors").rename(folder / "inner/model.small.safetensors")
    options = {"subfolder": "inner", "variant": "small", "attn_implementation": "eager"}
    paged, plain = load_both(folder, open_store(), cls, **options)
    assert paged.config._attn_implementation == "eager"
    assert paged.generate(TOKENS).shape == (2, 13)
    assert torch.equal(paged.generate(TOKENS), plain.generate(TOKENS))


def test_loading_info(folder, open_store):
    save(folder)
    edit_weights(folder, lambda old: old | {"stray": torch.zeros(0)})
    model, info = from_pretrained(folder, open_store(), output_loading_info=True)
    assert set(info["unexpected_keys"]) == {"stray"}
    assert all(map(is_paged, model.parameters()))


def test_one_summary_is_logged(folder, open_store, caplog):
    save(folder, "tied")
    store = open_store()
    with caplog.at_level(logging.INFO, "swapstore"):
        model = swapstore.offload(from_pretrained(folder, store), store)
    (summary,) = [line for line in caplog.messages if "paging" in line]
    assert f"{model.num_parameters():,} parameters" in summary
    assert "not paged" not in summary


def test_other_loads_are_left_alone(folder, open_store):
    cls = save(folder)
    others = []

    class Loader:
        @staticmethod
        def from_pretrained(name):
            thread = threading.Thread(target=lambda: others.append(cls.from_pretrained(name)))
            thread.start()
            thread.join()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        from_pretrained(folder, open_store(), model_class=Loader)
    during, after = others[0], cls.from_pretrained(folder)
    assert not any(map(is_paged, [*during.parameters(), *after.parameters()]))
    assert_same_weights(during, after)


@pytest.mark.parametrize(
    "option",
    [
        {"device_map": "auto"},
        {"device_map": 0},
        {"quantization_config": {"quant_method": "gptq"}},
        {"gguf_file": "model.gguf"},
        {"use_safetensors": False},
        {"model_class": "LlamaForCausalLM"},
    ],
    ids=str,
)
def test_refused_options_are_named(folder, open_store, option):
    with pytest.raises(swapstore.ConfigError, match=next(iter(option))):
        from_pretrained(folder, open_store(), **option)


def test_a_bin_checkpoint_is_refused(folder, open_store):
    save(folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(swapstore.ConfigError, match=r"only safetensors.*save_pretrained"):
        from_pretrained(folder, open_store())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "is quantized"),
        ({"architectures": ["NoSuchModel"]}, "NoSuchModel.*model_class="),
        ({"architectures": None}, "model_class="),
    ],
)
def test_unusable_configs(folder, open_store, change, message):
    save(folder)
    edit_config(folder, **change)
    with pytest.raises(swapstore.ConfigError, match=message):
        from_pretrained(folder, open_store())


def test_a_store_is_required(folder):
    with pytest.raises(swapstore.ConfigError, match=r"swapstore\.Store"):
        from_pretrained(folder, "/mnt/nvme")


def test_a_truncated_file(folder, open_store):
    save(folder)
    path = folder / "model.safetensors"
    last = max(tensors_in(str(path)).values(), key=lambda saved: saved.spans[0].offset)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(swapstore.CorruptionError, match=r"model\.safetensors"):
        from_pretrained(folder, open_store())
    with pytest.raises(swapstore.CorruptionError, match=last.name):
        last.read()


def run_python(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


WITHOUT_TRANSFORMERS = """
import sys
sys.modules["transformers"] = None
import swapstore.hf
assert "torch" not in sys.modules
try:
    swapstore.hf.from_pretrained("gpt2", None)
except swapstore.ConfigError as error:
    print(error)
"""


def test_without_transformers():
    assert "pip install 'transformers" in run_python(WITHOUT_TRANSFORMERS)


MEASURE_LOADING = """
import re, sys, pathlib, swapstore, transformers

def status(field):
    text = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(field + r":\\s*(\\d+)", text)[1]) * 1024

transformers.MixtralForCausalLM
with swapstore.Store(sys.argv[2], "16MiB") as store:
    before = status("VmRSS")
    model = swapstore.hf.from_pretrained(sys.argv[1], store, dtype="float32")
    print(status("VmHWM") - before, store.stats().written_bytes)
"""


def test_peak_memory_is_far_below_the_model_and_its_largest_tensor(folder, tmp_path):
    sizes = {"vocab_size": 128_000, "hidden_size": 512, "intermediate_size": 512}
    config = transformers.MixtralConfig(**DECODER | sizes, num_local_experts=4)
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(config)
    size, largest = weight_bytes(model), model.lm_head.weight.nbytes
    assert size > 650 << 20
    model.bfloat16().to_empty(device="cpu").save_pretrained(folder)

    growth, written = map(int, run_python(MEASURE_LOADING, folder, tmp_path / "swap").split())
    assert written >= size - (16 << 20)
    assert growth < largest / 2, f"{growth >> 20} MiB"


@pytest.mark.parametrize("version", ["4.57.6", "5.2.0"])
def test_a_transformers_that_is_too_old(open_store, monkeypatch, tmp_path, version):
    monkeypatch.setattr("importlib.metadata.version", lambda name: version)
    with pytest.raises(swapstore.ConfigError, match=f"5.3 or later, not {version}"):
        from_pretrained(tmp_path, open_store())
