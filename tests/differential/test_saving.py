"""Files saved from a paged model are the ones that the plain model gives."""

import copy
import gc
import io
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from memory import growth_mib
from oracle import assert_same, assert_same_weights, assert_went_to_disk, batch, mlp
from safetensors.torch import save_file
from torch import nn
from twins import compare, language_model, train

import swapstore
import swapstore.hf

MODELS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "mixtral": {"name": "MixtralForCausalLM", "num_local_experts": 3, "num_key_value_heads": 2},
    "gpt2": {"name": "GPT2LMHeadModel", "n_positions": 16},
    "t5": {
        "name": "T5ForConditionalGeneration",
        "d_ff": 96,
        "d_kv": 8,
        "decoder_start_token_id": 0,
    },
}


def tied():
    model = mlp()
    model[3].weight = model[0].weight
    return model


def files_in(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def round_trip(value, **options):
    torch.save(value, file := io.BytesIO())
    assert b"swapstore" not in file.getvalue()
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.not_on("mock", "cuda", reason="torch.save writes paged tensors as CPU tensors")
def test_torch_save_writes_ordinary_tensors_and_keeps_ties(open_store):
    def scenario(model):
        optimizer = swapstore.AdamW(model.parameters())
        for _ in range(2):
            train(model, optimizer)
            state = round_trip(model.state_dict(), weights_only=True)
            assert state["0.weight"].data_ptr() == state["3.weight"].data_ptr()
            yield state, [type(value) for value in state.values()]
        with swapstore.resident(model[0]):
            state = round_trip(model.state_dict())
        assert state["0.weight"].data_ptr() == state["3.weight"].data_ptr()
        yield round_trip([model[0].weight.data.t()[3:], model[0].weight.grad])
        yield round_trip(optimizer.state_dict())["state"]
        whole = round_trip(model, weights_only=False)
        assert whole[0].weight is whole[3].weight
        assert all(type(p) is nn.Parameter for p in whole.parameters())
        yield train(whole), whole

    compare(open_store(), scenario, tied)


@pytest.mark.not_on("twin", "service", "mock", "cuda", reason="it runs in a process of its own")
def test_a_saved_file_loads_without_swapstore(open_store, tmp_path):
    torch.save(swapstore.offload(tied(), open_store()).state_dict(), tmp_path / "paged.pt")
    torch.save(tied().state_dict(), tmp_path / "plain.pt")
    program = """
import sys, torch
paged, plain = (torch.load(name, weights_only=True) for name in ("paged.pt", "plain.pt"))
torch.testing.assert_close(paged, plain, rtol=0, atol=0)
assert "swapstore" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_safetensors_files_are_identical(open_store, tmp_path):
    path = tmp_path / "weights.safetensors"

    def scenario(model):
        model[0].half(), model[3].bfloat16(), model[6].double()
        state = model.state_dict() | {"é": torch.tensor(3), "empty": torch.ones(0, 2)}
        state["9.weight"], state["rows"] = state["9.weight"].split([100, 28])
        save_file(state, path, metadata={"format": "pt"})
        yield path.read_bytes(), safetensors.torch.save(state)

        model[15].weight = model[12].weight
        for bad, error, message in [
            (model.state_dict(), RuntimeError, "share memory"),
            ({"weight": model[0].weight.data.t()}, ValueError, "contiguous"),
        ]:
            with pytest.raises(error, match=message):
                save_file(bad, path)
        yield path.read_bytes(), sorted(file.name for file in tmp_path.iterdir())

        safetensors.torch.save_model(model, path)
        model[12].weight.data.zero_()
        safetensors.torch.load_model(model, path)
        yield path.read_bytes(), model

    compare(open_store(), scenario)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.not_on("mock", reason="safetensors cannot load onto it")
def test_save_pretrained_writes_identical_files(open_store, tmp_path, kind):
    def scenario(model):
        train(model, swapstore.AdamW(model.parameters()))
        for shard in ("50GB", "300KB"):
            folder = tmp_path / type(model.lm_head.weight).__name__ / shard
            model.save_pretrained(folder, max_shard_size=shard)
            yield files_in(folder)
        assert_same_weights(model, type(model).from_pretrained(folder))

    compare(open_store(), scenario, lambda: language_model(**MODELS[kind]))


@pytest.mark.parametrize("origin", ["building", "from_pretrained"])
@pytest.mark.not_on("mock", reason="safetensors cannot load onto it")
def test_a_model_that_was_never_in_ram_saves_over_its_own_files(open_store, tmp_path, origin):
    store, folder = open_store(), tmp_path / "model"
    plain = language_model(**MODELS["mixtral"])
    plain.save_pretrained(folder)
    expected = files_in(folder)["model.safetensors"]
    if origin == "building":
        with swapstore.building(store):
            paged = language_model(**MODELS["mixtral"])
    else:
        paged = swapstore.hf.from_pretrained(folder, store)
    paged.save_pretrained(folder)
    assert files_in(folder)["model.safetensors"] == expected
    assert_same_weights(paged, plain)
    assert_went_to_disk(store)
    del paged
    gc.collect()
    assert store.stats().stored_bytes == 0


def test_a_failed_save_keeps_the_earlier_file(open_store, tmp_path):
    store, folder = open_store(), tmp_path / "model"
    folder.mkdir()
    state = swapstore.offload(mlp(), store).state_dict()
    save_file(state, folder / "weights.safetensors")
    earlier = files_in(folder)
    store.close()
    with pytest.raises(swapstore.SwapError, match="closed"):
        save_file(state, folder / "weights.safetensors")
    assert files_in(folder) == earlier


@pytest.mark.not_on("mock", "cuda", reason="torch.save writes paged tensors as CPU tensors")
def test_tensors_larger_than_the_pool(open_store, tmp_path):
    def scenario(model):
        model.resize_token_embeddings(4100, mean_resizing=False)
        yield repr(model.lm_head.weight), round_trip(model.state_dict())
        copy.deepcopy(model).double().save_pretrained(tmp_path / "model")
        yield files_in(tmp_path / "model")

    settings = MODELS["mixtral"] | MODELS["tied"] | {"intermediate_size": 512, "vocab_size": 4096}
    compare(open_store(), scenario, lambda: language_model(**settings, num_hidden_layers=1))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        lambda model: torch.jit.trace(model, batch(0)),
        lambda model: torch.jit.trace(lambda x: model.requires_grad_(False)(x), batch(0)),
        lambda model: torch.jit.freeze(torch.jit.script(model)),
    ],
)
def test_torchscript_files_are_refused_until_the_model_is_materialized(
    open_store, tmp_path, convert
):
    model = swapstore.offload(mlp(depth=1), open_store()).eval()
    path = str(tmp_path / "model.pt")
    for target in (path, io.BytesIO()):
        with pytest.raises(swapstore.SwapError, match=r"is paged.*materialize"):
            torch.jit.save(convert(model), target)
    torch.jit.save(convert(swapstore.materialize(model)), path)
    assert_same(torch.jit.load(path)(batch(0)), mlp(depth=1)(batch(0)))


@pytest.mark.not_on("twin", "service", "mock", "cuda", reason="it runs in a process of its own")
def test_copying_casting_and_saving_never_hold_the_model_in_ram(tmp_path):
    setup = """
        import transformers
        config = transformers.MixtralConfig(
            vocab_size=1024, hidden_size=512, intermediate_size=512, num_hidden_layers=24,
            num_attention_heads=8, num_local_experts=4,
        )
        with swapstore.building(swapstore.Store(folder, "32MiB")):
            model = transformers.MixtralForCausalLM(config)
    """
    measured = """
        model.save_pretrained(folder + "/saved")
        twin = copy.deepcopy(model).bfloat16()
    """
    growth = growth_mib(tmp_path, setup, measured)
    size = (tmp_path / "saved/model.safetensors").stat().st_size >> 20
    assert size > 380
    assert growth < size / 4
