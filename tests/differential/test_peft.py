"""LoRA adapters on a paged model."""

import itertools

import peft
import pytest
import torch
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
