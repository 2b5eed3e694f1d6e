"""Pickles name our modules and attributes. Those that the release wrote must load, and work."""

import pytest
import torch
from compatibility import pickled

import swapstore


def load(name):
    return torch.load(pickled.FOLDER / name, weights_only=False)


@pytest.mark.parametrize("name", pickled.OPTIMIZERS)
def test_a_paged_model_and_its_optimizer_train_on(name):
    model, optimizer = load("training.pt")[name]
    assert type(optimizer) is pickled.OPTIMIZERS[name][0]
    with swapstore.Store(None, "4MiB") as store:
        expected, expected_optimizer = pickled.trained(name, store)
        for _ in range(3):
            pickled.step(model, optimizer)
            pickled.step(expected, expected_optimizer)
        torch.testing.assert_close(model.weight, expected.weight.clone())
        states = [each.state_dict()["state"] for each in (optimizer, expected_optimizer)]
        torch.testing.assert_close(*states)


@pytest.mark.parametrize("name", pickled.SCHEDULES)
def test_a_scheduler_goes_on(name):
    scheduler = load("schedulers.pt")[name]
    engine, expected = pickled.scheduler(name)
    for _ in range(3):
        scheduler.step()
        expected.step()
        assert scheduler.optimizer.param_groups[0]["lr"] == expected.get_last_lr()[0]
    assert scheduler.state_dict() == expected.state_dict()
    engine.destroy()


def test_an_engines_module_and_its_config_start_another_engine():
    config = load("config.pt")
    assert config.model_dump() == swapstore.load_config(pickled.CONFIG).model_dump()
    engine, *_ = swapstore.initialize(model=load("module.pt"), config=config)
    assert engine.config["optimizer"] == pickled.CONFIG["optimizer"]
    assert torch.equal(engine(torch.eye(4)), pickled.new_model()(torch.eye(4)))
    engine.destroy()


def test_errors_and_stats_keep_their_types():
    errors = [(type(error), str(error)) for error in load("errors.pt")]
    assert errors == [(getattr(swapstore, name), "Why.") for name in pickled.ERRORS]
    with swapstore.Store(None, "4MiB") as store:
        stats = load("stats.pt")
        assert (type(stats), stats.host_memory) == (type(store.stats()), 4 << 20)


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = pickled.new_model()

    def forward(self, x):
        return {"loss": self.layer(x).square().mean()}


def test_training_arguments_train_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = []
    for arguments in (pickled.training_arguments(), load("training_args.bin")):
        assert type(arguments) is swapstore.hf.TrainingArguments
        data = [{"x": torch.ones(4)}] * 8
        trainer = swapstore.hf.Trainer(Regression(), arguments, train_dataset=data)
        trainer.train()
        with trainer.store:
            weights.append(trainer.model.layer.weight.detach().clone())
    assert torch.equal(*weights)
    assert not torch.equal(weights[0], pickled.new_model().weight)
