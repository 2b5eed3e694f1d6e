"""Compact state, SGD and Lion on paged tensors give the bits that they give on ordinary ones."""

import copy
import pickle

import pytest
import torch
from compact_runs import RULES, Weights, assert_same_run, awkward, repeats, stored, train
from compact_state import master_of, plain
from kernel_runs import DTYPES, PAIRS
from oracle import assert_same, assert_went_to_disk, final_stats

import swapstore
from swapstore.optim import base
from swapstore.paging import is_paged, layouts


def started(model, rule="AdamW", bits=8, store=None, grad_dtype=None):
    if store:
        swapstore.offload(model, store)
    for parameter in model.parameters() if grad_dtype else ():
        parameter.grad_dtype = grad_dtype
    return model, RULES[rule](model.parameters(), lr=1e-3, state_bits=bits)


def assert_paging_changes_nothing(store, make, rule, bits, grad_dtype=None):
    runs = [train(*started(make(), rule, bits, s, grad_dtype), range(3)) for s in (store, None)]
    assert_same_run(*runs)
    assert_went_to_disk(store, 100_000)
    state = [value for own in runs[0][1].state.values() for value in own.values()]
    assert all(is_paged(value) for value in state if value.dim() and value.numel())


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize(("dtype", "grad_dtype"), [PAIRS[-1], *repeats(*PAIRS[:-1])])
def test_every_format(anywhere, open_store, dtype, grad_dtype, bits):
    store = open_store("512KiB")
    assert_paging_changes_nothing(store, lambda: awkward(dtype), "AMSGrad", bits, grad_dtype)


@pytest.mark.parametrize("bits", [8, *repeats(16, 32)])
@pytest.mark.parametrize("rule", ["SGD", "momentum", "Lion"])
def test_every_rule(anywhere, open_store, rule, bits):
    assert_paging_changes_nothing(open_store("384KiB"), lambda: awkward(torch.bfloat16), rule, bits)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("dtype", [DTYPES[1], *repeats(DTYPES[0], DTYPES[2])])
def test_immediate_updates_in_many_tiles(open_store, monkeypatch, dtype, bits):
    monkeypatch.setattr(base, "can_defer", lambda *_: False)
    monkeypatch.setattr(layouts, "TILE_BYTES", 32 << 10)
    assert_paging_changes_nothing(open_store("512KiB"), lambda: awkward(dtype), "AdamW", bits)


@pytest.mark.parametrize("bits", [8, *repeats(16)])
def test_a_tensor_far_larger_than_the_pool(either_store, open_store, bits):
    def make():
        return Weights({"large": (2203, 1021)}, torch.bfloat16)

    assert_paging_changes_nothing(open_store("1MiB"), make, "AdamW", bits)


@pytest.mark.parametrize("bits", [16, 8])
def test_weights_that_share_memory(open_store, bits):
    def make():
        model = Weights({"whole": (900, 333)}, torch.bfloat16)
        model.part = torch.nn.Parameter(model.whole.detach()[7:500])
        return model

    assert_paging_changes_nothing(open_store("512KiB"), make, "AdamW", bits)


@pytest.mark.parametrize(
    ("rule", "dtype", "bits", "state_bytes"),
    [
        ("AdamW", torch.float32, 16, 4),
        ("AdamW", torch.float32, 8, 2.125),
        ("AdamW", torch.bfloat16, 16, 6),
        ("AdamW", torch.bfloat16, 8, 3.125),
        ("AdamW", torch.float16, 8, 3.125),
        ("momentum", torch.float32, 8, 1.0625),
        ("Lion", torch.bfloat16, 8, 2.0625),
    ],
)
def test_the_disk_sees_only_the_compact_bytes(open_store, rule, dtype, bits, state_bytes):
    store, shapes = open_store("1MiB"), {f"w{number}": (512, 512) for number in range(8)}
    run = train(*started(Weights(shapes, dtype), rule, bits, store), range(1))
    store.flush()
    before = final_stats(store).written_bytes
    train(*run, range(1, 3))
    store.flush()
    written = (final_stats(store).written_bytes - before) / (2 * 8 * 512 * 512)
    # The weight is written, and so may its gradient be.
    assert state_bytes + dtype.itemsize - 0.5 < written < state_bytes + 2 * dtype.itemsize + 0.1


@pytest.mark.parametrize(
    ("rule", "dtype", "bits"),
    [
        ("momentum", torch.bfloat16, 8),
        *repeats(("AMSGrad", torch.float16, 8), ("Lion", torch.bfloat16, 16)),
    ],
)
def test_copies_continue_alike(open_store, rule, dtype, bits):
    store = open_store("512KiB")
    run = train(*started(awkward(dtype), rule, bits, store), range(2))
    copies = [copy.deepcopy(run), pickle.loads(pickle.dumps(run))]
    for place in (store, None):
        copies.append(other := started(awkward(dtype, seed=1), rule, bits, place))
        other[1].load_state_dict(run[1].state_dict())  # before its weights, which is no edit
        other[0].load_state_dict(run[0].state_dict())
    train(*run, range(2, 4))
    for other in copies:
        assert_same_run(train(*other, range(2, 4)), run)
    assert_went_to_disk(store)


@pytest.mark.parametrize("dtype", [DTYPES[1], *repeats(DTYPES[2])])
def test_changing_the_width_or_the_layout_between_steps(open_store, dtype):
    def run(store):
        model, optimizer = started(awkward(dtype), "AMSGrad", 32, store)
        for step, bits in enumerate([32, 8, 16, 8, 32, 8]):
            optimizer.param_groups[0]["state_bits"] = bits
            train(model, optimizer, [step])
        for layout in (torch.channels_last, torch.contiguous_format):
            optimizer.zero_grad()
            model.kernel.data = model.kernel.data.contiguous(memory_format=layout)
            train(model, optimizer, [7])
        assert "exp_avg_codes" in optimizer.state[model.kernel]
        return model, optimizer

    assert_same_run(run(store := open_store("512KiB")), run(None))
    assert_went_to_disk(store)


@pytest.mark.parametrize("name", ["exp_avg_scales", "master_remainder"])
def test_state_in_another_order_than_its_weight_is_still_updated(open_store, name):
    def run(store):
        model, optimizer = train(*started(Weights(dtype=torch.bfloat16), store=store), [0])
        state = optimizer.state[model.blocks]
        state[name] = state[name].view(-1, 701).t().copy_(plain(state[name]))
        return train(model, optimizer, [1, 2])

    expected = train(*started(Weights(dtype=torch.bfloat16)), range(3))
    assert_same_run(run(None), expected)
    assert_same_run(run(store := open_store("512KiB")), expected)
    assert_went_to_disk(store)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_an_edit_wins_over_its_remainder_and_only_there(open_store, dtype, paged):
    store = open_store("384KiB") if paged else None
    model, optimizer = train(*started(Weights(dtype=dtype), store=store), range(2))
    weight, state = model.blocks, optimizer.state[model.blocks]
    expected = master_of(weight, state)
    assert (expected != plain(weight)).float().mean() > 0.9
    with torch.no_grad():
        weight.clamp_(-100, 100)
        weight[50:100] = expected[50:100] = -2
        weight[:50] = expected[:50] = 3
    assert_same(master_of(weight, optimizer.state_dict()["state"][0]), expected)
    optimizer.param_groups[0]["lr"] = 0
    train(model, optimizer, [2])
    assert_same(master_of(weight, state), expected)
    assert stored(model, optimizer)["blocks.master_remainder"].dtype == torch.int8
    if store:
        assert_went_to_disk(store)
