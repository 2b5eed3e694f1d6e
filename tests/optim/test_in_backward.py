"""`update_in_backward` gives the deferred step's numbers, or an error that names it."""

import copy
import functools
import math
import signal
import threading
import time
import warnings

import pytest
import torch
from configs import nvme_config
from oracle import assert_same, assert_same_weights, assert_went_to_disk, batch, final_stats
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import language_model

import swapstore
from swapstore.optim import in_backward, passes

NAMED = {"match": "update_in_backward"}
pytestmark = pytest.mark.filterwarnings("error:A weight is used between")


@pytest.fixture(autouse=True)
def no_batching(monkeypatch):
    """These models are smaller than a batch, which would put every update after backward."""
    monkeypatch.setattr(passes, "_BATCH_BYTES", 1)


class Net(nn.Module):
    """1.3 MiB of weights. `call` runs a layer, and may use the model in other ways."""

    def __init__(self, call=lambda net, number, x: net.layers[number](x)):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.call = nn.Linear(128, 128), call
        self.layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(20))

    def forward(self, x):
        x = self.first(x)
        for number in range(len(self.layers)):
            x = x + self.call(self, number, x).tanh()
        return x.float().square().mean()


def checkpointed(choose, reentrant):
    return lambda net, n, x: checkpoint(net.layers[choose(n)], x, use_reentrant=reentrant)


def hidden_then_plain(net, number, x):
    layer = net.layers[number % 10]
    return checkpoint(layer, x, use_reentrant=True) if number < 10 else layer(x)


def plain_then_hidden(net, number, x):
    layer = net.layers[number % 10]
    return checkpoint(layer, x, use_reentrant=True) if number >= 10 else layer(x)


def under_autocast(net, number, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return net.layers[number % 10](x)


CALLS = {
    "plain": lambda net, n, x: net.layers[n](x),
    "shared": lambda net, n, x: net.layers[n % 7](x),
    "detached": lambda net, n, x: net.layers[n](x) + x @ net.layers[-1 - n].weight.detach(),
    "checkpointed": checkpointed(lambda n: n, False),
    "shared and checkpointed": checkpointed(lambda n: n % 7, False),
    "re-entrant": checkpointed(lambda n: n, True),
    "shared and re-entrant": checkpointed(lambda n: n % 7, True),
    "hidden, then plain": hidden_then_plain,
    "plain, then hidden": plain_then_hidden,
    "autocast": under_autocast,
}


def start(store=None, call="plain", cls=swapstore.AdamW, dtype=torch.float32, **options):
    model = Net(CALLS[call]).to(dtype)
    if store:
        swapstore.offload(model, store)
    return model, cls(model.parameters(), lr=1e-3, **options)


def train(model, optimizer, steps=range(3), after_backward=lambda: None):
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (steps[0] + n + 1))
    norms = []
    for step in steps:
        model(batch(step, dtype=model.first.weight.dtype)).backward()
        after_backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        norms.append(optimizer.grad_norm)
        with torch.no_grad():
            model(batch(99, dtype=model.first.weight.dtype))
    return norms


def assert_same_run(ours, theirs):
    assert_same_weights(ours[0], theirs[0])
    states = [run[1].state_dict()["state"] for run in (ours, theirs)]
    assert states[0].keys() == states[1].keys()
    for index, state in states[1].items():
        for name, value in state.items():
            assert_same(*(torch.as_tensor(v) for v in (states[0][index][name], value)), name)


def gradients_held(model):
    return sum(parameter.grad is not None for parameter in model.parameters())


def assert_none_held(model):
    assert not gradients_held(model)


@pytest.mark.parametrize("call", CALLS)
def test_the_deferred_steps_numbers(open_store, anywhere, call):
    store = open_store()
    ours, theirs = start(store, call, update_in_backward=True), start(open_store(), call)
    held = []
    ours[0].first.bias.register_hook(lambda _: held.append(gradients_held(ours[0])))
    norms = train(*ours, after_backward=lambda: held.append(gradients_held(ours[0])))
    assert norms == train(*theirs)
    assert_same_run(ours, theirs)
    assert_went_to_disk(store)
    assert max(held[::2]) <= 2 and not any(held[1::2])


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize(
    ("cls", "dtype", "bits"),
    [
        (swapstore.Adam, torch.bfloat16, 8),
        (swapstore.Lion, torch.float16, 16),
        (functools.partial(swapstore.SGD, momentum=0.9, dampening=0.1), torch.float64, 32),
    ],
)
def test_each_rule_and_width(open_store, paged, cls, dtype, bits):
    options = {"cls": cls, "dtype": dtype, "state_bits": bits}
    ours = start(open_store() if paged else None, update_in_backward=True, **options)
    theirs = start(**options)
    assert train(*ours, after_backward=lambda: assert_none_held(ours[0])) == train(*theirs)
    assert_same_run(ours, theirs)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_language_model_with_tied_weights_matches_torch(open_store, reentrant):
    plain = language_model(tie_word_embeddings=True).train()
    model = swapstore.offload(copy.deepcopy(plain), open_store("256KiB"))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    options = {"lr": 0.1, "momentum": 0.9}
    optimizer = swapstore.SGD(model.parameters(), update_in_backward=True, **options)
    for net, stepper in (model, optimizer), (plain, torch.optim.SGD(plain.parameters(), **options)):
        for step in range(3):
            ids = torch.arange(step, step + 16)[None]
            net(ids, labels=ids).loss.backward()
            stepper.step()
            stepper.zero_grad()
    assert_same_weights(model, plain, rtol=1e-4, atol=1e-6)


def test_gradients_never_reach_the_disk(open_store, either_store):
    def traffic(early):
        store = open_store("1MiB")
        model, optimizer = start(store, update_in_backward=early)
        model.layers.extend(nn.Linear(128, 128) for _ in range(60))
        optimizer.add_param_group(
            {"params": swapstore.offload(model.layers[20:], store).parameters()}
        )
        train(model, optimizer, range(2))
        before = final_stats(store)
        train(model, optimizer, range(2, 5))
        after, weights = final_stats(store), sum(p.nbytes for p in model.parameters())
        return (
            after.written_bytes - before.written_bytes
        ) / 3 / weights, after.disk_bytes / weights

    (written, space), (deferred_written, deferred_space) = traffic(True), traffic(False)
    assert 2 < written < 3.1 < 3.6 < deferred_written
    assert space < deferred_space - 0.6


def test_resuming_and_copying(open_store, tmp_path):
    theirs, first = start(), start(open_store(), update_in_backward=True)
    train(*theirs, range(4))
    train(*first, range(2))
    swapstore.save_checkpoint(tmp_path / "saved", *first)
    resumed = start(open_store("2MiB"), update_in_backward=True)
    swapstore.load_checkpoint(tmp_path / "saved", *resumed)
    for run in resumed, copy.deepcopy(first):
        train(*run, range(2, 4), lambda run=run: assert_none_held(run[0]))
        assert_same_run(run, theirs)


@pytest.mark.parametrize("call", ["plain", "checkpointed", "shared and re-entrant", "detached"])
def test_interleaving_updates_in_the_last_micro_batch(open_store, anywhere, call, caplog):
    def run(early):
        model, optimizer = start(open_store(), call, update_in_backward=early)
        for step in range(3):
            batches = [batch(4 * step + index) for index in range(4)]
            swapstore.interleave(model, lambda x: model(x).backward(), batches)
            assert not early or gradients_held(model) <= 2
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer

    assert_same_run(run(True), run(False))
    assert "changes" not in caplog.text


def test_an_earlier_micro_batch_never_sees_new_weights(open_store):
    model, optimizer = start(open_store(), update_in_backward=True)

    def learn(looks_again):
        model(batch(0)).backward()
        if looks_again:
            model.layers[-1](batch(0))

    swapstore.interleave(model, learn, [False] * 3)
    optimizer.step()
    with pytest.raises(swapstore.SwapError, **NAMED):
        swapstore.interleave(model, learn, [False, True, False])


def engine_for(folder, early, **settings):
    model = Net()
    optimizer = swapstore.AdamW(model.parameters(), update_in_backward=early)
    config = nvme_config(folder) | {"gradient_accumulation_steps": 3, "gradient_clipping": 0}
    config.pop("optimizer", None)
    return swapstore.initialize(model=model, optimizer=optimizer, config=config | settings)[0]


@pytest.mark.parametrize("loop", ["plain", "interleaved", "own backward"])
def test_an_engine_accumulates(tmp_path, loop):
    def run(early):
        with engine_for(tmp_path, early) as engine:

            def learn(index):
                loss = engine(batch(index))
                loss.backward() if loop == "own backward" else engine.backward(loss)
                held = engine.is_gradient_accumulation_boundary() and gradients_held(engine)
                engine.step()
                return loss.item(), held

            if loop == "interleaved":
                results = swapstore.interleave(engine, learn, range(9))
            else:
                results = list(map(learn, range(9)))
            assert_went_to_disk(engine.store)
            weights = copy.deepcopy(swapstore.materialize(engine.module))
            return *zip(*results, strict=True), engine.get_global_grad_norm(), weights

    (losses, held, norm, weights), expected = run(True), run(False)
    assert (losses, norm) == (expected[0], expected[2])
    assert_same_weights(weights, expected[3])
    assert max(held) == (42 if loop == "own backward" else 0)


@pytest.mark.parametrize("settings", [{"gradient_clipping": 1.0}, {"fp16": {"enabled": True}}])
def test_an_engine_refuses_what_needs_all_gradients(tmp_path, settings):
    with pytest.raises(swapstore.ConfigError, **NAMED):
        engine_for(tmp_path, True, **settings)


@pytest.mark.parametrize(
    "clip",
    [
        lambda parameters: swapstore.clip_grad_norm_(parameters, 1.0),
        lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, 1.0),
        lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, math.inf, norm_type=1),
        lambda parameters: torch.nn.utils.clip_grad_value_(parameters, 1.0),
        lambda parameters: torch.nn.utils.clip_grads_with_norm_(parameters, 1.0, torch.ones(())),
    ],
)
def test_clipping_is_refused(open_store, clip):
    model, _optimizer = start(open_store(), update_in_backward=True)
    model(batch(0)).backward()
    with pytest.raises(swapstore.ConfigError, **NAMED):
        clip(model.parameters())


@pytest.mark.parametrize("clip", [swapstore.clip_grad_norm_, torch.nn.utils.clip_grad_norm_])
def test_clipping_to_infinity_gives_the_norm(open_store, clip):
    (model, _optimizer), plain = start(open_store(), update_in_backward=True), Net()
    for net in model, plain:
        net(batch(0)).backward()
    expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), math.inf)
    assert_same(clip(model.parameters(), math.inf), expected, rtol=1e-5)


def test_what_is_refused_before_any_update(open_store):
    with pytest.raises(swapstore.ConfigError, **NAMED):
        start(max_grad_norm=1.0, update_in_backward=True)
    with pytest.raises(swapstore.ConfigError, **NAMED):
        start(update_in_backward="yes")
    model, optimizer = start(open_store(), update_in_backward=True)
    with pytest.raises(swapstore.ConfigError, **NAMED):
        torch.amp.GradScaler("cpu").scale(model(batch(0))).backward()
    optimizer.max_grad_norm = 1.0
    with pytest.raises(swapstore.ConfigError, **NAMED):
        model(batch(0)).backward()
    assert_same_weights(model, Net())


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize("call", ["plain", "re-entrant"])
def test_a_second_backward_is_refused_and_loses_nothing(open_store, call, paged):
    ours = start(open_store() if paged else None, call, update_in_backward=True)
    theirs = start(None, call)

    def again():
        with warnings.catch_warnings(action="ignore"):
            loss = ours[0](batch(9))
        with pytest.raises(swapstore.SwapError, **NAMED):
            loss.backward()

    train(*ours, after_backward=again)
    train(*theirs)
    assert_same_run(ours, theirs)


def test_another_models_backward_cannot_use_updated_weights(open_store):
    model, _optimizer = start(open_store(), update_in_backward=True)
    inputs = batch(0).requires_grad_()
    losses = model(batch(1)), (inputs @ model.first.weight.data).sum()  # past torch's own check
    losses[0].backward()
    with pytest.raises(swapstore.SwapError, **NAMED):
        torch.autograd.grad(losses[1], inputs)


def test_a_rate_that_changes_too_late_is_an_error(open_store):
    model, optimizer = start(open_store(), update_in_backward=True)
    model(batch(0)).backward()
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(swapstore.ConfigError, match=r"lr changed.*update_in_backward"):
        optimizer.step()


def test_a_tensor_whose_gradient_is_not_finite_is_skipped(open_store):
    ours, theirs = start(open_store(), update_in_backward=True), start()
    ours[0].layers[3].bias.register_hook(lambda gradient: gradient / 0)
    theirs[0].layers[3].bias.requires_grad_(False)
    with pytest.warns(RuntimeWarning, match="layers.3.bias"):
        train(*ours)
    train(*theirs)
    assert_same_weights(ours[0], theirs[0])
    assert ours[1].skipped_steps == 3


def test_a_failed_backward_cannot_be_saved_or_continued(open_store, tmp_path):
    ours, theirs = start(open_store(), update_in_backward=True), start()
    train(*ours, range(1))
    swapstore.save_checkpoint(tmp_path / "saved", *ours)
    second = ours[0](batch(1))
    with ours[0].layers[9].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        ours[0](batch(1)).backward()
    save = functools.partial(swapstore.save_checkpoint, tmp_path / "saved", *ours)
    for action in (
        save,
        lambda: swapstore.save_checkpoint(tmp_path / "saved", ours[0]),
        lambda: swapstore.export_weights(tmp_path / "weights", ours[0]),
        lambda: copy.deepcopy(ours[1]),
        ours[1].state_dict,
        ours[1].step,
        second.backward,
    ):
        with pytest.raises(swapstore.SwapError, **NAMED):
            action()
    swapstore.load_checkpoint(tmp_path / "saved", *ours)
    train(*ours, range(1, 3))
    train(*theirs)
    assert_same_run(ours, theirs)


def test_a_newer_optimizer_takes_the_parameters_over(open_store):
    model, old = start(open_store(), update_in_backward=True)
    train(model, new := swapstore.AdamW(model.parameters(), lr=1e-3))
    train(*(theirs := start()))
    assert_same_run((model, new), theirs)
    assert not old.state


def test_a_gradient_penalty_and_a_closure(open_store):
    def run(store, early):
        model, optimizer = start(store, update_in_backward=early)

        def closure():
            loss = model(inputs := batch(0).requires_grad_())
            (slope,) = torch.autograd.grad(loss, inputs, create_graph=True)
            (loss + slope.square().sum()).backward()

        for _ in range(2):
            optimizer.step(closure)
            optimizer.zero_grad()
        return model, optimizer

    assert_same_run(run(open_store(), True), run(None, False))


def test_zeroed_gradients_keep_an_unused_layer_moving(open_store):
    def run(store, early):
        model, optimizer = start(store, update_in_backward=early)
        for step in range(5):
            model.layers[step % 3](batch(step)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=step == 3)
        return model, optimizer

    assert_same_run(run(open_store(), True), run(None, False))


def test_what_comes_too_late_after_backward(open_store, tmp_path):
    ours, theirs = start(open_store(), update_in_backward=True), start()
    model, optimizer = ours

    def try_each():
        other = torch.optim.SGD(model.parameters())
        export = functools.partial(swapstore.export_weights, tmp_path / "weights", model)
        for action in optimizer.zero_grad, other.step, export:
            with pytest.raises(swapstore.SwapError, **NAMED):
                action()
        with pytest.warns(RuntimeWarning, **NAMED):
            model.first.weight.sum()

    train(*ours, range(2), try_each)
    train(*theirs, range(2))
    assert_same_run(ours, theirs)


def test_a_recomputation_never_uses_an_unpaged_weights_new_values():
    model, _optimizer = start(None, "checkpointed", update_in_backward=True)
    loss = model(inputs := batch(0).requires_grad_())
    model(batch(1)).backward()
    with pytest.raises(swapstore.SwapError, **NAMED):
        torch.autograd.grad(loss, inputs)


def test_an_engine_counts_a_partly_skipped_step(tmp_path):
    with engine_for(tmp_path, True, gradient_accumulation_steps=1) as engine:
        engine.module.first.bias.register_hook(lambda gradient: gradient / 0)
        engine.backward(engine(batch(0)))
        with pytest.raises(RuntimeError, match="non-finite"):
            torch.nn.utils.clip_grad_norm_(engine.parameters(), math.inf, error_if_nonfinite=True)
        with pytest.warns(RuntimeWarning, match="first.bias"):
            engine.step()
        assert engine.was_step_applied() and engine.optimizer.skipped_steps == 1


def test_interleaving_within_an_engines_one_micro_batch(tmp_path):
    def run(early):
        with engine_for(tmp_path, early, gradient_accumulation_steps=1) as engine:
            model = engine.module
            swapstore.interleave(model, lambda n: model(batch(n)).backward(), range(2))
            engine.step()
            return copy.deepcopy(swapstore.materialize(model))

    assert_same_weights(run(True), run(False))


@pytest.mark.parametrize("interleaved", [False, True])
def test_ctrl_c_waits_until_the_step_is_whole(open_store, tmp_path, interleaved):
    def learn(model, optimizer):
        if interleaved:
            swapstore.interleave(model, lambda n: model(batch(n)).backward(), range(3))
        else:
            model(batch(0)).backward()
        optimizer.step()

    def interrupt(gradient):
        if ours[1].state and not sent:
            sent.append(True)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    ours, theirs, sent = start(open_store(), update_in_backward=True), start(), []
    with ours[0].layers[9].weight.register_hook(interrupt), pytest.raises(KeyboardInterrupt):
        learn(*ours)
    swapstore.save_checkpoint(tmp_path / "saved", *ours)
    learn(*theirs)
    assert_same_run(ours, theirs)


def test_a_signal_does_not_wait_for_a_step_that_never_comes(open_store, monkeypatch):
    monkeypatch.setattr(in_backward, "_SECONDS_TO_STEP", 0.5)
    model, _optimizer = start(open_store(), update_in_backward=True)
    model.first.weight.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        model(batch(0)).backward()
        time.sleep(20)
    assert_none_held(model)


def test_a_cancelled_micro_batch_fails_the_step_and_holds_no_signal(open_store):
    model, optimizer = start(open_store(), update_in_backward=True)
    model.layers[3].weight.register_hook(lambda _: 1 / 0 if optimizer.state else None)
    with pytest.raises(ZeroDivisionError):
        swapstore.interleave(model, lambda n: model(batch(n)).backward(), range(3))
    with pytest.raises(swapstore.SwapError, match="backward pass failed"):
        optimizer.step()
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
