"""With `"interleave": true` a trainer gives the same bits as without, for less traffic."""

import logging

import peft
import pytest
import tokenizers
import transformers
from hf.test_trainer import DATA, OPTIONS, auto_config, losses_of, with_mixins
from oracle import assert_same_weights, final_stats
from twins import language_model

from swapstore import hf

# 14 micro-batches an epoch, so the last update of each has only two.
FOURS = OPTIONS | {"gradient_accumulation_steps": 4, "max_steps": 5}


def config_for(folder, interleave):
    swapstore = {"host_memory": "768KiB", "interleave": interleave}
    return auto_config(folder / str(interleave), swapstore=swapstore)


def assert_same_for_less(folder, make, share=0.8):
    runs = [make(config_for(folder, interleave)) for interleave in (False, True)]
    for run in runs:
        run.train()
    assert losses_of(runs[1]) == losses_of(runs[0]) and len(set(losses_of(runs[0]))) > 2
    assert_same_weights(runs[1].model, runs[0].model)
    plain, interleaved = (final_stats(run.store).read_bytes for run in runs)
    assert 0 < interleaved < share * plain
    assert "training_step" not in vars(runs[1])
    return runs


def test_a_subclass_with_a_short_last_batch_and_evaluation(tmp_path, caplog):
    class Reversing(hf.Trainer):
        def training_step(self, model, inputs, *args):
            last.append(self.accelerator.sync_gradients)
            return super().training_step(model, {k: v.flip(1) for k, v in inputs.items()}, *args)

    def make(config):
        evaluation = {"eval_strategy": "steps", "eval_steps": 2}
        args = hf.TrainingArguments(tmp_path, deepspeed=config, **FOURS | evaluation)
        return Reversing(language_model(), args, train_dataset=DATA, eval_dataset=DATA[:2])

    last = []
    with caplog.at_level(logging.INFO, "swapstore"):
        assert_same_for_less(tmp_path, make)
    assert last[:18] == last[18:] and sum(last) == 10
    assert ["interleave" in line for line in caplog.messages if "micro-batches" in line] == [True]


def test_a_trainer_with_state_of_its_own_runs_in_sequence(tmp_path):
    class Counting(hf.Trainer):
        count = 0

        def training_step(self, model, inputs, *args):
            inputs["labels"] = inputs["labels"] + self.count
            loss = super().training_step(model, inputs, *args)
            self.count += 1
            return loss

    def make(config):
        args = hf.TrainingArguments(tmp_path, deepspeed=config, **FOURS | {"max_steps": 3})
        return Counting(language_model(num_hidden_layers=2), args, train_dataset=DATA)

    assert_same_for_less(tmp_path, make, share=1.5)


def test_a_run_with_dropout_resumes_exactly(tmp_path):
    def make():
        saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 3}
        config, model = config_for(tmp_path, True), language_model(attention_dropout=0.2)
        args = hf.TrainingArguments(tmp_path, deepspeed=config, **FOURS | saving)
        return hf.Trainer(model, args, train_dataset=DATA)

    (whole := make()).train()
    (resumed := make()).train(str(tmp_path / "checkpoint-2"))
    assert losses_of(resumed) == losses_of(whole)
    assert_same_weights(resumed.model, whole.model)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl(tmp_path, kind):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))  # not in `make test-lowest`
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(64)}, "1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="2", pad_token="0"
    )
    texts = [f"{n} {n + 1} {n + 2} " for n in range(3, 27)]
    pairs = {"prompt": texts, "chosen": texts[::-1], "rejected": texts}
    data = datasets.Dataset.from_dict({"text": texts} if kind == "SFT" else pairs)
    trainer, arguments = with_mixins(getattr(trl, f"{kind}Trainer"), getattr(trl, f"{kind}Config"))

    def make(config):
        args = arguments(str(tmp_path), deepspeed=config, bf16=False, **FOURS | {"max_steps": 4})
        adapters = {"peft_config": peft.LoraConfig()} if kind == "DPO" else {}
        model = language_model()
        return trainer(model, args=args, train_dataset=data, processing_class=tokenizer, **adapters)

    plain, interleaved = assert_same_for_less(tmp_path, make, share=0.85)
    assert interleaved.state.log_history[:-1] == plain.state.log_history[:-1]
