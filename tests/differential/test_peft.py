"""LoRA adapters on a paged model."""

import itertools

import peft
import pytest
import torch
from oracle import assert_same, assert_same_weights, assert_went_to_disk
from twins import compare, language_model, tokens, train

import swapstore
from swapstore.paging import is_paged

CONFIGS = {
    "lora": {"target_modules": ["q_proj", "v_proj"]},
    "modules_to_save": {"target_modules": "all-linear", "modules_to_save": ["lm_head", "norm"]},
    "dora_and_embedding": {"target_modules": ["q_proj", "embed_tokens"], "use_dora": True},
}


def adapt(model, kind):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **CONFIGS[kind]))


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("added", ["before paging", "after paging"])
@pytest.mark.not_on("mock", reason="safetensors cannot load onto it")
def test_training_saving_loading_and_merging(open_store, tmp_path, kind, added):
    folders = (tmp_path / str(number) for number in itertools.count())

    def make():
        return adapt(language_model(), kind) if added == "before paging" else language_model()

    def scenario(model):
        paged = is_paged(model.lm_head.weight)
        if added == "after paging":
            model = adapt(model, kind)
        trained = [p for p in model.parameters() if p.requires_grad]
        yield train(model, swapstore.AdamW(trained, lr=1e-2), steps=2), model
        with model.disable_adapter(), torch.no_grad():
            yield model(tokens()).logits

        model.save_pretrained(folder := next(folders))
        yield (folder / "adapter_model.safetensors").read_bytes()
        model.load_adapter(folder, "again")
        model.set_adapter("again")
        yield model(tokens()).logits

        merged = model.merge_and_unload()
        assert all(is_paged(p) == paged for p in merged.parameters())
        merged.save_pretrained(folder := next(folders))
        yield merged(tokens()).logits, (folder / "model.safetensors").read_bytes()

    compare(open_store(), scenario, make)


@pytest.mark.not_on("mock", reason="safetensors cannot load onto it")
def test_transformers_own_adapter_methods(open_store, tmp_path):
    def scenario(model):
        model.add_adapter(peft.LoraConfig(r=4, **CONFIGS["modules_to_save"]))
        yield train(model, steps=2)
        model.save_pretrained(tmp_path / "adapter")
        yield (tmp_path / "adapter/adapter_model.safetensors").read_bytes()

    compare(open_store(), scenario, language_model)


MERGES = {
    "lora": {"target_modules": "all-linear"},
    "dora": {"target_modules": ["q_proj"], "use_dora": True},
    "tied head": {"target_modules": ["lm_head"]},
    "untied by a copy": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [3, 500]},
}


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("kind", MERGES)
def test_merging_with_tied_weights(open_store, kind):
    def scenario(model):
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **MERGES[kind]))
        model.merge_adapter(safe_merge=True)
        yield model
        model.unmerge_adapter()
        yield model
        merged = model.merge_and_unload(safe_merge=kind == "dora")
        assert merged.config.tie_word_embeddings == (kind != "untied by a copy")
        yield merged, merged(tokens()).logits

    compare(open_store(), scenario, lambda: language_model(tie_word_embeddings=True))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.not_on("mock", reason="safetensors cannot load onto it")
def test_trainable_tokens_of_an_embedding_larger_than_the_pool(open_store, tmp_path, tied):
    def run(model, folder):
        config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3, 9, 4000])
        model = peft.get_peft_model(model, config)
        train(model, steps=2)
        model.save_pretrained(folder)
        model.merge_adapter()
        model.unmerge_adapter()
        return model.merge_and_unload(safe_merge=True), peft.load_peft_weights(folder, "cpu")

    def make():
        return language_model(vocab_size=4096, num_hidden_layers=1, tie_word_embeddings=tied)

    store = open_store()
    model, saved = run(swapstore.offload(make(), store), tmp_path / "paged")
    plain, expected = run(make(), tmp_path / "plain")
    embedding = model.get_input_embeddings().weight
    assert is_paged(embedding) and embedding.nbytes > store.stats().host_memory
    assert not torch.equal(embedding[3], make().get_input_embeddings().weight[3])
    assert_same_weights(model, plain, rtol=1e-5, atol=1e-6)
    assert saved.keys() == expected.keys()
    for name in saved:
        assert_same(saved[name], expected[name], name, rtol=1e-5, atol=1e-6)
    assert_went_to_disk(store, embedding.nbytes)
