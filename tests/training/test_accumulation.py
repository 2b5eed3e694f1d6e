"""Between backward and `step`, `p.grad` is the batch's true sum, however backward was called."""

import pytest
import torch
from configs import nvme_config
from oracle import assert_same_gradients, assert_same_weights, assert_went_to_disk, batch, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint

import swapstore

CLOSE = {"rtol": 1e-5, "atol": 1e-7}
BACKWARD = {
    "engine.backward": lambda engine, loss: engine.backward(loss),
    "loss.backward": lambda engine, loss: loss.backward(),
    "engine.scale": lambda engine, loss: engine.scale(loss).backward(),
}
EDITS = {
    "norm": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.005),
    "ours": lambda parameters: swapstore.clip_grad_norm_(parameters, 0.005),
    "value": lambda parameters: nn.utils.clip_grad_value_(parameters, 1e-4),
    "add": lambda parameters: [p.grad.add_(0.01) for p in parameters],
    "assign": lambda parameters: [setattr(p, "grad", p.grad.tanh() + 0.01) for p in parameters],
    "drop": lambda parameters: setattr(next(parameters), "grad", None),
}


def start(folder, model=None, **config):
    settings = {
        "gradient_accumulation_steps": 3,
        "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
        "swapstore": {"host_memory": "256KiB"},
    }
    config = nvme_config(folder, **settings | config)
    return swapstore.initialize(model=model or mlp(depth=3), config=config)[0]


def loss_of(model, step, dtype=torch.float32):
    return (model(batch(step, dtype=dtype)).float() - batch(step + 100)).square().mean()


def step_plainly(model):
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.zero_grad()


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("through", BACKWARD)
def test_the_loops_edits_act_on_the_sum(tmp_path, through, edit):
    engine, plain = start(tmp_path), mlp(depth=3)
    for step in range(6):
        BACKWARD[through](engine, loss_of(engine, step))
        (loss_of(plain, step) / 3).backward()
        assert_same_gradients(engine.module, plain, **CLOSE)
        if step in (2, 3):  # at a batch's end, and in its middle
            EDITS[edit](engine.parameters())
            EDITS[edit](plain.parameters())
        engine.step()
        if step % 3 == 2:
            step_plainly(plain)
    assert_same_weights(engine.module, plain, **CLOSE)
    assert_went_to_disk(engine.store)


@pytest.mark.parametrize("through", ["engine.backward", "engine.scale"])
def test_a_clip_sees_no_loss_scale(tmp_path, through):
    engine, plain = start(tmp_path, fp16={"enabled": True, "loss_scale": 512}), mlp(depth=3)
    for step in range(3):
        BACKWARD[through](engine, loss_of(engine, step, torch.float16))
        (loss_of(plain, step) / 3).backward()
        if step == 2:
            norms = [swapstore.clip_grad_norm_(m.parameters(), 0.01) for m in (engine, plain)]
        engine.step()
    assert norms[0].item() == pytest.approx(norms[1].item(), rel=0.01)
    assert engine.get_global_grad_norm() == pytest.approx(0.01, rel=0.01)


def test_two_passes_of_different_kinds_in_each_micro_batch(tmp_path):
    engine, plain = start(tmp_path), mlp(depth=3)
    ways = list(BACKWARD.values())
    for step in range(3):
        for part in range(2):
            ways[(step + part) % 3](engine, loss_of(engine, 2 * step + part))
            (loss_of(plain, 2 * step + part) / 3).backward()
            assert_same_gradients(engine.module, plain, **CLOSE)
        engine.step()
    step_plainly(plain)
    assert_same_weights(engine.module, plain, **CLOSE)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_pass_within_a_pass(tmp_path, reentrant):
    def checkpointed_loss(model, step):
        hidden = batch(step).requires_grad_()
        for first in range(0, 9, 3):
            hidden = checkpoint(model[first : first + 3], hidden, use_reentrant=reentrant)
        return (hidden - batch(step + 100)).square().mean()

    engine, plain = start(tmp_path), mlp(depth=3)
    for step in range(3):
        checkpointed_loss(engine.module, step).backward()
        (checkpointed_loss(plain, step) / 3).backward()
        assert_same_gradients(engine.module, plain, **CLOSE)
        engine.step()


def test_a_discriminator_drops_what_the_generators_loss_gave_it(tmp_path):
    generator, critic = start(tmp_path), start(tmp_path, mlp(depth=3, seed=1))
    plain = mlp(depth=3, seed=1)
    for step in range(3):
        critic.zero_grad()
        loss_of(critic, step).backward()
        critic.step()
        loss_of(nn.Sequential(generator, critic), step).backward()
        generator.step()
        (loss_of(plain, step) / 3).backward()
    step_plainly(plain)
    assert_same_weights(critic.module, plain, **CLOSE)


def test_a_failed_pass_can_be_repeated(tmp_path):
    def fail(gradient):
        raise ValueError

    engine, plain = start(tmp_path), mlp(depth=3)
    for step in range(3):
        with engine.module[0].weight.register_hook(fail), pytest.raises(ValueError):
            loss_of(engine, step).backward()
        engine.zero_grad()
        loss_of(engine, step).backward()
        (loss_of(plain, step) / 3).backward()
        assert_same_gradients(engine.module, plain, **CLOSE)
        engine.step()


@pytest.mark.parametrize("optimizer", ["AdamW", "SGD"])
@pytest.mark.parametrize("paged", [True, False])
def test_a_gradient_too_small_for_fp16_still_counts(tmp_path, optimizer, paged):
    model, outside = nn.Linear(4, 1), nn.Parameter(torch.zeros(4, dtype=torch.float16))
    weight = model.bias if paged else outside
    nn.init.zeros_(weight)
    params = {"lr": 2**20} if optimizer == "SGD" else {"lr": 2**-6, "eps": 1e-30}
    config = nvme_config(tmp_path, fp16={"enabled": True, "loss_scale": 2**15})
    config |= {"optimizer": {"type": optimizer, "params": params}, "gradient_accumulation_steps": 2}
    engine = swapstore.initialize(model=model, model_parameters=[weight], config=config)[0]
    for _ in range(2):
        engine.backward(weight.float().sum() * 2**-26)
        assert not weight.grad.any()  # and reading it changes nothing
        engine.step()
    assert set(weight.tolist()) == {-(2**-6)}
