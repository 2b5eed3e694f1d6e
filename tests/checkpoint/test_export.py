import resource

import pytest
import safetensors.torch
import torch
import transformers
from oracle import assert_same, assert_same_weights, assert_went_to_disk
from runs import Run, assert_same_state
from torch import nn
from twins import language_model, train

import swapstore
from swapstore.paging.files.saved import tensors_in


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_from_pretrained_opens_it_in_that_dtype(open_store, path, dtype):
    store = open_store()
    model = swapstore.offload(language_model(tie_word_embeddings=True), store)
    plain = language_model(tie_word_embeddings=True)
    train(model), train(plain)
    swapstore.export_weights(path, model, dtype=dtype)
    assert_went_to_disk(store)
    assert_same_weights(model, plain)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(path)
    assert_same_weights(loaded, plain.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("paged", [True, False])
def test_fp32_weights_come_from_the_masters(open_store, path, dtype, paged):
    model = nn.Linear(64, 64, bias=False).to(dtype)
    master = nn.Parameter(model.weight.detach().float())
    if paged:
        swapstore.offload(model, open_store())
    ours, theirs = swapstore.Adam(model.parameters(), 1e-5), torch.optim.Adam([master], 1e-5)
    model.weight.grad = torch.randn(64, 64).to(dtype)
    master.grad = model.weight.grad.float()
    ours.step(), theirs.step()
    model.weight.data[0] = master.data[0] = 0.5  # an edit wins over the master
    swapstore.export_weights(path, model, ours, torch.float32)
    exported = safetensors.torch.load_file(path / "model.safetensors")["weight"]
    assert_same(exported, master, atol=1e-8)
    assert not torch.allclose(exported, model.weight.float(), atol=1e-6, rtol=0)


def test_a_compiled_model_is_exported_under_its_own_names(open_store, path):
    model = swapstore.offload(language_model(), open_store())
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    swapstore.export_weights(path, torch.compile(nn.DataParallel(model), backend="eager"))
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(path), language_model())


def test_any_model_loads_it_strictly(open_store, path):
    run = Run(open_store("512KiB")).train(1)
    before = run.state()
    swapstore.export_weights(path, run.model, dtype=torch.bfloat16)
    assert_same_state(run.state(), before)
    plain = Run(dtype=torch.bfloat16, seed=1).model
    safetensors.torch.load_model(plain, path / "model.safetensors", strict=True)
    assert_same_weights(run.model.bfloat16(), plain)


NARROW = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"]


def narrow_model(seed, store=None):
    torch.manual_seed(seed)
    model = nn.Module()
    for name in NARROW:
        codes = torch.randint(256, (300, 500), dtype=torch.uint8).view(getattr(torch, name))
        model.register_parameter(name, nn.Parameter(codes, requires_grad=False))
    return swapstore.offload(model, store) if store else model


def bytes_of(weights):
    return {
        name: (tensor.dtype, tensor.shape, tensor.view(torch.uint8).numpy().tobytes())
        for name, tensor in weights.items()
    }


@pytest.mark.skipif(torch.float8_e4m3fnuz not in safetensors.torch._SIZE, reason="no oracle")
@pytest.mark.parametrize("paged", [True, False])
def test_the_narrowest_floats_are_exported_saved_and_loaded(open_store, path, tmp_path, paged):
    store = open_store("256KiB") if paged else None
    model, plain = narrow_model(0, store), narrow_model(0).state_dict()
    swapstore.export_weights(tmp_path, model)
    exported = tmp_path / "model.safetensors"
    assert exported.read_bytes() == safetensors.torch.save(plain, {"format": "pt"})
    assert {name: (t.dtype, t.shape) for name, t in tensors_in(str(exported)).items()} == {
        name: (t.dtype, t.shape) for name, t in plain.items()
    }
    swapstore.save_checkpoint(path, model)
    assert bytes_of(safetensors.torch.load_file(path / "model.safetensors")) == bytes_of(plain)
    swapstore.load_checkpoint(path, other := narrow_model(1, store))
    assert bytes_of(other.state_dict()) == bytes_of(plain)
    swapstore.export_weights(tmp_path, model, dtype=torch.float32)
    converted = {n: t if n.startswith("float4") else t.float() for n, t in plain.items()}
    assert bytes_of(safetensors.torch.load_file(exported)) == bytes_of(converted)
    if paged:
        assert_went_to_disk(store)


@pytest.mark.parametrize("build", [language_model, lambda: nn.Linear(100, 100)])
def test_a_limit_on_file_size_is_named(path, build):
    model, limits = build(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 10, limits[1]))
    try:
        with pytest.raises(swapstore.StorageError, match=r"16 KiB \(`ulimit -f`\)"):
            swapstore.export_weights(path, model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_refusals(path):
    run = Run().save(path)
    with pytest.raises(swapstore.ConfigError, match="which is a checkpoint"):
        swapstore.export_weights(path, run.model)
    with pytest.raises(swapstore.ConfigError, match="dtype='fp32'"):
        swapstore.export_weights(path.parent / "other", run.model, dtype="fp32")
    with pytest.raises(swapstore.ConfigError, match="weight: it is on the meta device"):
        swapstore.export_weights(path.parent / "other", nn.Linear(1, 1, device="meta"))
