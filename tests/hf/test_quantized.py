"""Quantized bases against the same ones unpaged."""

import copy

import peft
import pytest
import torch
import transformers
from configs import nvme_config
from memory import growth_mib
from oracle import assert_same, assert_same_weights, assert_went_to_disk, final_stats
from twins import language_model, tokens

import swapstore
from swapstore import hf
from swapstore.paging import is_paged

FOUR = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
KINDS = {
    "nf4": FOUR,
    "nested": FOUR | {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_8bit": True},
    "torchao": None,
}
DATA = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 30).unfold(0, 12, 1)]
POOL = "192KiB"


@pytest.fixture
def base(tmp_path, monkeypatch, request):
    if "repack" not in request.node.name:  # unpaged, it would save other weights after that
        monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    language_model(
        hidden_size=128, intermediate_size=256, num_hidden_layers=3, vocab_size=64
    ).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def quantization(kind):
    if kind != "torchao":
        return transformers.BitsAndBytesConfig(**KINDS[kind])
    configs = pytest.importorskip("torchao.quantization")
    return transformers.TorchAoConfig(configs.Int8WeightOnlyConfig())


def load(folder, kind=None, store=None, **options):
    options |= {"quantization_config": quantization(kind)} if kind else {}
    if store:
        return hf.from_pretrained(folder, store, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **options)
    for parameter in model.parameters():  # off the mapped file, where BLAS rounds differently
        if type(parameter) is torch.nn.Parameter:
            parameter.data = parameter.data.clone()
    return model


def logits(model):
    with torch.no_grad():
        return model(tokens().to(model.device)).logits.cpu()


def with_lora(model):
    torch.manual_seed(0)
    model = peft.prepare_model_for_kbit_training(model)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))


@pytest.mark.parametrize("kind", KINDS)
def test_loading_saving_and_loading_again(base, open_store, tmp_path, kind, monkeypatch):
    monkeypatch.setattr("swapstore.hf.quantizing._TILE", 4096)
    plain, paged = load(base, kind), load(base, kind, store := open_store(POOL))
    assert_same(logits(paged), expected := logits(plain))
    assert_same(logits(copy.deepcopy(paged)), expected)
    assert_went_to_disk(store)
    assert paged.num_parameters() == plain.num_parameters()
    paged.save_pretrained(tmp_path / "packed")
    assert_same(logits(load(tmp_path / "packed")), expected)

    again = load(tmp_path / "packed", store=(store := open_store(POOL)), in_place=True)
    assert_same(logits(again), expected)
    if kind != "torchao":
        store.flush()
        weights = sum(p.nbytes for p in plain.parameters())
        assert final_stats(store).written_bytes <= 21 * 4096  # a page for each layer's scales
        assert store.stats().in_place_read_bytes > weights / 2
        assert_same_weights(again, plain)
    swapstore.materialize(again)
    store.close()
    assert_same(logits(again), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_run", [False, True])
def test_an_ordinary_one_can_be_paged(base, open_store, anywhere, kind, has_run):
    if anywhere.type != "cpu":
        pytest.skip("its kernels on this device are not the CPU's")
    plain, paged, store = load(base, kind), load(base, kind), open_store(POOL)
    if has_run:
        logits(paged)
    swapstore.offload(paged, store, anywhere).to(anywhere)
    layer = paged.model.layers[0].mlp.up_proj
    for _ in range(2):
        assert_same(logits(paged), logits(plain))
        large = {
            "int8": lambda: [layer.weight, layer.state.CB],
            "torchao": lambda: [layer.weight.qdata],
        }.get(kind, lambda: [layer.weight, layer.weight.quant_state.absmax])
        assert all(map(is_paged, large()))
    assert_went_to_disk(store)
    merged = (with_lora(model).merge_and_unload() for model in (paged, plain))
    assert_same(*map(logits, merged))


@pytest.mark.parametrize("kind", ["nf4", "nested"])
def test_weights_that_the_cpu_repacks_stay_paged_and_save_as_they_were(base, open_store, kind):
    plain, paged = load(base, kind), load(base, kind, open_store(POOL))
    layer = paged.model.layers[0].mlp.up_proj
    if not layer.support_avx512bf16_for_cpu:
        pytest.skip("bitsandbytes repacks only with AVX-512 bf16")
    assert_same(logits(paged), expected := logits(plain))
    assert layer.weight.quant_state.packing_format_for_cpu
    assert is_paged(layer.weight) and is_paged(layer.weight.quant_state.absmax)
    assert_same_weights(paged, load(base, kind))
    assert_same(logits(paged), expected)


@pytest.mark.parametrize("kind", ["nf4", "nested", "int8"])
def test_a_checkpoint_of_a_whole_quantized_model(base, open_store, tmp_path, kind):
    paged = load(base, kind, store := open_store(POOL))
    swapstore.save_checkpoint(tmp_path / "saved", paged)
    other = language_model(
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=3,
        vocab_size=64,
        initializer_range=0.1,
    )
    other.save_pretrained(tmp_path / "other")
    other = load(tmp_path / "other", kind, store)
    swapstore.load_checkpoint(tmp_path / "saved", other)
    assert_same(logits(other), logits(paged))


def trainer_for(folder, model, library, **more):
    options = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-6,
        "logging_steps": 1,
        "save_steps": 2,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    if library is hf:
        own = {"host_memory": POOL} | more
        config = nvme_config(
            folder / "swap", optimizer=None, gradient_clipping="auto", swapstore=own
        )
        options["deepspeed"] = config
    args = library.TrainingArguments(folder / library.__name__, **options)
    return library.Trainer(with_lora(model), args, train_dataset=DATA)


def losses_of(trainer):
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao"])
def test_the_trainer_matches_saves_and_resumes(base, open_store, tmp_path, kind):
    plain = trainer_for(tmp_path, load(base, kind), transformers)
    plain.train()
    paged = trainer_for(tmp_path, load(base, kind), hf)
    paged.train()
    assert losses_of(paged) == pytest.approx(losses_of(plain), rel=1e-5)
    assert_went_to_disk(paged.store)

    resumed = trainer_for(tmp_path, load(base, kind, open_store(POOL)), hf, interleave=True)
    resumed.train(resume_from_checkpoint=str(tmp_path / "swapstore.hf/checkpoint-2"))
    assert losses_of(resumed) == losses_of(paged)
    resumed.save_model(tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(load(base, kind), tmp_path / "adapter")
    assert_same(logits(adapted.eval()), logits(paged.model.eval()))


def test_trl(base, open_store, tmp_path):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))  # not in `make test-lowest`

    class Config(hf.ArgumentsMixin, trl.SFTConfig):
        pass

    class Trainer(hf.TrainerMixin, trl.SFTTrainer):
        pass

    def run(trainer, config, store=None, **options):
        torch.manual_seed(0)
        options |= {"max_steps": 3, "logging_steps": 1, "use_cpu": True, "bf16": False}
        options["save_strategy"] = "no"
        trainer = trainer(
            load(base, "nf4", store),
            config(tmp_path / "out", learning_rate=1e-3, **options),
            train_dataset=datasets.Dataset.from_list(
                [{"input_ids": d["labels"].tolist()} for d in DATA]
            ),
            processing_class=transformers.ByT5Tokenizer(),
            peft_config=peft.LoraConfig(target_modules="all-linear"),
        )
        trainer.train()
        return losses_of(trainer)

    config = nvme_config(tmp_path / "swap", optimizer=None, gradient_clipping="auto")
    paged = run(Trainer, Config, store := open_store(POOL), deepspeed=config)
    assert paged == pytest.approx(run(trl.SFTTrainer, trl.SFTConfig), rel=1e-4)
    assert_went_to_disk(store)


def test_loading_takes_the_pool_and_two_tensors(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 1}
    with torch.device("meta"):
        model = language_model(**sizes)
    model.bfloat16().to_empty(device="cpu").save_pretrained(tmp_path / "large")
    language_model(num_hidden_layers=1).save_pretrained(tmp_path / "small")
    setup = f"""
        import transformers
        config, store = transformers.BitsAndBytesConfig(**{FOUR}), swapstore.Store(folder, "8MiB")
        swapstore.hf.from_pretrained(folder + "/small", store, quantization_config=config)
    """
    measured = 'swapstore.hf.from_pretrained(folder + "/large", store, quantization_config=config)'
    assert growth_mib(tmp_path, setup, measured) < 8 + 2 * 32
