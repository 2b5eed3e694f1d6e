import pytest
import safetensors.torch
import torch
import transformers
from oracle import assert_same, assert_same_weights, assert_went_to_disk
from runs import Run, assert_same_state
from torch import nn
from twins import language_model, train

import swapstore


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
    plain.load_state_dict(safetensors.torch.load_file(path / "model.safetensors"))
    assert_same_weights(run.model.bfloat16(), plain)


def test_refusals(path):
    run = Run().save(path)
    with pytest.raises(swapstore.ConfigError, match="which is a checkpoint"):
        swapstore.export_weights(path, run.model)
    with pytest.raises(swapstore.ConfigError, match="dtype='fp32'"):
        swapstore.export_weights(path.parent / "other", run.model, dtype="fp32")
    with pytest.raises(swapstore.ConfigError, match="weight: it is on the meta device"):
        swapstore.export_weights(path.parent / "other", nn.Linear(1, 1, device="meta"))
