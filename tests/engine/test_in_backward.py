"""The config's `update_in_backward` gives the deferred step's bits, and acts during backward."""

import pytest
import torch
from configs import ADAMW, nvme_config
from engine.test_adopting import BF16, SGD, section
from engine.test_training import ROUNDING, train, train_plain
from oracle import assert_same_weights, assert_went_to_disk, loss_of, mlp

import swapstore
from swapstore.optim import passes

WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4}}}


@pytest.fixture(autouse=True)
def no_batching(monkeypatch):
    """These models are about one batch, which would put their updates after backward."""
    monkeypatch.setattr(passes, "_BATCH_BYTES", 1)


def early_steps(model, state_of):
    """Fills with the updates, counted from 0, in which most weights had been updated by the time
    that backward reached the first one."""
    trained, found = [p for p in model.parameters() if p.requires_grad], set()

    def note(gradient):
        first, *others = (int(state_of().get(p, {}).get("step", 0)) for p in trained)
        if sum(step > first for step in others) > len(others) / 2:
            found.add(first)

    trained[0].register_hook(note)
    return found


def start(folder, early, given=None, bits=32, **config):
    keys = {"host_memory": "1MiB", "state_bits": bits, "update_in_backward": early}
    config = nvme_config(folder, swapstore=keys, gradient_accumulation_steps=3, **config)
    engine = swapstore.initialize(model=mlp(), optimizer=given, config=config)[0]
    return engine, early_steps(engine.module, lambda: engine.optimizer.state)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        WARMUP,
        BF16 | {"bits": 8},
        BF16 | {"data_types": {"grad_accum_dtype": "fp32"}} | section("Lion"),
        {"fp16": {"enabled": True, "loss_scale": 1}, "bits": 16} | section("SGD", **SGD),
        {"given": torch.optim.Adam, "activation_checkpointing": {"cpu_checkpointing": True}},
    ],
)
def test_the_deferred_steps_numbers(tmp_path, options, interleaved):
    def run(early):
        engine, steps = start(tmp_path / str(early), early, **options)

        def learn(index):
            engine.backward(loss := loss_of(engine, index, dtype=engine.module[0].weight.dtype))
            engine.step()
            return loss.item(), engine.get_global_grad_norm(), engine.get_lr()

        loop = swapstore.interleave if interleaved else lambda _, *args: list(map(*args))
        results = loop(engine, learn, range(9))
        assert steps == ({0, 1, 2} if early else set())
        assert_went_to_disk(engine.store)
        return engine.module, results

    (ours, results), (theirs, expected) = run(True), run(False)
    assert results == expected
    assert_same_weights(ours, theirs)


def test_a_short_batch_matches_plain_pytorch(tmp_path):
    (engine, steps), plain = start(tmp_path, True), mlp()
    optimizer = torch.optim.AdamW(plain.parameters(), **ADAMW)
    for index in range(5):
        engine.set_gradient_accumulation_boundary(index in (2, 4))
        train(engine, [index])
    train_plain(plain, optimizer, range(5), accumulation=3)
    optimizer.step()
    assert steps == {0, 1}
    assert_same_weights(engine.module, plain, **ROUNDING)


@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_a_resume_within_a_batch_is_exact_with_either_setting(tmp_path, before, after):
    (whole, _), (resumed, steps) = (start(tmp_path, early, bits=8) for early in (before, after))
    train(whole, range(5))
    whole.save_checkpoint(tmp_path / "saved")
    train(whole, range(5, 9))
    resumed.load_checkpoint(tmp_path / "saved")
    train(resumed, range(5, 9))
    assert steps == ({1, 2} if after else set())
    assert_same_weights(resumed.module, whole.module)
