"""Checkpoints of compact state, and of SGD and Lion."""

import functools
import json
from pathlib import Path

import pytest
import torch
from compact_runs import RULES, Weights, assert_same_run, awkward, decoded, repeats, stored, train
from compact_state import master_of
from memory import growth_mib
from oracle import assert_same, assert_went_to_disk
from runs import assert_same_state
from safetensors.torch import load_file

import swapstore
from swapstore.checkpoint import manifest
from swapstore.paging import is_paged, layouts

FIXTURE = Path(__file__).parent / "version2"
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


def started(make_optimizer, dtype=FP32, store=None, seed=0, **options):
    model = awkward(dtype, seed)
    if store:
        swapstore.offload(model, store)
    return model, make_optimizer(model.parameters(), lr=1e-3, **options)


def saved(path, run, steps=2, **options):
    swapstore.save_checkpoint(path, *train(*run, range(steps)), **options)
    return run


def loaded(path, run):
    swapstore.load_checkpoint(path, *run)
    return run


@pytest.mark.parametrize(
    ("rule", "dtype", "bits"),
    [
        *(("AdamW", BF16, 8), ("momentum", FP16, 8), ("Lion", FP32, 16)),
        *repeats(("AMSGrad", FP32, 8), ("AdamW", FP16, 16), ("SGD", BF16, 8), ("Lion", BF16, 8)),
    ],
)
def test_resuming_is_exact_at_any_budget(anywhere, open_store, path, rule, dtype, bits):
    start = functools.partial(started, RULES[rule], dtype, state_bits=bits)
    store = open_store("384KiB")
    run = saved(path, start(store), compress=dtype == FP16)
    used = train(*start(open_store("2MiB"), seed=1), [5])  # its state is overwritten in place
    others = [loaded(path, other) for other in (used, start(store, seed=1), start(seed=1))]
    train(*run, [2])
    for other in others:
        assert_same_run(train(*other, [2]), run)
    assert_went_to_disk(store)


def test_the_files_hold_the_compact_form(path):
    saved(path, started(swapstore.AdamW, BF16, state_bits=8), steps=1)
    tensors = load_file(path / "optimizer.safetensors")
    forms = {name: (tensor.dtype, *tensor.shape) for name, tensor in tensors.items()}
    expected = {
        "blocks.exp_avg_codes": (torch.uint8, 701, 256),
        "blocks.exp_avg_sq_scales": (torch.int16, 701, 8),
        "blocks.master_remainder": (torch.int8, 701, 256),
        "kernel.exp_avg_scales": (torch.int16, 17, 9),
        "odd.exp_avg_scales": (torch.int16, 3200),
        "last.exp_avg": (BF16, 9, 64, 3, 3),
        "last.master_remainder": (torch.int16, 9, 64, 3, 3),
        "small.exp_avg": (FP32, 5, 7),
    }
    assert {name: forms[name] for name in expected} == expected
    assert "blocks.exp_avg" not in forms


def version_of(path):
    return json.loads((path / "manifest.json").read_text())["version"]


@pytest.mark.parametrize("bits", [32, 16, 8])
@pytest.mark.parametrize(("rule", "dtype"), [("AdamW", FP32), ("momentum", FP16), ("SGD", BF16)])
def test_only_8_bit_state_needs_version_2(path, rule, dtype, bits):
    model = Weights({"weight": (64, 96)}, dtype)
    _, optimizer = saved(path, (model, RULES[rule](model.parameters(), state_bits=bits)))
    assert version_of(path) == (2 if bits == 8 else 1)
    swapstore.save_checkpoint(path, model, extra=optimizer.state_dict())
    assert version_of(path) == (2 if bits == 8 else 1)


def test_the_way_back_to_version_1(path, monkeypatch):
    def start(bits):
        model = Weights({"weight": (64, 96)}, BF16)
        return model, swapstore.AdamW(model.parameters(), state_bits=bits)

    saved(path, start(8))
    with monkeypatch.context() as older, pytest.raises(swapstore.ConfigError, match="Upgrade"):
        older.setattr(manifest, "VERSION", 1)
        loaded(path, start(32))
    run = saved(path, loaded(path, start(32)), steps=0)
    assert version_of(path) == 2  # the master is still short
    saved(path, run, steps=1)
    assert version_of(path) == 1


@pytest.mark.parametrize(
    ("before", "after", "dtype"),
    [
        *((32, 8, FP16), (8, 16, BF16)),
        *repeats((32, 16, FP32), (16, 8, BF16), (16, 32, BF16), (8, 32, FP16)),
    ],
)
def test_loading_into_another_width(anywhere, open_store, path, monkeypatch, before, after, dtype):
    monkeypatch.setattr(layouts, "TILE_BYTES", 64 << 10)
    expected = decoded(*saved(path, started(RULES["AMSGrad"], dtype, state_bits=before)))
    store = open_store("512KiB")
    start = functools.partial(started, RULES["AMSGrad"], dtype, seed=1, state_bits=after)
    paged, unpaged = loaded(path, start(store)), loaded(path, start())
    state = paged[1].state[paged[0].odd]
    assert all(is_paged(value) for value in state.values() if value.dim())
    assert state["exp_avg_codes" if after == 8 else "exp_avg"].itemsize == after // 8
    for name, value in decoded(*paged).items():
        was_narrower = before < after and (value.numel() >= 4096 or after == 32)
        is_exact = was_narrower or name.endswith("master")
        error = 0 if is_exact else {16: 0.004, 8: 0.06}[after]
        assert (value - expected[name]).norm() <= error * expected[name].norm(), name
    assert_same_run(train(*paged, [2]), train(*unpaged, [2]))
    assert_went_to_disk(store)


def test_each_group_keeps_its_own_width(path):
    def start(first, second):
        model = Weights()
        groups = [{"params": [model.blocks]} | first, {"params": [model.odd]} | second]
        return model, swapstore.AdamW(groups, state_bits=16)

    expected = decoded(*saved(path, start({"state_bits": 8}, {})))
    model, optimizer = loaded(path, start({}, {"state_bits": 32}))
    assert_same_state(decoded(model, optimizer), expected)
    train(model, optimizer, [2])
    assert [optimizer.state[p]["exp_avg"].dtype for p in (model.blocks, model.odd)] == [BF16, FP32]


class Subclass(torch.optim.AdamW):
    pass


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (RULES["AMSGrad"], torch.optim.Adam),
        (swapstore.AdamW, Subclass),
        (RULES["momentum"], torch.optim.SGD),
    ],
)
def test_torchs_optimizers_continue_from_it(open_store, path, ours, theirs, bits):
    expected = decoded(*saved(path, started(ours, state_bits=bits)))
    store = open_store("512KiB")
    run = loaded(path, started(theirs, store=store, seed=1))
    assert_same_state(decoded(*run), expected)
    assert {value.dtype for value in stored(*run).values()} == {FP32}
    reference = decoded(*train(*loaded(path, started(ours, seed=1)), [2]))
    torch.testing.assert_close(decoded(*train(*run, [2])), reference, rtol=1e-5, atol=1e-6)
    assert_went_to_disk(store)


@pytest.mark.parametrize("theirs", [torch.optim.AdamW, torch.optim.SGD])
def test_torchs_optimizers_take_it_for_16_bit_weights(path, theirs):
    ours = swapstore.AdamW if theirs is torch.optim.AdamW else RULES["momentum"]
    expected = decoded(*saved(path, started(ours, BF16, state_bits=8)))
    run = loaded(path, started(theirs, BF16, seed=1))
    name = "exp_avg" if theirs is torch.optim.AdamW else "momentum_buffer"
    assert_same(run[1].state[run[0].odd][name], expected[f"odd.{name}"].bfloat16())
    train(*run, [2])


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9, "dampening": 0.5}, {"momentum": 0.5, "nesterov": True}]
)
def test_our_sgd_continues_from_torchs(open_store, path, options, steps):
    theirs = saved(path, started(torch.optim.SGD, weight_decay=0.1, **options), steps)
    ours = loaded(path, started(swapstore.SGD, store=(store := open_store("512KiB")), seed=1))
    direct = started(swapstore.SGD, seed=1)
    for own, other in zip(direct, theirs, strict=True):
        own.load_state_dict(other.state_dict())
    expected = decoded(*train(*theirs, [2, 3]))
    for run in (ours, direct):
        torch.testing.assert_close(decoded(*train(*run, [2, 3])), expected, rtol=1e-5, atol=1e-6)
    assert_went_to_disk(store)


def test_our_sgd_takes_a_sparse_buffer(path):
    model, optimizer = train(*started(torch.optim.SGD, momentum=0.9), [0])
    buffer = optimizer.state[model.odd]["momentum_buffer"]
    optimizer.state[model.odd]["momentum_buffer"] = buffer.to_sparse()
    swapstore.save_checkpoint(path, model, optimizer)
    model, optimizer = loaded(path, started(swapstore.SGD))
    assert_same(optimizer.state[model.odd]["momentum_buffer"], buffer)


class OurSubclass(swapstore.AdamW):
    pass


DAMAGE = {
    "no scales": ("exp_avg_scales", None),
    "no codes": ("exp_avg_sq_codes", None),
    "few scales": ("exp_avg_scales", lambda scales: scales[:1]),
    "flat scales": ("exp_avg_scales", lambda scales: scales.flatten()),
    "narrow scales": ("exp_avg_sq_scales", lambda scales: scales.to(torch.uint8)),
    "a number for scales": ("exp_avg_scales", lambda _: 3),
    "cast codes": ("exp_avg_codes", lambda codes: codes.float()),
    "few codes": ("exp_avg_codes", lambda codes: codes[1:]),
    "values too": ("exp_avg", lambda _: torch.zeros(64, 96)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_state_is_refused_before_anything_changes(path, damage):
    def start(make_optimizer, seed=1):
        model = Weights({"weight": (64, 96)}, seed=seed)
        return train(model, make_optimizer(model.parameters()), [seed])

    at_8_bits = functools.partial(swapstore.AdamW, state_bits=8)
    model, optimizer = start(at_8_bits, seed=0)
    (name, change), state = DAMAGE[damage], optimizer.state[model.weight]
    value = state.pop(name, None)
    if change:
        state[name] = change(value)
    swapstore.save_checkpoint(path, model, optimizer)
    for make_optimizer in (at_8_bits, swapstore.AdamW, OurSubclass, torch.optim.AdamW, Subclass):
        before = stored(*(run := start(make_optimizer)))
        with pytest.raises(swapstore.CorruptionError, match=name):
            loaded(path, run)
        if isinstance(run[1], swapstore.AdamW):
            with pytest.raises(ValueError, match=name):
                run[1].load_state_dict(optimizer.state_dict())
        assert_same_state(stored(*run), before)
    if damage != "a number for scales":
        optimizer.state_bits = 32  # so that a step has to decode it
        with pytest.raises((ValueError, RuntimeError), match=name):
            optimizer.step()


def test_state_of_no_parameter_is_kept(path):
    model, optimizer = started(swapstore.Lion, state_bits=8)
    optimizer.state["seen"] = torch.ones(2)
    saved(path, (model, optimizer), steps=1)
    assert_same(loaded(path, started(swapstore.Lion))[1].state["seen"], torch.ones(2))


def test_another_optimizers_names_mean_nothing_to_us(path):
    model = Weights({"weight": (64, 96)})
    state = {"exp_avg_codes": torch.ones(64, 96, dtype=torch.uint8), "step": 1}
    theirs, other = (torch.optim.Optimizer(model.parameters(), {}) for _ in range(2))
    theirs.state[model.weight] = state
    swapstore.save_checkpoint(path, model, theirs)
    assert_same_state(loaded(path, (model, other))[1].state[model.weight], state)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_an_export_has_the_24_bit_masters(anywhere, open_store, path, dtype):
    store = open_store("512KiB")
    model, optimizer = train(*started(swapstore.AdamW, dtype, store, state_bits=8), range(2))
    expected = master_of(model.blocks, optimizer.state[model.blocks])
    assert (expected != expected.to(dtype)).float().mean() > 0.9
    with torch.no_grad():
        model.blocks[:9] = expected[:9] = 3
    swapstore.export_weights(path, model, optimizer, dtype=FP32)
    assert_same(load_file(path / "model.safetensors")["blocks"], expected)
    assert_went_to_disk(store)


@pytest.mark.repeat
def test_conversions_stream(tmp_path):
    setup = """
        store = swapstore.Store(folder + "/swap", "32MiB")
        with swapstore.building(store):
            model = nn.Linear(8191, 6144, bias=False, dtype=torch.bfloat16)
        model.weight.grad = torch.ones_like(model.weight)
        optimizer = swapstore.Lion(model.parameters(), state_bits=8)
        optimizer.step()
        swapstore.save_checkpoint(folder + "/saved", model, optimizer)
    """
    measured = """
        for bits in (32, 8):
            optimizer = swapstore.Lion(model.parameters(), state_bits=bits)
            swapstore.load_checkpoint(folder + "/saved", model, optimizer)
            optimizer.step()
            swapstore.save_checkpoint(folder + "/saved", model, optimizer)
    """
    assert growth_mib(tmp_path, setup, measured) < 128  # the moment takes 192 MiB in fp32


def fixture_run(seed=0):
    """Do not change it: `version2/` has its checkpoint after three steps."""
    model = torch.nn.ModuleDict()
    for name, shape, dtype in [("a", (2, 2048), BF16), ("b", (4099,), FP16), ("c", (40,), BF16)]:
        model[name] = Weights({"weight": shape}, dtype, seed)
    model.forward = lambda step: sum(part(step) for part in model.values())
    a, b, c = model.parameters()
    groups = [{"params": [a, b], "state_bits": 8}, {"params": [c], "state_bits": 16}]
    return model, swapstore.AdamW(groups, betas=(0.75, 0.9375))


def test_a_checkpoint_of_version_2_keeps_its_meaning(tmp_path):
    assert version_of(FIXTURE / "checkpoint") == 2
    model, optimizer = loaded(FIXTURE / "checkpoint", fixture_run(seed=1))
    expected = load_file(FIXTURE / "decoded.safetensors")
    assert_same_state(decoded(model, optimizer), expected)

    wide = swapstore.AdamW([{"params": group["params"]} for group in optimizer.param_groups])
    swapstore.load_checkpoint(FIXTURE / "checkpoint", model, wide)
    swapstore.export_weights(tmp_path, model, wide, dtype=FP32)
    masters = load_file(tmp_path / "model.safetensors")
    for name, parameter in model.named_parameters():
        assert_same(masters[name], expected[f"{name}.master"])
        for moment in ("exp_avg", "exp_avg_sq"):
            assert_same(wide.state[parameter][moment], expected[f"{name}.{moment}"])


def test_training_still_gives_the_stored_bits():
    """Otherwise a run that resumes in a later version would not continue bit for bit."""
    expected = loaded(FIXTURE / "checkpoint", fixture_run(seed=1))
    assert_same_run(train(*fixture_run(), range(3)), expected)
