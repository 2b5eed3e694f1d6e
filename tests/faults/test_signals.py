"""Wherever a signal lands, the last whole step can be saved."""

import contextlib
import itertools
import random
import signal
import sys

import pytest
import torch
from configs import nvme_config
from faults.preemption import run_recipe
from faults.training import Job, unpaged
from oracle import assert_same_weights, assert_went_to_disk, loss_of, mlp

import swapstore

pytestmark = pytest.mark.usefixtures("own_signals")


@contextlib.contextmanager
def signalling(number=None, at=-1):
    """Sends the signal after that native call, which is where Python delivers one. Yields the
    counter of such calls."""
    calls = itertools.count()

    def profile(frame, event, argument):
        if event == "c_return" and next(calls) == at:
            sys.setprofile(None)
            signal.raise_signal(number)

    sys.setprofile(profile)
    try:
        yield calls
    finally:
        sys.setprofile(None)
    if number and next(calls) <= at:  # the drive was quicker this time
        signal.raise_signal(number)


def moments_in(action, count):
    with signalling() as calls:
        action()
    return random.Random(0).sample(range(next(calls)), count)


def leave(number, frame):
    sys.exit(143)


def resumed_from(path, recipe):
    job = Job(None, recipe)
    swapstore.load_checkpoint(path, job.model, job.optimizer)
    (job.steps,) = {int(state["step"]) for state in job.optimizer.state.values()}
    return job


@pytest.mark.parametrize("recipe", ["fp32", pytest.param("torch", marks=pytest.mark.repeat)])
@pytest.mark.parametrize("handler", ["saves", "exits", "jupyter's"])
def test_a_signal_at_any_moment(open_store, either_store, tmp_path, handler, recipe):
    job = Job(store := open_store("512KiB"), recipe).train(1)

    def save(*_):
        swapstore.save_checkpoint(tmp_path / "saved", job.model, job.optimizer)

    # Set after the store has opened, as ipykernel does before each cell.
    number = signal.SIGINT if handler == "jupyter's" else signal.SIGTERM
    signal.signal(number, {"saves": save, "exits": leave}.get(handler, signal.default_int_handler))
    for moment in moments_in(lambda: job.train(2), 6):
        before = job.steps
        if handler == "saves":
            with signalling(number, moment):
                job.train(before + 1)
        else:
            with pytest.raises((SystemExit, KeyboardInterrupt)), signalling(number, moment):
                job.train(before + 1)
            save()
        resumed = resumed_from(tmp_path / "saved", recipe)
        assert resumed.steps in (before, before + 1)
        resumed.check()
        job.steps = max(job.steps, resumed.steps)
    job.train(job.steps + 1).check()
    assert_went_to_disk(store)


@pytest.mark.parametrize("recipe", ["bf16", "torch"])
def test_a_handler_waits_for_the_optimizers_step(open_store, tmp_path, recipe):
    job = Job(open_store("512KiB"), recipe).train(1)
    signal.signal(signal.SIGTERM, leave)
    job.backward()
    (moment,) = moments_in(job.step, 1)
    job.backward()
    with pytest.raises(SystemExit), signalling(signal.SIGTERM, max(moment, 200)):
        job.step()
    swapstore.save_checkpoint(tmp_path / "saved", job.model, job.optimizer)
    assert_same_weights(resumed_from(tmp_path / "saved", recipe).model, unpaged(recipe, 3).model)


def test_a_handler_that_saves_waits_for_a_save(open_store, tmp_path):
    job = Job(open_store("512KiB")).train(1)

    def save(*_, extra="the handler's"):
        swapstore.save_checkpoint(tmp_path / "saved", job.model, job.optimizer, extra)

    signal.signal(signal.SIGTERM, save)
    for moment in moments_in(save, 3):
        with signalling(signal.SIGTERM, moment):
            save(extra="the loop's")
        assert swapstore.load_checkpoint(tmp_path / "saved", job.model) == "the handler's"


def test_a_second_ctrl_c_cuts_a_step_short_and_saving_says_so(open_store, tmp_path):
    job = Job(open_store("512KiB"), "torch")
    job.optimizer.register_step_post_hook(lambda *_: [signal.raise_signal(2) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        job.train(1)
    with pytest.raises(swapstore.SwapError, match="cut short"):
        swapstore.save_checkpoint(tmp_path / "saved", job.model, job.optimizer)


def test_the_program_sees_its_own_handlers(open_store):
    open_store()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.signal(signal.SIGTERM, leave) == signal.SIG_DFL
    assert signal.signal(signal.SIGTERM, signal.SIG_IGN) is leave


@pytest.mark.parametrize("in_handler", [False, True])
def test_an_engine_resumes_exactly_from_any_moment(tmp_path, in_handler):
    def start():
        config = nvme_config(tmp_path / "swap", gradient_accumulation_steps=2)
        config["swapstore"] = {"host_memory": "256KiB"}
        return swapstore.initialize(model=mlp(depth=4), config=config)[0]

    def train(engine, until):
        while engine.micro_steps < until:
            engine.backward(loss_of(engine, engine.micro_steps))
            engine.step()
        return engine

    def save_and_leave(number, frame):
        engine.save_checkpoint(tmp_path, "saved")
        sys.exit()

    signal.signal(signal.SIGTERM, save_and_leave if in_handler else leave)
    whole = train(start(), 2)
    for moment in moments_in(lambda: train(whole, 4), 8):
        engine = train(start(), 2)
        with pytest.raises(SystemExit), signalling(signal.SIGTERM, moment):
            train(engine, 4)
        if not in_handler:
            engine.save_checkpoint(tmp_path, "saved")
        resumed = start()
        resumed.load_checkpoint(tmp_path)
        assert resumed.micro_steps >= 2
        assert_same_weights(train(resumed, 4).module, whole.module)
    assert_went_to_disk(whole.store)


def test_the_manuals_recipe_stops_and_resumes(open_store, tmp_path):
    def run(folder, signal_at):
        model = swapstore.offload(mlp(depth=4), store)
        return model, run_recipe(folder, model, loss_of, steps=5, signal_at=signal_at)

    store = open_store("256KiB")
    assert [run(tmp_path / "cut", at)[1] for at in (1, 3)] == [[0, 1], [2, 3]]
    (resumed, steps), (whole, _) = run(tmp_path / "cut", None), run(tmp_path / "whole", None)
    assert steps == [4]
    assert_same_weights(resumed, whole)
    assert not torch.equal(whole[0].weight, mlp(depth=4)[0].weight)
    assert_went_to_disk(store)
