"""Set-ups that DeepSpeed's users reported failing: each example, beside plain PyTorch."""

import logging
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from oracle import assert_same, assert_same_weights, assert_went_to_disk

import swapstore

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


class PlainEngine:
    def __init__(self, optimizer, max_norm=None):
        self.optimizer, self.max_norm = optimizer, max_norm

    def backward(self, loss):
        loss.backward()

    def step(self):
        if self.max_norm:
            torch.nn.utils.clip_grad_norm_(self.optimizer.param_groups[0]["params"], self.max_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()


def test_a_gan_on_two_engines(tmp_path):
    gan = example("gan")
    plain = gan.make_networks()
    engines = [PlainEngine(gan.make_adam(network)) for network in plain]
    expected = [gan.iterate(*plain, *engines) for _ in range(4)]

    paged, config = gan.make_networks(), gan.make_config(str(tmp_path))
    engines = [
        swapstore.initialize(model=network, optimizer=gan.make_adam(network), config=config)[0]
        for network in paged
    ]
    for losses in expected:
        assert gan.iterate(*paged, *engines) == pytest.approx(losses, rel=1e-5)
    for pair in zip(paged, plain, strict=True):
        assert_same_weights(*pair, rtol=1e-4, atol=1e-5)
    assert_went_to_disk(engines[0].store)


def test_lora_on_an_fp16_model(tmp_path):
    lora = example("lora")
    engine, loader = lora.start(lora.make_model(), str(tmp_path))
    plain = lora.make_model()
    trainable = [p for p in plain.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=3e-3, eps=1e-6, weight_decay=0)
    scaler = torch.amp.GradScaler("cpu")
    for step, ids in enumerate(loader):
        ours, theirs = lora.loss_of(engine, ids), lora.loss_of(plain, ids)
        assert ours.item() == pytest.approx(theirs.item(), abs=1e-3)
        engine.backward(ours)
        engine.step()
        scaler.scale(theirs / 2).backward()
        if step % 2:
            scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(trainable, 0.5).item()
            assert engine.get_global_grad_norm() == pytest.approx(norm, rel=1e-2)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert (engine.fp16_enabled(), engine.global_steps, engine.skipped_steps) == (True, 8, 0)
    assert_went_to_disk(engine.store)

    engine.save_pretrained(tmp_path / "adapter")
    reloaded = peft.PeftModel.from_pretrained(lora.make_base(), tmp_path / "adapter")
    assert_same(lora.loss_of(engine, ids), lora.loss_of(reloaded, ids))
    assert lora.loss_of(reloaded, ids) < lora.loss_of(lora.make_base(), ids)


def test_a_minimal_config_shows_what_lives_where(tmp_path, caplog, capsys):
    caplog.set_level(logging.INFO, "swapstore")
    minimal = example("minimal_config")
    minimal.main(str(tmp_path))
    assert re.search(rf"paging 834,304 parameters.*{tmp_path}.*2 MiB pool", caplog.text)
    shown = re.findall(r"loss ([\d.]+).*iB in RAM, [\d.]+ MiB on disk", capsys.readouterr().out)

    plain, losses = minimal.make_model(), []
    engine = PlainEngine(torch.optim.AdamW(plain.parameters(), weight_decay=0), max_norm=1)
    for step in range(6):
        engine.backward(loss := minimal.loss_of(plain, step))
        engine.step()
        losses.append(loss.item())
    assert list(map(float, shown)) == pytest.approx(losses[1::2], abs=2e-4)


@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor"])
def test_the_trainer_saving_at_every_step_and_loading_the_best(tmp_path, optim):
    script, trainers = example("trainer"), []
    # So high that the last model is not the best.
    options = script.OPTIONS | {"optim": optim, "learning_rate": 0.02, "adam_epsilon": 1e-5}
    for library, config in (
        (transformers, None),
        (swapstore.hf, script.make_config(str(tmp_path))),
    ):
        args = library.TrainingArguments(tmp_path / library.__name__, deepspeed=config, **options)
        data = {"train_dataset": script.DATA[:16], "eval_dataset": script.DATA[40:]}
        trainers.append(library.Trainer(script.make_model(), args, **data))
        trainers[-1].train()
    plain, paged = trainers
    for key in ("loss", "eval_loss", "grad_norm", "learning_rate"):
        theirs, ours = ([log[key] for log in t.state.log_history if key in log] for t in trainers)
        assert len(ours) == 4 and ours == pytest.approx(theirs, rel=1e-4)
    assert paged.state.best_global_step == plain.state.best_global_step < 4
    assert paged.evaluate()["eval_loss"] == paged.state.best_metric
    best = transformers.AutoModelForCausalLM.from_pretrained(paged.state.best_model_checkpoint)
    assert_same_weights(paged.model, best)
    assert_went_to_disk(paged.store)


def test_cpu_checkpointing_keeps_less_for_backward(tmp_path):
    bert, kept = example("cpu_checkpointing"), {}
    plain = bert.make_model()
    reference = PlainEngine(torch.optim.AdamW(plain.parameters(), 1e-4, weight_decay=0), max_norm=1)
    expected = []
    for _ in range(2):
        reference.backward(loss := bert.loss_of(plain))
        reference.step()
        expected.append(loss.item())
    for offloads in (False, True):
        config = bert.make_config(str(tmp_path), offloads)
        with swapstore.initialize(model=bert.make_model(), config=config)[0] as engine:
            first, kept[offloads] = bert.measured_step(engine)
            assert first == expected[0]
            assert bert.loss_of(engine).item() == pytest.approx(expected[1], rel=1e-5)
    assert kept[False] > 8 << 20 and kept[True] < kept[False] / 10


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("gan", r"9: discriminator 0\.\d+, generator"),
        ("generate", r"read 1?\d% of the weights.\n0 bytes were written"),
        ("lora", r"After training: +(\S+)\nSaved adapter: +\1\n"),
        ("trainer", r"adafactor: the best model's loss is 4"),
        ("cpu_checkpointing", r"False: loss (\S+) .*\n.*True: loss \1 "),
    ],
)
def test_the_examples_run(tmp_path, monkeypatch, capsys, name, ending):
    monkeypatch.setattr("sys.argv", [name, str(tmp_path)])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert re.search(ending, capsys.readouterr().out)
    assert not list(tmp_path.iterdir())
