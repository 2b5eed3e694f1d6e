"""`SwapStoreStrategy` against Lightning's own strategy for one device."""

import os
import sys
from pathlib import Path

import programs
import pytest
import torch
from memory import growth_mib
from oracle import assert_same, assert_same_weights, assert_went_to_disk
from safetensors.torch import load_file
from strategy import models
from strategy.models import DATA, Adversaries, Regression, checkpointing, fit, paged
from torch.utils.data import DataLoader

import swapstore

pytestmark = pytest.mark.filterwarnings("ignore:.*(num_workers|LeafSpec|not empty)")
CLIPPED = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture(autouse=True)
def own_process_group(own_signals):
    environment = dict(os.environ)
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    os.environ.clear()
    os.environ.update(environment)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (Regression, CLIPPED),
        (Regression, {"gradient_clip_val": 0.001, "gradient_clip_algorithm": "value"}),
        (Adversaries, {}),
    ],
)
def test_fit_validate_and_predict(tmp_path, cls, options):
    theirs, ours = fit(plain := cls(), **options), fit(model := cls(), paged(tmp_path), **options)
    assert model.losses == pytest.approx(plain.losses, rel=1e-5)
    assert_same_weights(model, plain, **CLOSE)
    assert_went_to_disk(ours.strategy.store)
    assert isinstance(ours.optimizers[0], swapstore.Adam)
    loader = DataLoader(DATA, batch_size=16)
    errors = (t.validate(t.lightning_module, loader, verbose=False)[0] for t in (ours, theirs))
    assert next(errors) == pytest.approx(next(errors), rel=1e-5)
    assert_same(ours.predict(model, loader)[0], theirs.predict(plain, loader)[0], **CLOSE)


def test_bf16_mixed_computes_as_lightning_does(tmp_path):
    fit(plain := Regression(), precision="bf16-mixed")
    fit(model := Regression(), paged(tmp_path), precision="bf16-mixed")
    assert model.losses[0] == plain.losses[0]
    assert model.losses == pytest.approx(plain.losses, rel=1e-2)


@pytest.mark.parametrize("cls", [Regression, Adversaries])
def test_bf16_true_steps_on_masters(tmp_path, cls):
    fit(plain := cls(), epochs=1, precision="bf16-true")
    trainer = fit(model := cls(), paged(tmp_path), epochs=1, precision="bf16-true")
    assert model.losses[0] == plain.losses[0]
    assert model.losses == pytest.approx(plain.losses, rel=3e-2)
    for optimizer in trainer.optimizers:
        assert {"master_remainder", "fp32_weight"} & next(iter(optimizer.state.values())).keys()


@pytest.mark.parametrize(
    ("cls", "own", "options"),
    [
        (Regression, {"state_bits": 8}, CLIPPED | {"precision": "bf16-true"}),
        (Regression, {"update_in_backward": True}, {}),
        (Adversaries, {}, {}),
    ],
)
def test_a_resume_is_exact(tmp_path, cls, own, options):
    saves = tmp_path / "saves"
    trainer = fit(whole := cls(), paged(tmp_path, **own), callback=checkpointing(saves), **options)
    assert len(list(saves.iterdir())) == 2  # the best and the last
    best = trainer.validate(cls(1), DataLoader(DATA, 4), ckpt_path="best", verbose=False)
    assert best[0]["error"] == pytest.approx(trainer.checkpoint_callback.best_model_score.item())

    half = tmp_path / "half"
    fit(first := cls(), paged(tmp_path, **own), epochs=1, callback=checkpointing(half), **options)
    fit(second := cls(1), paged(tmp_path, **own), resume=half / "last.ckpt", **options)
    assert first.losses + second.losses == whole.losses
    assert_same_weights(second, whole)


def test_plain_lightnings_checkpoint_resumes(tmp_path):
    fit(whole := Regression())
    fit(first := Regression(), epochs=1, callback=checkpointing(tmp_path))
    fit(second := Regression(1), paged(tmp_path), resume=tmp_path / "last.ckpt")
    assert first.losses + second.losses == pytest.approx(whole.losses, rel=1e-5)


def test_a_checkpoint_from_after_validating_has_the_optimizer(tmp_path):
    fit(whole := Regression(), paged(tmp_path))
    trainer = fit(first := Regression(), paged(tmp_path), epochs=1)
    trainer.validate(first, DataLoader(DATA, 4), verbose=False)
    trainer.save_checkpoint(tmp_path / "saved")
    fit(second := Regression(1), paged(tmp_path), resume=tmp_path / "saved")
    assert first.losses + second.losses == whole.losses


def test_refusals(tmp_path):
    class Replacing(Regression):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["gain"] = torch.zeros(128)

    with pytest.raises(swapstore.ConfigError, match="has replaced gain"):
        fit(Replacing(), paged(tmp_path), callback=checkpointing(tmp_path / "saves"))
    with pytest.raises(swapstore.ConfigError, match="gradient_clip_val"):
        fit(Regression(), paged(tmp_path, update_in_backward=True), gradient_clip_val=1)
    with pytest.raises(swapstore.ConfigError, match="does not take stage"):
        paged(tmp_path, stage=3)


@pytest.mark.repeat
@pytest.mark.timeout(300)
def test_two_ranks(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    programs.run(sys.executable, models.__file__, tmp_path, env=environment, cwd=tmp_path)
    for cls, options in {Regression: CLIPPED, Adversaries: {}}.items():
        fit(plain := cls(), **options)
        saves = tmp_path / cls.__name__
        assert torch.load(saves / "losses0.pt") == pytest.approx(plain.losses, rel=1e-4)
        final = load_file(saves / "final/model.safetensors")
        torch.testing.assert_close(final, dict(plain.state_dict()), **CLOSE)


@pytest.mark.repeat
def test_building_training_saving_and_resuming_stay_within_the_budget(tmp_path):
    setup = f"""
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        from strategy.models import *
        class Large(Regression):
            def configure_model(self):
                layers = (nn.Linear(1024, 1024) for _ in range(128))
                self.net = nn.Sequential(nn.Linear(128, 1024), *layers, nn.Linear(1024, 128))
                self.gain = 1
        strategy = lambda: SwapStoreStrategy(folder, "32MiB")
        fit(Regression(), strategy(), epochs=1)
    """
    measured = """
        options = {"limit_train_batches": 1, "limit_val_batches": 1}
        fit(Large(), strategy(), epochs=1, callback=checkpointing(folder + "/saves"), **options)
        fit(Large(), strategy(), resume=folder + "/saves/last.ckpt", **options)
    """
    assert growth_mib(tmp_path, setup, measured) < 512 / 2
