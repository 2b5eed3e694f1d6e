"""`interleave` gives the plain loop's results, for a fraction of its traffic."""

import contextlib
import contextvars
import copy
import functools
import logging
import os
import random
import signal
import threading
import weakref

import numpy as np
import pytest
import torch
import transformers
from configs import nvme_config
from oracle import (
    assert_same,
    assert_same_gradients,
    assert_same_weights,
    assert_went_to_disk,
    batch,
    final_stats,
    mlp,
)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from twins import language_model

import swapstore
from swapstore.training.interleaving import planning, turns

COUNT = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(128, 128), nn.LayerNorm(128)
        self.extra = nn.Identity()

    def forward(self, x):
        return x + self.extra(self.norm(self.linear(x)).tanh())


class Net(nn.Module):
    """1 MiB of weights."""

    def __init__(self, extra=nn.Identity, call=lambda number, block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(128, 128)
        self.blocks = nn.ModuleList(Block() for _ in range(14))
        self.head, self.call = nn.Linear(128, 128), call
        for block in self.blocks:
            block.extra = extra()

    def forward(self, x):
        x = self.first(x)
        for number, block in enumerate(self.blocks):
            x = self.call(number, block, x)
        return self.head(x)


def learn(model, index):
    loss = model(batch(index)).square().mean()
    loss.backward()
    return loss.detach()


def learn_tokens(model, index):
    ids = torch.arange(3 + index, 15 + 2 * index)[None]
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    return loss.detach()


def compare(store, make, function=learn, steps=2):
    """Returns whether the calls of the last step overlapped."""
    plain, paged = make(), swapstore.offload(make(), store)
    events = []

    def noting(index):
        events.append("start")
        result = function(paged, index)
        events.append("end")
        return result

    for step in range(steps):
        events.clear()
        indices = range(step * COUNT, (step + 1) * COUNT)
        losses = swapstore.interleave(paged, noting, indices)
        assert_same(torch.stack(losses), torch.stack([function(plain, i) for i in indices]))
        assert_same_gradients(paged, plain)
        for model in plain, paged:
            torch.optim.SGD(model.parameters(), 0.01).step()
            model.zero_grad()
    assert_same_weights(paged, plain)
    assert_went_to_disk(store)
    return events != ["start", "end"] * COUNT


def traffic(store, work):
    before = final_stats(store)
    work()
    after = final_stats(store)
    return after.read_bytes + after.written_bytes - before.read_bytes - before.written_bytes


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))


def t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "d_model": 96, "d_ff": 192, "d_kv": 16, "num_heads": 4}
    config = transformers.T5Config(num_layers=3, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def resnet():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[32, 64], depths=[3, 4], layer_type="basic"
    )
    return transformers.ResNetForImageClassification(config)


def learn_images(model, index):
    loss = model(batch(index, 192).view(2, 3, 16, 16), labels=torch.tensor([0, 1])).loss
    loss.backward()
    return loss.detach()


def in_checkpoints(reentrant):
    return Net(call=lambda _, block, x: checkpoint(block, x, use_reentrant=reentrant))


class Viewing(Net):
    """Returns a view of a tensor that its checkpoints use again in backward."""

    def forward(self, x):
        wide = x.repeat(16, 1) * self.first.bias
        for block in self.blocks:
            x = checkpoint(lambda x, block=block: block(x) * wide[:8], x, use_reentrant=False)
        return x, wide.view(-1)


def learn_from_both(model, index):
    outputs = model(batch(index))
    loss = outputs[0].square().mean() + outputs[1].mean()
    loss.backward()
    return loss.detach() + outputs[1].detach().sum()


MODELS = {
    "an output that is a view": (Viewing, learn_from_both),
    "tied decoder": (lambda: language_model(tie_word_embeddings=True), learn_tokens),
    "checkpointed": (lambda: checkpointed(language_model(), False), learn_tokens),
    "re-entrant": (lambda: checkpointed(language_model(), True), learn_tokens),
    "checkpointed from outside": (lambda: in_checkpoints(False), learn),
    "re-entrant from outside": (lambda: in_checkpoints(True), learn),
    "LoRA": (lambda: with_lora(language_model()), learn_tokens),
    "encoder-decoder": (t5, learn_tokens),
    "batch norm": (resnet, learn_images),
    "skipped layers": (lambda: Net(call=lambda _, b, x: b(x) if x[0, 0] > x[1, 1] else -x), learn),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_take_turns_and_match_the_plain_loop(open_store, name):
    assert compare(open_store("768KiB"), *MODELS[name])


def test_it_matches_on_the_device_tier_and_through_the_service(anywhere, open_store):
    assert compare(open_store("768KiB"), *MODELS["tied decoder"])


def test_a_model_with_no_repeated_layers_runs_in_sequence(open_store):
    assert not compare(open_store("256KiB"), lambda: nn.Sequential(Net().blocks[0], Net().head))


def test_eight_micro_batches_move_about_as_much_as_one(either_store, open_store):
    model = swapstore.offload(Net(), store := open_store("512KiB"))

    def step(count, interleave=swapstore.interleave):
        interleave(model, lambda index: learn(model, index), range(count))
        model.zero_grad()

    step(8), step(8)
    eight = traffic(store, lambda: step(8))
    plain = traffic(store, lambda: step(8, lambda _, f, batches: list(map(f, batches))))
    assert 1 << 20 < eight < plain / 6


def test_each_weight_is_uploaded_twice_and_each_gradient_downloaded_once(accelerator, open_store):
    model = swapstore.offload(Net(), open_store("8MiB"), accelerator, "400KiB")
    tier, size = model.head.weight._storage.tier, sum(p.nbytes for p in model.parameters())
    for _ in range(3):
        model.zero_grad()
        before = tier.uploads.moved_bytes, tier.downloads.moved_bytes
        swapstore.interleave(model, lambda index: learn(model, index), range(8))
        for parameter in model.parameters():
            tier.sync_block(parameter.grad._storage)
    assert size < tier.uploads.moved_bytes - before[0] <= 2 * size
    assert tier.downloads.moved_bytes - before[1] == size


def test_calls_start_with_the_callers_settings(open_store):
    variable, packed = contextvars.ContextVar("variable"), []
    variable.set("the caller's")
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(1) or t, lambda t: t)

    def function(model, index):
        assert (variable.get(), torch.is_autocast_enabled("cpu")) == ("the caller's", True)
        packed.clear()
        loss = learn(model, index)
        assert packed and loss.dtype == torch.bfloat16
        return loss

    with torch.autocast("cpu"), hooks:
        assert compare(open_store("512KiB"), Net, function, steps=1)


def test_an_output_that_the_users_hooks_have_saved_stays_in_memory(open_store):
    def function(model, index):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
            loss = model(model(batch(index).repeat(16, 1))).square().mean()
        loss.backward()
        return loss.detach()

    assert compare(open_store("256KiB"), lambda: mlp(depth=6), function, steps=1)


def test_each_call_keeps_its_own_autocast_and_grad_mode(open_store):
    def function(model, index):
        with torch.no_grad():
            target = model(batch(index + 50))
        with torch.autocast("cpu", enabled=index % 2 == 1):
            loss = (model(batch(index)).float() - target).square().mean()
        loss.backward()
        return loss.detach()

    assert compare(open_store("512KiB"), Net, function)


def test_the_threads_are_kept_between_steps(open_store):
    model, threads = swapstore.offload(Net(), open_store("512KiB")), []

    def function(index):
        threads.append(threading.current_thread())
        learn(model, index)

    for _ in range(3):
        swapstore.interleave(model, function, range(COUNT))
    assert set(threads[-COUNT:]) == set(threads[-2 * COUNT : -COUNT])
    assert len(set(threads[-COUNT:])) == COUNT


def test_idle_threads_keep_no_openmp_teams(open_store, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(4)
    model, counts = swapstore.offload(Net(), open_store("512KiB")), []

    def native_threads():
        return len(os.listdir("/proc/self/task")) - threading.active_count()

    def function(index):
        torch.ones(1 << 20).sum()
        counts.append(native_threads())
        learn(model, index)

    swapstore.interleave(model, function, range(9))
    assert native_threads() <= counts[0] + 12  # eight teams would be 24; ended threads may linger


def test_with_no_thread_to_be_had_it_runs_in_sequence(open_store, monkeypatch):
    def refuse(*args, **kwargs):
        raise swapstore.StorageError

    monkeypatch.setattr(turns, "_idle", [])
    monkeypatch.setattr(turns, "start_thread", refuse)
    assert not compare(open_store("512KiB"), Net)


def seed_all(seed):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def test_random_numbers_do_not_depend_on_the_budget_or_the_grouping(open_store, monkeypatch):
    def call(number, block, x):
        return checkpoint(block, x, use_reentrant=False) * (1 + sum(draws()) / 100)

    def run(store, sizes=(6,)):
        model, losses = Net(lambda: nn.Dropout(0.5), call), []
        model = swapstore.offload(model, store) if store else model
        seed_all(1)
        for size in sizes:
            losses += swapstore.interleave(model, lambda _: learn(model, 0), range(size))
        return model, torch.stack(losses), draws()

    plain, losses, after = run(None)
    assert len(set(losses.tolist())) == 6
    runs = [run(open_store("512KiB")), run(open_store("512KiB"), (2, 4)), run(open_store("8MiB"))]
    monkeypatch.setattr(planning, "MOST_INTERLEAVED", 2)
    for model, its_losses, its_after in [*runs, run(open_store("512KiB"))]:
        assert torch.equal(its_losses, losses) and its_after == after
        assert_same_gradients(model, plain)


def test_unused_generators_end_as_in_the_plain_loop(open_store):
    model = swapstore.offload(Net(), open_store("512KiB"))
    seed_all(1)
    expected = draws()
    seed_all(1)
    swapstore.interleave(model, lambda index: learn(model, index), range(COUNT))
    assert draws() == expected


class Stash(nn.Module):
    def forward(self, x):
        self.auxiliary = x.square().mean()
        return x


class Collector(nn.Module):
    def __init__(self):
        super().__init__()
        self.losses = []

    def forward(self, x):
        self.losses.append(x.square().mean())
        return x


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(128))

    def forward(self, x):
        return x - self.mean.lerp_(x.detach().mean(0), 0.5).clone()


class GrowingCache(nn.Module):
    """Like a dynamic rotary table, its values depend on the longest input so far."""

    table = torch.zeros(0, 1)

    def forward(self, x):
        if len(x) > len(self.table):
            self.table = torch.linspace(0, 1, len(x))[:, None]
        return x + self.table[: len(x)]


def learn_with(auxiliary):
    def function(model, index):
        loss = model(batch(index)).square().mean() + sum(auxiliary(b.extra) for b in model.blocks)
        loss.backward()
        return loss.detach()

    return function


def learn_longer(model, index):
    loss = model(batch(index)[: [2, 2, 2, 2, 2, 2, 5, 3, 4, 8, 2, 2][index]]).square().mean()
    loss.backward()
    return loss.detach()


def learn_in_eval_at(*indices):
    def function(model, index):
        model.train(index not in indices)
        loss = learn(model, index)
        model.train()
        return loss

    return function


def learn_beside_the_base(with_gradients):
    def function(model, index):
        ids = torch.arange(3 + index, 15 + index)[None]
        logits = model(ids).logits
        with torch.set_grad_enabled(with_gradients), model.disable_adapter():
            base = model(ids).logits
        loss = (logits - base).square().mean()
        loss.backward()
        return loss.detach()

    return function


def learn_and_read_a_gradient(model, index):
    return learn(model, index) + model.head.bias.grad.sum()


def learn_and_step(model, index):
    loss = learn(model, index)
    torch.optim.SGD(model.parameters(), 0.01).step()
    return loss


def learn_twice_under_autocast(model, index):
    with torch.autocast("cpu"):
        loss = model(model(batch(index))).float().square().mean()
    loss.backward()
    return loss.detach()


def learn_and_edit_through_data(model, index):
    loss = learn(model, index)
    model.blocks[0].extra.shift.data += loss
    return loss


def learn_with_plain_attention(model, index):
    with sdpa_kernel(SDPBackend.MATH):
        return learn_tokens(model, index)


def with_feature_hook(rebinds):
    model, features, feature = Net(), {}, None

    def store(module, inputs, output):
        features["middle"] = output.detach()

    def rebind(module, inputs, output):
        nonlocal feature
        feature = output.detach()

    model.blocks[5].register_forward_hook(rebind if rebinds else store)
    model.feature = lambda: features.get("middle", feature)
    return model


def learn_with_features(model, index):
    loss = (model(batch(index)) - model.feature()).square().mean()
    loss.backward()
    return loss.detach()


def learn_with_a_passing_hook(model, index):
    with model.blocks[5].register_forward_hook(lambda module, inputs, output: output * index):
        return learn(model, index)


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(128))

    def forward(self, x):
        return x + self.shift


class Doubling(nn.Module):
    def forward(self, x):
        return x * (1 + self.training)


ALWAYS_IN_SEQUENCE = {
    "Stash.auxiliary": (lambda: Net(Stash), learn_with(lambda extra: extra.auxiliary)),
    "Collector.losses": (lambda: Net(Collector), learn_with(lambda extra: extra.losses.pop())),
    "Average.mean": (lambda: Net(Average), learn),
    "Shift.shift": (lambda: Net(Shift), learn_and_edit_through_data),
    "sdpa_kernel": (lambda: language_model(num_hidden_layers=2), learn_with_plain_attention),
    "state of a hook": (lambda: with_feature_hook(False), learn_with_features),
    "hook's `feature`": (lambda: with_feature_hook(True), learn_with_features),
    "forward_hooks": (Net, learn_with_a_passing_hook),
    "adapters": (lambda: with_lora(language_model()), learn_beside_the_base(True)),
    "uses the gradients": (Net, learn_and_read_a_gradient),
    "the function": (Net, learn_and_step),
    "backward twice": (Net, lambda model, index: learn(model, index) + learn(model, index + 9)),
    "twice under autocast": (Net, learn_twice_under_autocast),
    "runs twice": (
        lambda: Net(lambda: nn.BatchNorm1d(128), lambda _, block, x: block(block(x))),
        learn,
    ),
}


@pytest.mark.parametrize("cause", ALWAYS_IN_SEQUENCE)
def test_what_calls_would_share_runs_in_sequence_and_says_why_once(open_store, caplog, cause):
    with caplog.at_level(logging.INFO, "swapstore"):
        assert not compare(open_store("768KiB"), *ALWAYS_IN_SEQUENCE[cause])
    (line,) = [message for message in caplog.messages if "in sequence" in message]
    assert cause in line


NOW_AND_THEN = {
    "a growing cache": (lambda: Net(GrowingCache), learn_longer),
    "eval in the first": (lambda: Net(Doubling), learn_in_eval_at(4)),
    "eval in a later one": (lambda: Net(Doubling), learn_in_eval_at(2, 6)),
    "the base under no_grad": (lambda: with_lora(language_model()), learn_beside_the_base(False)),
}


@pytest.mark.parametrize("case", NOW_AND_THEN)
def test_an_occasional_change_gives_the_plain_results_and_turns_go_on(open_store, case):
    assert compare(open_store("768KiB"), *NOW_AND_THEN[case], steps=3)


def test_the_last_call_may_clip_and_step(open_store):
    def function(model, index):
        loss = learn(model, index)
        if index % COUNT == COUNT - 1:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            torch.optim.SGD(model.parameters(), 0.01).step()
        return loss

    assert compare(open_store("512KiB"), Net, function, steps=3)


@pytest.mark.parametrize(
    "surprise",
    [
        lambda model: model.eval(),
        lambda model: model.head.bias.grad.sum(),
        lambda model: model.head.weight.data.mul_(2),
        lambda model: learn(model, 9),
    ],
)
def test_what_cannot_be_made_right_raises(open_store, surprise):
    model = swapstore.offload(Net(), open_store("512KiB"))

    def function(index):
        learn(model, index)
        if index == 2:
            surprise(model)

    with pytest.raises(swapstore.SwapError, match="cannot give the plain loop's results"):
        swapstore.interleave(model, function, range(COUNT))


def test_what_waits_goes_to_the_store(open_store):
    """Activations, the logits that the function holds, and a tied weight's first gradient."""
    settings = {"vocab_size": 2048, "num_hidden_layers": 12, "use_cache": False}
    model = language_model(tie_word_embeddings=True, **settings)
    plain, store = copy.deepcopy(model), open_store("2MiB")
    swapstore.offload(checkpointed(model, False), store)
    storages, most, ids = [], 0, torch.arange(3, 183)[None]

    def note(tensor):
        storages.append(weakref.ref(tensor.untyped_storage()))

    def function(model, index):
        outputs = model(input_ids=ids + index, labels=ids)
        if model is not plain:
            note(outputs.logits)
            product = outputs.logits.grad_fn.next_functions[0][0]
            product.register_hook(lambda sent, _: note(sent[1]))
        outputs.loss.backward()
        return outputs.logits.sum().detach()

    def count(gradient):
        nonlocal most
        most = max(most, sum(s.nbytes() for weak in storages if (s := weak()) is not None))

    model.model.layers[1].register_forward_pre_hook(lambda _, args: note(args[0]))
    model.model.layers[5].mlp.up_proj.weight.register_hook(count)
    sums = swapstore.interleave(model, lambda index: function(model, index), range(COUNT + 1))
    assert sums == [function(plain, index) for index in range(COUNT + 1)]
    assert_same_gradients(model, plain)
    assert len(storages) >= 15 and most < 200 << 10  # one micro-batch's logits are 1.4 MiB


def test_long_inputs_without_checkpointing_run_in_sequence(open_store):
    def function(model, index):
        loss = model(batch(index).repeat(64, 1)).square().mean()
        loss.backward()
        return loss.detach()

    assert not compare(open_store("512KiB"), Net, function)


def fail(*_):
    raise ValueError("in one call")


def interrupt(*_):
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(("trouble", "kind"), [(fail, ValueError), (interrupt, KeyboardInterrupt)])
def test_trouble_reaches_the_caller_and_ends_every_call(open_store, trouble, kind, in_backward):
    model, running = swapstore.offload(Net(), open_store("512KiB")), set()

    def function(index):
        with contextlib.ExitStack() as stack:
            running.add(index)
            stack.callback(running.remove, index)
            outputs = model(batch(index))
            if index == 2:
                outputs.register_hook(trouble) if in_backward else trouble()
            outputs.square().mean().backward()

    with pytest.raises(kind):
        swapstore.interleave(model, function, range(COUNT))
    assert not running
    assert len(turns._idle) == sum("interleave" in t.name for t in threading.enumerate())
    model.zero_grad()
    swapstore.interleave(model, lambda index: learn(model, index), range(COUNT))
    plain = Net()
    for index in range(COUNT):
        learn(plain, index)
    assert_same_gradients(model, plain)


def test_bad_arguments_are_refused():
    with pytest.raises(swapstore.ConfigError, match="a model or an engine"):
        swapstore.interleave(len, len, [])
    with pytest.raises(swapstore.ConfigError, match="function of a batch"):
        swapstore.interleave(Net(), [], len)
    with pytest.raises(swapstore.ConfigError, match="nested"):
        swapstore.interleave(net := Net(), lambda _: swapstore.interleave(net, id, [1]), [1])


def start(folder, model=None, **more):
    settings = {"gradient_accumulation_steps": 3, "swapstore": {"host_memory": "512KiB"}}
    config = nvme_config(folder, gradient_clipping=0.01, **settings | more)
    return swapstore.initialize(model=model or Net(), config=config)[0]


def micro_step(engine, index, backward=None):
    inputs = batch(index, dtype=engine.head.weight.dtype)
    loss = engine(inputs).float().square().mean()
    seen = engine.micro_steps, engine.is_gradient_accumulation_boundary()
    (backward or engine.backward)(loss)
    engine.step()
    return loss.item(), *seen, engine.global_steps


@pytest.mark.parametrize(
    ("settings", "backward"),
    [({}, None), ({"fp16": {"enabled": True, "initial_scale_power": 20}}, None), ({}, "own")],
)
def test_an_engines_batches_may_span_several_updates(tmp_path, settings, backward):
    plain, engine = (start(tmp_path / name, **settings) for name in "ab")
    backward, results = backward and torch.Tensor.backward, []

    def turns_taken():
        for indices in range(4), iter(range(4, 14)):
            function = lambda index: micro_step(engine, index, backward)  # noqa: E731
            results.extend(swapstore.interleave(engine, function, indices))

    def in_a_loop():
        assert results == [micro_step(plain, index, backward) for index in range(14)]

    moved = traffic(engine.store, turns_taken) / traffic(plain.store, in_a_loop)
    assert_same_weights(engine.module, plain.module)
    assert moved < 0.8 or backward


def test_a_script_that_sets_the_boundaries_may_span_several_updates(tmp_path):
    plain, engine = (start(tmp_path / name) for name in "ab")
    results = []

    def function(engine, index):
        engine.set_gradient_accumulation_boundary(index in (3, 8, 11))
        return micro_step(engine, index)

    def turns_taken():
        results.extend(swapstore.interleave(engine, lambda i: function(engine, i), range(12)))

    def in_a_loop():
        assert results == [function(plain, index) for index in range(12)]

    assert traffic(engine.store, turns_taken) < 0.8 * traffic(plain.store, in_a_loop)
    assert_same_weights(engine.module, plain.module)


def test_a_run_with_dropout_resumes_exactly_from_a_save_inside_the_function(tmp_path):
    def function(engine, index):
        result = micro_step(engine, index)
        if index == 5:
            engine.save_checkpoint(tmp_path / "saved")
        return result

    whole = start(tmp_path, Net(lambda: nn.Dropout(0.5)))
    results = swapstore.interleave(whole, lambda index: function(whole, index), range(12))
    resumed = start(tmp_path, Net(lambda: nn.Dropout(0.5)), swapstore={"host_memory": "16MiB"})
    resumed.load_checkpoint(tmp_path / "saved")
    rest = swapstore.interleave(resumed, lambda index: function(resumed, index), range(6, 12))
    assert rest == results[6:]
    assert_same_weights(resumed.module, whole.module)


def test_a_job_that_accumulates_from_disk_is_told_once_what_it_would_save(tmp_path, caplog):
    small, large = start(tmp_path), start(tmp_path, swapstore={"host_memory": "16MiB"})
    with caplog.at_level(logging.INFO, "swapstore"):
        for index in range(6):
            micro_step(small, index), micro_step(large, index)
    (line,) = [message for message in caplog.messages if "Interleaving" in message]
    assert "3 micro-batches" in line and "MiB less a step" in line
