"""The config's `state_bits` and `update_in_backward`, on each kind of optimizer."""

import functools
import logging
import re
from types import SimpleNamespace

import pytest
import torch
from configs import ADAMW, nvme_config
from engine.test_training import ROUNDING, train, train_plain
from oracle import assert_same_weights, assert_went_to_disk, final_stats, mlp
from torch import optim

import swapstore
from swapstore.paging import is_paged
from swapstore.sizes import format_size

SGD = {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}
BF16 = {"bf16": {"enabled": True}}
EARLY = {"update_in_backward": True}


def start(folder, keys, given=None, model=None, **config):
    config = nvme_config(folder, swapstore={"host_memory": "1MiB"} | keys, **config)
    return swapstore.initialize(model=model or mlp(), optimizer=given, config=config)[0]


def section(kind, **params):
    return {"optimizer": {"type": kind, "params": params}}


def like_bitsandbytes(module, bits):
    """What we read of its optimizers, which the tests do not install."""

    def __init__(self, params):
        optim.Optimizer.__init__(self, params, ADAMW | {"betas": (0.9, 0.999)})
        self.args = SimpleNamespace(optim_bits=bits, max_unorm=0.0)
        self.mng = SimpleNamespace(pid2config={}, module_weight_config_triple=[])

    members = {"__init__": __init__, "__module__": f"bitsandbytes.optim.{module}"}
    return type(f"Theirs{bits}", (optim.Optimizer,), members)


@pytest.mark.parametrize(
    ("given", "config", "ours", "options"),
    [
        (None, {}, swapstore.AdamW, ADAMW),
        (None, section("SGD", **SGD), swapstore.SGD, SGD),
        (None, section("LION"), swapstore.Lion, {"lr": 1e-3, "betas": (0.9, 0.999)}),
        (optim.Adam, {}, swapstore.Adam, {}),
        (swapstore.Lion, {}, swapstore.Lion, {}),
        (like_bitsandbytes("adam", 8), {}, swapstore.AdamW, ADAMW),
    ],
)
def test_state_bits_reaches_the_optimizer(tmp_path, given, config, ours, options):
    engine, plain = start(tmp_path, {"state_bits": 8}, given, **config), mlp()
    train(engine, range(3))
    train_plain(plain, ours(plain.parameters(), state_bits=8, **options), range(3))
    assert type(engine.optimizer) is ours
    state = engine.optimizer.state[engine.module[0].weight]
    assert {value.dtype for value in state.values() if value.dim()} == {torch.uint8, torch.int16}
    assert_same_weights(engine.module, plain)
    assert_went_to_disk(engine.store)


def test_sgd_stays_torchs_without_a_key_and_moves_with_its_momentum(tmp_path):
    for keys in ({}, {"update_in_backward": False}):
        assert type(start(tmp_path, keys, **section("SGD", **SGD)).optimizer) is optim.SGD
    model, plain = mlp(), mlp()
    train_plain(model, optimizer := optim.SGD(model.parameters(), **SGD), range(1))
    train(start(tmp_path, {"state_bits": 32}, optimizer, model), range(1, 3))
    train_plain(plain, optim.SGD(plain.parameters(), **SGD), range(3))
    assert type(optimizer) is swapstore.SGD
    assert_same_weights(model, plain, **ROUNDING)


@pytest.mark.parametrize(("before", "after"), [({}, EARLY), (EARLY, {})])
def test_sgd_resumes_when_a_key_changes_whose_it_is(tmp_path, before, after):
    first, second = (start(tmp_path, keys, **section("SGD", **SGD)) for keys in (before, after))
    train(first, range(1))
    first.save_checkpoint(tmp_path / "saved")
    second.load_checkpoint(tmp_path / "saved")
    train(second, range(1, 3))
    train_plain(plain := mlp(), optim.SGD(plain.parameters(), **SGD), range(3))
    assert_same_weights(second.module, plain, **ROUNDING)


def test_what_the_config_does_not_mention_stays(tmp_path):
    own = functools.partial(swapstore.AdamW, state_bits=8)
    for keys in ({}, EARLY, {"state_bits": 8}):
        optimizer = start(tmp_path, keys, own).optimizer
        assert (optimizer.state_bits, optimizer.update_in_backward) == (8, keys == EARLY)
    own = functools.partial(swapstore.AdamW, **EARLY)
    optimizer = start(tmp_path, {"state_bits": 16}, own).optimizer
    assert (optimizer.state_bits, optimizer.update_in_backward) == (16, True)
    for other in (optim.RMSprop, like_bitsandbytes("adamw", 8)):
        assert type(start(tmp_path, {}, other).optimizer) is other
    assert type(start(tmp_path, {"state_bits": 32}, optim.RMSprop).optimizer) is optim.RMSprop


class Derived(optim.AdamW):
    pass


@pytest.mark.parametrize(
    ("keys", "given", "config", "words"),
    [
        ({"state_bits": 8}, optim.RMSprop, {}, "RMSprop.*swapstore.state_bits"),
        (EARLY, None, section("Adagrad"), "Adagrad.*swapstore.update_in_backward"),
        (EARLY, Derived, {}, "Derived.*subclasses"),
        (EARLY, functools.partial(optim.Adam, capturable=True), {}, "capturable"),
        (EARLY, like_bitsandbytes("lamb", 8), {}, "bitsandbytes.optim.lamb.Theirs8"),
        ({"state_bits": 16}, like_bitsandbytes("adamw", 8), {}, "16-bit.*8 bits"),
        ({"state_bits": 32}, functools.partial(swapstore.Adam, state_bits=8), {}, "32-bit.*8 bits"),
        ({"update_in_backward": False}, functools.partial(swapstore.Adam, **EARLY), {}, "is false"),
        (EARLY, functools.partial(swapstore.Adam, max_grad_norm=2), {}, "max_grad_norm"),
        (EARLY, None, {"gradient_clipping": None}, r'1.0, its default.*"gradient_clipping": 0'),
        (EARLY, None, {"fp16": {"enabled": True}}, "fp16's loss scale.*bf16"),
        ({}, functools.partial(swapstore.Adam, **EARLY), {"gradient_clipping": 2}, "clipping .2"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, keys, given, config, words):
    with pytest.raises(swapstore.ConfigError, match=words):
        start(tmp_path, keys, given, **config)


def test_clipping_is_refused_before_the_model_is_paged(tmp_path):
    model = mlp()
    with pytest.raises(swapstore.ConfigError, match="gradient_clipping"):
        start(tmp_path, EARLY, model=model, gradient_clipping=0.5)
    assert not any(map(is_paged, model.parameters()))


STATES = {"bf16_optimizer_states": True, "bf16_master_weights_and_grads": True}


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"bf16": STATES | {"enabled": True}}, "bf16.bf16_optimizer_states"),
        ({"bf16": STATES}, None),
        (BF16 | section("Adam", fp32_optimizer_states=False), "fp32_optimizer_states"),
        (section("Adam", fp32_optimizer_states=False), None),
    ],
)
def test_deepspeeds_keys_choose_16_bits_for_16_bit_weights(tmp_path, caplog, config, key):
    caplog.set_level(logging.INFO, "swapstore")
    engine = start(tmp_path, {}, **config)
    dtype = torch.bfloat16 if key else torch.float32
    train(engine, range(1), dtype)
    state = engine.optimizer.state[engine.module[0].weight]
    assert state["exp_avg_sq"].dtype == dtype and ("master_remainder" in state) == bool(key)
    assert caplog.text.count(f"{key or ''} chooses state_bits=16") == bool(key)


@pytest.mark.parametrize(
    ("keys", "accumulation", "expected"),
    [
        ({}, 1, ["7.125", "16.25"]),
        (EARLY, 1, ["5.125", "12.25"]),
        (EARLY, 2, ["7.125", "20.25", "12.25"]),
    ],
)
def test_the_summary_counts_what_is_stored(tmp_path, caplog, keys, accumulation, expected):
    caplog.set_level(logging.INFO, "swapstore")
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(16)))
    config = BF16 | {"gradient_accumulation_steps": accumulation}
    engine = start(tmp_path, {"state_bits": 8} | keys, model=model, **config)
    train(engine, range(accumulation), torch.bfloat16)
    engine.backward(engine(torch.ones(128, dtype=torch.bfloat16)).sum())
    (line,) = [line for line in caplog.messages if "state_bits" in line]
    assert f"take up to {format_size(final_stats(engine.store).stored_bytes)} " in line
    assert re.findall(r"([\d.]+) bytes each", line) == expected
