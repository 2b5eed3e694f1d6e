"""With `update_in_backward` a trainer gives the deferred step's bits, and acts during backward."""

import math

import peft
import pytest
import tokenizers
import transformers
from engine.test_in_backward import early_steps, no_batching  # noqa: F401
from hf.test_optimizers import config_with
from hf.test_trainer import DATA, OPTIONS, losses_of, trainer_for, with_mixins
from oracle import assert_same_weights, assert_went_to_disk
from twins import language_model

import swapstore

# 14 micro-batches an epoch, so its fourth update has only two.
FOURS = {"gradient_accumulation_steps": 4, "max_steps": 5, "max_grad_norm": 0}
SAVING = {"save_strategy": "steps", "save_steps": 2}
REPEAT = pytest.mark.repeat


def checkpointing(reentrant):
    return {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": reentrant},
    }


def start(folder, early, interleave=False, **options):
    config = config_with(folder / str(early), update_in_backward=early, interleave=interleave)
    model = language_model(attention_dropout=0.1, tie_word_embeddings=options.pop("tied", False))
    if options.pop("lora", False):
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"]))
    return trainer_for(folder, model, config, **FOURS | options)


def train(trainer, *resume):
    """Returns the updates that took place in backward."""
    steps = early_steps(trainer.model, lambda: trainer.optimizer.state)
    transformers.set_seed(0)  # a Trainer seeds when it is made, and these are made together
    trainer.train(*resume)
    assert_went_to_disk(trainer.store)
    return steps


def assert_same_run(ours, theirs):
    def logs(trainer):
        history = trainer.state.log_history[:-1]
        return [(log.get("eval_loss"), "loss" in log and log) for log in history]

    assert logs(ours) == logs(theirs)
    norms = {log["grad_norm"] for log in ours.state.log_history if "loss" in log}
    assert len(norms) == len(set(losses_of(ours))) == ours.args.max_steps
    assert_same_weights(ours.model, theirs.model)


@pytest.mark.parametrize("interleave", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"eval_strategy": "steps", "eval_steps": 2},
        pytest.param({"gradient_accumulation_steps": 1, "max_grad_norm": math.inf}, marks=REPEAT),
        checkpointing(False) | {"bf16": True, "optim": "adamw_8bit"},
        checkpointing(True) | {"tied": True},
        pytest.param({"lora": True}, marks=REPEAT),
    ],
)
def test_the_deferred_steps_numbers(tmp_path, caplog, options, interleave):
    ours, theirs = (start(tmp_path, early, interleave, **options) for early in (True, False))
    with caplog.at_level("INFO", "swapstore"):
        assert (train(ours), train(theirs)) == (set(range(5)), set())
    assert "in sequence" not in caplog.text
    assert_same_run(ours, theirs)


def test_it_trains_as_the_plain_trainer(tmp_path):
    ours = start(tmp_path, True)
    model = language_model(attention_dropout=0.1)
    plain = trainer_for(tmp_path, model, library=transformers, **FOURS)
    transformers.set_seed(0)
    plain.train()
    assert train(ours) == set(range(5))
    assert ours.state.log_history[:-1] == [
        pytest.approx(log, rel=1e-5) for log in plain.state.log_history[:-1]
    ]
    assert_same_weights(ours.model, plain.model, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("before", [True, pytest.param(False, marks=REPEAT)])
def test_a_resume_is_exact_whichever_setting_saved(tmp_path, before):
    train(whole := start(tmp_path, before, True, optim="lion_8bit", **SAVING))
    resumed = start(tmp_path / "resumed", True, True, optim="lion_8bit")
    assert train(resumed, str(tmp_path / "out/checkpoint-2")) == {2, 3, 4}
    assert_same_run(resumed, whole)


def test_clipping_that_is_asked_for_later_is_refused_before_any_update(tmp_path):
    trainer = start(tmp_path, True)
    trainer.args.max_grad_norm = 0.5
    with pytest.raises(swapstore.ConfigError, match=r"update_in_backward.*max_grad_norm \(0.5\)"):
        trainer.train()
    assert_same_weights(trainer.model, language_model())


@pytest.mark.parametrize("interleave", [False, True])
def test_trls_sft(tmp_path, interleave):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))  # not in `make test-lowest`
    words = tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="2", pad_token="0"
    )
    data = datasets.Dataset.from_dict({"input_ids": [row["input_ids"].tolist() for row in DATA]})
    trainer, arguments = with_mixins(trl.SFTTrainer, trl.SFTConfig)

    def make(early):
        config = config_with(tmp_path / str(early), update_in_backward=early, interleave=interleave)
        args = arguments(str(tmp_path), deepspeed=config, bf16=False, **OPTIONS | FOURS)
        return trainer(language_model(), args, train_dataset=data, processing_class=tokenizer)

    ours, theirs = make(True), make(False)
    assert (train(ours), train(theirs)) == (set(range(5)), set())
    assert_same_run(ours, theirs)
