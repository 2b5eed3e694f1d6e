import dataclasses
import importlib
import json
import sys

import peft
import pytest
import tokenizers
import torch
import transformers
from configs import REAL, nvme_config, redirected
from memory import growth_mib
from oracle import assert_same, assert_same_weights, assert_went_to_disk
from twins import language_model

import swapstore
from swapstore import hf

DATA = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 42).unfold(0, 12, 1)]
OPTIONS = {
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-6,
    "weight_decay": 0.1,
    "warmup_steps": 1,
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
}


def auto_config(folder, **more):
    return nvme_config(folder / "swap", **{"optimizer": None, "gradient_clipping": "auto"} | more)


def model_of(**settings):
    return language_model(num_hidden_layers=2, attention_dropout=0.1, **settings)


def trainer_for(folder, model=None, config=None, library=hf, **options):
    config = config or auto_config(folder) if library is hf else None
    args = library.TrainingArguments(folder / "out", deepspeed=config, **OPTIONS | options)
    return library.Trainer(model or model_of(), args, train_dataset=DATA, eval_dataset=DATA[:4])


def losses_of(trainer):
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True, "max_grad_norm": 0}])
def test_it_trains_predicts_and_saves_as_the_plain_trainer(tmp_path, options):
    config = auto_config(tmp_path, activation_checkpointing={"cpu_checkpointing": True})
    plain = trainer_for(tmp_path, library=transformers, **options)
    plain.train()
    deepspeed = sys.modules.get("deepspeed")  # Accelerate imports it, where it is installed
    paged = trainer_for(tmp_path, config=config, **options)
    paged.train()
    assert sys.modules.get("deepspeed") is deepspeed
    assert isinstance(paged.optimizer.optimizer, swapstore.Adam)
    assert losses_of(paged) == pytest.approx(losses_of(plain), rel=1e-5)
    assert_same_weights(paged.model, plain.model, rtol=1e-4, atol=1e-5)
    assert_went_to_disk(paged.store)

    paged.save_model(tmp_path / "final")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    reopened = trainer_for(tmp_path, saved, library=transformers)
    assert (paged.predict(DATA[:4]).predictions == reopened.predict(DATA[:4]).predictions).all()
    prompt = DATA[0]["input_ids"][None]
    assert_same(*(model.generate(prompt, max_new_tokens=4) for model in (paged.model, saved)))


SCHEDULER = {
    "type": "WarmupDecayLR",
    "params": dict.fromkeys(["warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
}
RESUMES = {
    "fp32": ({}, {}),
    "bf16 Adafactor": ({"bf16": "auto"}, {"bf16": True, "optim": "adafactor"}),
    "fp16": ({"fp16": {"loss_scale_window": 1}, "scheduler": SCHEDULER}, {"fp16": True}),
    "LoRA": ({}, {}),
}


@pytest.mark.parametrize("case", RESUMES)
def test_a_resume_is_exact(tmp_path, case):
    def start():
        model, (config, options) = model_of(), RESUMES[case]
        if case == "LoRA":
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"]))
        saving = {"save_strategy": "steps", "save_steps": 3, "max_steps": 5}
        return trainer_for(tmp_path, model, auto_config(tmp_path, **config), **options | saving)

    whole = start()
    whole.train()
    resumed = start()
    resumed.train(resume_from_checkpoint=str(tmp_path / "out/checkpoint-3"))
    assert losses_of(resumed) == losses_of(whole) and len(set(losses_of(whole))) == 5
    assert_same_weights(resumed.model, whole.model)
    assert resumed.accelerator.loss_scaler.scale == whole.accelerator.loss_scaler.scale
    assert str(whole.model.dtype) == {"bf16": "torch.bfloat16", "fp16": "torch.float16"}.get(
        case[:4], "torch.float32"
    )
    manifest = json.loads((tmp_path / "out/checkpoint-3/swapstore/manifest.json").read_text())
    assert all("lora" in name for name in manifest["model"]) == (case == "LoRA")


def test_a_callback_sees_clipped_gradients_without_the_loss_scale(tmp_path):
    class Noting(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            norms.append(swapstore.clip_grad_norm_(model.parameters(), 1e9).item())

    norms, config = [], auto_config(tmp_path, fp16={"loss_scale": 128})
    trainer = trainer_for(tmp_path, config=config, fp16=True, max_grad_norm=0.01, max_steps=2)
    trainer.add_callback(Noting())
    trainer.train()
    assert norms == pytest.approx([0.01, 0.01], rel=1e-3)


def test_an_earlier_trainer_of_the_model_does_not_undo_the_loss_scale_again(tmp_path):
    model, config = model_of(), auto_config(tmp_path, fp16={"loss_scale": 128})
    trainers = []
    for _ in range(2):
        trainers.append(trainer_for(tmp_path, model, config, fp16=True, max_steps=1))
        trainers[-1].train()  # its one step has a learning rate of zero
    first, second = (trainer.state.log_history[0]["grad_norm"] for trainer in trainers)
    assert second == first > 0


def test_bf16_gradients_add_up_in_fp32(tmp_path):
    class Noting(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            sums.append([p.grad.clone() for p in model.parameters()])

    sums, model = [], model_of()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
        parameter.grad_dtype = torch.float32
    config = auto_config(tmp_path, bf16="auto", data_types={"grad_accum_dtype": "fp32"})
    options = {"max_steps": 1, "gradient_accumulation_steps": 4, "max_grad_norm": 0}
    plain = trainer_for(tmp_path, model, library=transformers, **options)
    plain.add_callback(Noting())
    plain.optimizer = torch.optim.SGD(model.parameters())  # torch's Adam takes no `grad_dtype`
    plain.train()
    paged = trainer_for(tmp_path, config=config, bf16=True, **options)
    paged.add_callback(Noting())
    paged.train()
    for theirs, ours in zip(*sums, strict=True):
        assert ours.dtype == torch.float32
        assert_same(ours, theirs)
    assert_went_to_disk(paged.store)


def test_the_configs_scheduler_is_filled_from_the_arguments(tmp_path):
    trainer = trainer_for(tmp_path, config=auto_config(tmp_path, scheduler=SCHEDULER), max_steps=5)
    trainer.train()
    rates = [log["learning_rate"] for log in trainer.state.log_history if "loss" in log]
    assert rates == pytest.approx([0, 0, 1e-3, 1e-3, 2e-3 / 3])


def test_auto_follows_arguments_that_change_after_the_trainer_is_made(tmp_path):
    params = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
    config = auto_config(tmp_path, optimizer={"type": "AdamW", "params": params})
    changes = {"learning_rate": 5e-3, "adam_beta1": 0.5, "weight_decay": 0.3, "max_steps": 3}
    plain = trainer_for(tmp_path, library=transformers, **changes)
    plain.train()
    paged = trainer_for(tmp_path, config=config)
    vars(paged.args).update(changes)
    paged.train()
    assert_same_weights(paged.model, plain.model, rtol=1e-4, atol=1e-4)
    paged.args.bf16 = True
    with pytest.raises(swapstore.ConfigError, match="now ask for bf16"):
        paged.train()


def test_a_resume_with_another_scheduler_changes_nothing(tmp_path):
    trainer_for(tmp_path, save_strategy="steps", save_steps=2, max_steps=2).train()
    trainer = trainer_for(tmp_path, config=auto_config(tmp_path, scheduler=SCHEDULER))
    with pytest.raises(swapstore.ConfigError, match=r"scheduler.*Nothing was loaded"):
        trainer.train(resume_from_checkpoint=True)
    assert_same_weights(trainer.model, model_of())


def test_a_leftover_hf_deepspeed_config_is_named(tmp_path, open_store):
    class Leftover:
        def is_zero3(self):
            return True

    model_of().save_pretrained(tmp_path)
    deepspeed = importlib.import_module("transformers.integrations.deepspeed")
    deepspeed.set_hf_deepspeed_config(_kept := Leftover())
    try:
        with pytest.raises(swapstore.ConfigError, match="HfDeepSpeedConfig"):
            hf.from_pretrained(tmp_path, open_store())
    finally:
        deepspeed.unset_hf_deepspeed_config()


def test_a_plain_trainers_checkpoint_resumes_and_an_engines_is_refused(tmp_path):
    plain = trainer_for(tmp_path, library=transformers, save_strategy="steps", save_steps=2)
    plain.train()
    checkpoint, paged = tmp_path / "out/checkpoint-2", trainer_for(tmp_path, save_steps=2)
    paged.train(resume_from_checkpoint=str(checkpoint))
    assert_same_weights(paged.model, plain.model, rtol=1e-4, atol=1e-5)
    (checkpoint / "global_step2").mkdir()
    with pytest.raises(swapstore.ConfigError, match="under `swapstore run`"):
        paged.train(resume_from_checkpoint=str(checkpoint))


def test_the_best_model_loads_when_only_models_are_saved(tmp_path):
    keeping = {"eval_strategy": "steps", "save_strategy": "steps", "load_best_model_at_end": True}
    trainer = trainer_for(
        tmp_path, save_only_model=True, save_steps=1, greater_is_better=True, **keeping
    )
    trainer.train()
    assert trainer.state.best_global_step == 1
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


def test_contradictions_name_both_sides(tmp_path):
    config = auto_config(tmp_path, gradient_accumulation_steps=3, fp16={"enabled": True})
    with pytest.raises(swapstore.ConfigError, match=r"_steps is 3, but .* is 2; fp16.enabled"):
        trainer_for(tmp_path, config=config)


def test_the_config_is_never_silently_ignored(tmp_path):
    args = hf.TrainingArguments(tmp_path, deepspeed={"gradient_clipping": "auto"})
    with pytest.raises(swapstore.ConfigError, match="TrainerMixin"):
        transformers.Trainer(model_of(), args)
    for each in (args, transformers.TrainingArguments(tmp_path, bf16_full_eval=True, use_cpu=True)):
        each.deepspeed = auto_config(tmp_path)
        trainer = hf.Trainer(model_of(), each)
        assert trainer.store.stats().drives and trainer.model.dtype == torch.float32


def test_the_command_line_and_no_config_at_all(tmp_path):
    parser = transformers.HfArgumentParser(hf.TrainingArguments)
    (tmp_path / "config.json").write_text(json.dumps(auto_config(tmp_path)))
    (args,) = parser.parse_args_into_dataclasses(["--deepspeed", str(tmp_path / "config.json")])
    model_of().save_pretrained(tmp_path / "model")
    model = hf.from_pretrained(tmp_path / "model", args.store)
    assert hf.Trainer(model, dataclasses.replace(args, output_dir=tmp_path)).store is args.store
    assert hf.Trainer(model_of(), hf.TrainingArguments(tmp_path)).store is None


@pytest.mark.parametrize("path", REAL)
def test_real_configs_train(tmp_path, path):
    config = redirected(path, tmp_path / "swap")
    settings = swapstore.load_config(config)
    _, micro, steps = settings.batches(1)
    params = settings.optimizer.params if settings.optimizer else {}
    options = {
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": steps,
        "fp16": settings.fp16.enabled,
        "learning_rate": params.get("lr", 1e-3),
        "adam_beta2": params.get("betas", [0, 0.999])[1],
        "adam_epsilon": 1e-8,
        "max_steps": 20 if settings.fp16.initial_scale_power > 16 else 4,
        "warmup_steps": 100 if params.get("lr") else 0,
    }
    trainer = trainer_for(tmp_path, config=config, **options)
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    assert not torch.equal(trainer.model.lm_head.weight, before)
    assert trainer.model.lm_head.weight.isfinite().all()


def with_mixins(trainer, arguments):
    return (
        type("Trainer", (hf.TrainerMixin, trainer), {}),
        type("Arguments", (hf.ArgumentsMixin, arguments), {}),
    )


def test_the_mixins_on_seq2seq(tmp_path):
    plain = transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments
    results = []
    for (trainer, arguments), config in (
        (plain, None),
        (with_mixins(*plain), auto_config(tmp_path)),
    ):
        torch.manual_seed(0)
        sizes = transformers.T5Config(
            vocab_size=64, d_model=64, d_ff=256, d_kv=16, num_layers=2, decoder_start_token_id=0
        )
        args = arguments(tmp_path, deepspeed=config, predict_with_generate=True, **OPTIONS)
        run = trainer(transformers.T5ForConditionalGeneration(sizes), args, train_dataset=DATA)
        run.train()
        results.append((losses_of(run), run.predict(DATA[:2], max_length=6).predictions.tolist()))
    assert results[1] == (pytest.approx(results[0][0], rel=1e-5), results[0][1])
    assert_went_to_disk(run.store)


def test_the_mixins_on_trls_sft(tmp_path):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))  # not in `make test-lowest`
    words = tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="2", pad_token="0"
    )
    data = datasets.Dataset.from_dict({"input_ids": [row["input_ids"].tolist() for row in DATA]})
    plain, losses = (trl.SFTTrainer, trl.SFTConfig), []
    for (trainer, arguments), config in (
        (plain, None),
        (with_mixins(*plain), auto_config(tmp_path)),
    ):
        args = arguments(str(tmp_path), deepspeed=config, bf16=False, **OPTIONS)
        run = trainer(model_of(), args, train_dataset=data, processing_class=tokenizer)
        run.train()
        losses.append(losses_of(run))
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert_went_to_disk(run.store)


def test_training_saving_resuming_and_loading_the_best_stay_within_the_budget(tmp_path):
    """190 MiB of weights, and 570 MiB with their moments."""
    setup = """
        import transformers
        from swapstore.hf import Trainer, TrainingArguments
        offload = {"offload_param": {"device": "nvme", "nvme_path": folder}}
        args = TrainingArguments(
            folder, deepspeed={"zero_optimization": offload, "swapstore": {"host_memory": "32MiB"}},
            max_steps=2, save_steps=1, eval_strategy="steps", eval_steps=1,
            load_best_model_at_end=True,
        )
        with swapstore.building(args.store):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(
                vocab_size=64, hidden_size=512, intermediate_size=2048, num_hidden_layers=12
            ))
        data = [dict.fromkeys(["input_ids", "labels"], torch.arange(4))]
        trainer = Trainer(model, args, train_dataset=data, eval_dataset=data)
    """
    measured = "trainer.train(); trainer.train(folder + '/checkpoint-1'); trainer.save_model()"
    assert growth_mib(tmp_path, setup, measured) < 120
