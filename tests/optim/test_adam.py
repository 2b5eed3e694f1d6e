import copy
import io

import pytest
import torch
from oracle import (
    assert_same,
    assert_same_gradients,
    assert_same_weights,
    assert_went_to_disk,
    loss_of,
    mlp,
    weight_bytes,
)

import swapstore
from swapstore.store import blocks_of

ROUNDING = {"rtol": 1e-5, "atol": 1e-6}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def set_gradients(step, *models, scale=1.0):
    """The same gradients for all, so that only the optimizers can differ."""
    generator = torch.Generator().manual_seed(step)
    for parameters in zip(*(model.parameters() for model in models), strict=True):
        values = (torch.randn(parameters[0].shape, generator=generator) * scale).to(
            parameters[0].dtype
        )
        for parameter in parameters:
            (parameter * values.to(parameter.dtype)).sum().backward()


def step_all(*optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def train(model, optimizer, steps, dtype=torch.float32):
    losses = []
    for step in steps:
        loss = loss_of(model, step, dtype=dtype)
        loss.backward()
        step_all(optimizer)
        losses.append(loss.item())
    return losses


def grouped(model):
    return [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "lr": 3e-3, "amsgrad": True},
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_groups_schedule_and_clipping_match_torch_on_masters(open_store, dtype, name):
    store = open_store("512KiB")
    model = swapstore.offload(mlp().to(dtype), store)
    masters = mlp().to(dtype).float()
    ours = getattr(swapstore, name)(grouped(model), lr=1e-2, eps=1e-5, max_grad_norm=1.0)
    theirs = getattr(torch.optim, name)(grouped(masters), lr=1e-2, eps=1e-5)
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(o, 6) for o in (ours, theirs)]
    for step in range(5):
        set_gradients(step, model, masters)
        # In fp64, because Adam magnifies the rounding of torch's own fp32 norm.
        norm = torch.nn.utils.get_total_norm([p.grad.double() for p in masters.parameters()])
        torch.nn.utils.clip_grads_with_norm_(masters.parameters(), 1.0, norm)
        step_all(ours, theirs)
        assert ours.grad_norm == pytest.approx(norm.item(), rel=1e-7)
        for schedule in schedules:
            schedule.step()
    for parameter, master in zip(model.parameters(), masters.parameters(), strict=True):
        half_an_ulp = torch.finfo(dtype).eps / 2
        assert_same(parameter.float(), master, rtol=half_an_ulp + 1e-5, atol=2e-6)
        assert_same(ours.state[parameter]["exp_avg"], theirs.state[master]["exp_avg"], **ROUNDING)
    assert_went_to_disk(store, 5 * weight_bytes(model))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("budget", ["64KiB", "300KiB", "2MiB", "64MiB"])
def test_results_do_not_depend_on_the_budget(open_store, dtype, budget):
    plain = mlp(depth=10).to(dtype)
    expected = train(plain, swapstore.AdamW(plain.parameters(), max_grad_norm=0.1), range(4), dtype)
    store = open_store(budget)
    model = swapstore.offload(mlp(depth=10).to(dtype), store)
    optimizer = swapstore.AdamW(model.parameters(), max_grad_norm=0.1)
    assert train(model, optimizer, range(4), dtype) == expected
    assert_same_weights(model, plain)
    if budget == "64MiB":
        assert store.stats().written_bytes == store.stats().read_bytes == 0
    else:
        assert_went_to_disk(store)


def test_step_returns_before_the_updates_have_run(open_store):
    store = open_store()
    model = swapstore.offload(mlp(), store)
    optimizer = swapstore.AdamW(model.parameters())
    train(model, optimizer, range(3))
    written = store.stats().written_bytes
    store.flush()
    assert store.stats().written_bytes - written > 2 * weight_bytes(model)


def test_the_deferral_cannot_be_observed(open_store):
    store = open_store()
    model, plain = swapstore.offload(mlp(), store), mlp()
    ours = swapstore.AdamW(model.parameters(), max_grad_norm=1.0)
    theirs = torch.optim.AdamW(plain.parameters())
    for step in range(4):
        set_gradients(step, model, plain)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        ours.step()
        theirs.step()
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["lr"] *= 2
        if step % 2:
            assert_same_gradients(model, plain, **ROUNDING)
        for optimizer in (ours, theirs):
            optimizer.zero_grad(set_to_none=False)
    last, reference = model[-3].weight, plain[-3].weight
    assert not last.grad.any()
    assert_same(ours.state[last]["exp_avg_sq"], theirs.state[reference]["exp_avg_sq"], **ROUNDING)
    assert_same_weights(model, plain, **ROUNDING)
    assert_went_to_disk(store)


def test_two_steps_on_the_same_gradients(open_store):
    store = open_store()
    model, plain = swapstore.offload(mlp(), store), mlp()
    set_gradients(0, model, plain)
    for optimizer in swapstore.Adam(model.parameters()), torch.optim.Adam(plain.parameters()):
        optimizer.step()
        optimizer.step()
    assert_same_weights(model, plain, **ROUNDING)
    assert_went_to_disk(store)


def test_a_step_invalidates_an_older_graph(open_store):
    model = swapstore.offload(mlp(), open_store())
    optimizer = swapstore.AdamW(model.parameters())
    loss = loss_of(model, 0)
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_parameter_without_a_gradient_is_left_alone(open_store):
    model = swapstore.offload(mlp(), open_store())
    optimizer = swapstore.AdamW(model.parameters())
    train(model[:-3], optimizer, range(2))
    assert model[-3].weight not in optimizer.state
    assert_same(model[-3].weight, mlp()[-3].weight)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_non_finite_gradient_skips_the_step(open_store, bad):
    store = open_store()
    model, plain = swapstore.offload(mlp(), store), mlp()
    ours, theirs = swapstore.AdamW(model.parameters()), swapstore.AdamW(plain.parameters())
    train(model, ours, [0])
    loss_of(model, 9).backward()
    model[3].weight.grad[5, 5] = bad
    with pytest.warns(RuntimeWarning, match="Skipping") as caught:
        step_all(ours)
    assert caught[0].filename == __file__
    train(model, ours, [1])
    train(plain, theirs, [0, 1])
    assert ours.skipped_steps == 1
    assert_same_weights(model, plain)
    assert_went_to_disk(store)


def test_clipping_moves_no_bytes_and_readers_honour_it(open_store):
    store = open_store()
    model, plain = swapstore.offload(mlp(), store), mlp()
    set_gradients(0, model, plain)
    set_gradients(1, model, plain)
    store.flush()
    before = store.stats()
    norms = [swapstore.clip_grad_norm_(model.parameters(), limit) for limit in (2.0, 0.5)]
    after = store.stats()
    assert after.written_bytes == before.written_bytes
    # Prefetching may go on meanwhile, but by no more than the pool holds.
    assert after.read_bytes - before.read_bytes < after.host_memory / 4
    for norm, limit in zip(norms, (2.0, 0.5), strict=True):
        assert_same(norm, torch.nn.utils.clip_grad_norm_(plain.parameters(), limit), **ROUNDING)
    assert_same_gradients(model, plain, **ROUNDING)
    assert_went_to_disk(store)


def test_an_edit_that_moves_no_version_counter_changes_the_norm(open_store):
    model = swapstore.offload(mlp(), open_store())
    set_gradients(0, model)
    norm = swapstore.clip_grad_norm_(model.parameters(), 1e9)
    for parameter in model.parameters():
        parameter.grad.data.div_(4)
    assert swapstore.clip_grad_norm_(model.parameters(), 1e9) == norm / 4


@pytest.mark.parametrize("paged", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_edits_reset_the_master_only_where_bits_changed(open_store, dtype, paged):
    store = open_store("256KiB")
    model = torch.nn.Linear(256, 256, bias=False, dtype=dtype)
    torch.nn.init.ones_(model.weight)
    if paged:
        swapstore.offload(model, store)
    optimizer = swapstore.Adam(model.parameters(), lr=1e-4)
    for step in range(100):
        model.weight.sum().backward()
        step_all(optimizer)
        model.weight.data.clamp_(-2, 2)
        if step == 89:
            model.weight.data[0] = 0
    # Each update is far below the format's resolution at 1, so only the master can add them up.
    assert_same(model.weight[1:], torch.full((255, 256), 0.99, dtype=dtype))
    assert_same(model.weight[0], torch.full((256,), -1e-3, dtype=dtype))
    if paged:
        assert_went_to_disk(store)


@pytest.mark.parametrize("dtype", DTYPES)
def test_state_dict_resumes_bit_for_bit(open_store, dtype):
    store = open_store("512KiB")
    model = swapstore.offload(mlp().to(dtype), store)
    optimizer = swapstore.AdamW(model.parameters())
    train(model, optimizer, range(2), dtype)
    model[0].weight.data[0] = 0
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    expected = train(model, optimizer, range(2, 4), dtype)

    file.seek(0)
    weights, state = torch.load(file)
    resumed = swapstore.offload(mlp(seed=1).to(dtype), store)
    resumed_optimizer = swapstore.AdamW(resumed.parameters(), lr=5.0)
    resumed.load_state_dict(weights)
    resumed_optimizer.load_state_dict(state)
    assert resumed_optimizer.state[resumed[0].weight]["exp_avg"].dtype == torch.float32
    assert train(resumed, resumed_optimizer, range(2, 4), dtype) == expected
    assert_same_weights(resumed, swapstore.materialize(model))
    assert_went_to_disk(store)


def test_state_dicts_go_to_torch_and_back(open_store):
    store = open_store()
    model, plain = swapstore.offload(mlp(), store), mlp()
    ours, theirs = swapstore.AdamW(model.parameters()), torch.optim.AdamW(plain.parameters())
    for step in range(4):
        set_gradients(step, model, plain)
        step_all(ours, theirs)
        our_state, their_state = copy.deepcopy((ours.state_dict(), theirs.state_dict()))
        assert our_state["param_groups"] == their_state["param_groups"]
        assert our_state["state"][0].keys() == their_state["state"][0].keys()
        ours.load_state_dict(their_state)
        theirs.load_state_dict(our_state)
    assert_same_weights(model, plain, **ROUNDING)
    assert_went_to_disk(store)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_dtypes(open_store, dtype):
    store = open_store("256KiB")
    torch.manual_seed(0)
    plain = torch.nn.Sequential(*(torch.nn.Linear(64, 64, dtype=dtype) for _ in range(12)))
    model = swapstore.offload(copy.deepcopy(plain), store)
    for network, kind in (model, swapstore.AdamW), (plain, torch.optim.AdamW):
        optimizer = kind(network.parameters(), amsgrad=True)
        for _ in range(3):
            network(torch.ones(2, 64, dtype=dtype)).abs().sum().backward()
            step_all(optimizer)
    assert_same_weights(model, plain, **ROUNDING)
    assert_went_to_disk(store)


@pytest.mark.parametrize(
    "options", [{"max_grad_norm": -1}, {"capturable": True}, {"lr": -1}, {"betas": (1.0, 0.5)}]
)
def test_bad_arguments_are_named(options):
    name = {"lr": "learning rate", "betas": "beta"}.get(*[next(iter(options))] * 2)
    with pytest.raises(ValueError, match=name):
        swapstore.AdamW(mlp(depth=1).parameters(), **options)


def trained_in_bf16(store):
    model = swapstore.offload(mlp(depth=8).bfloat16(), store)
    optimizer = swapstore.AdamW(model.parameters(), lr=1e-5)
    train(model, optimizer, range(3), torch.bfloat16)
    return model, optimizer


def test_a_loaded_remainder_beside_a_pruned_weight_makes_no_nan(open_store):
    store = open_store("200KiB")
    model, optimizer = trained_in_bf16(store)
    state = copy.deepcopy(optimizer.state_dict())
    model[0].weight.data.zero_()
    optimizer = swapstore.AdamW(model.parameters())
    optimizer.load_state_dict(state)
    train(model, optimizer, [3], torch.bfloat16)
    assert model[0].weight.abs().max() < 1e-4
    assert_went_to_disk(store)


def test_bf16_resumes_exactly_when_the_optimizer_is_loaded_first(open_store):
    store = open_store("200KiB")
    model, optimizer = trained_in_bf16(store)
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    resumed = swapstore.offload(mlp(depth=8, seed=1).bfloat16(), store)
    resumed_optimizer = swapstore.AdamW(resumed.parameters())
    resumed_optimizer.load_state_dict(state)
    resumed.load_state_dict(weights)
    for pair in (model, optimizer), (resumed, resumed_optimizer):
        train(*pair, range(3, 6), torch.bfloat16)
    assert_same_weights(resumed, swapstore.materialize(model))
    assert_went_to_disk(store)


def test_saving_while_other_weights_are_swapped_in_changes_nothing(open_store):
    store = open_store("200KiB")
    (model, optimizer), (twin, twin_optimizer) = trained_in_bf16(store), trained_in_bf16(store)
    weights = copy.deepcopy(model.state_dict())
    model.load_state_dict(mlp(depth=8, seed=1).state_dict())
    optimizer.state_dict()
    model.load_state_dict(weights)
    for pair in (model, optimizer), (twin, twin_optimizer):
        train(*pair, range(3, 6), torch.bfloat16)
    assert_same_weights(model, swapstore.materialize(twin))
    assert_went_to_disk(store)


def test_a_norm_that_overflowed_is_taken_again_after_scaling(open_store):
    model = swapstore.offload(mlp(depth=1), open_store())
    set_gradients(0, model, scale=1e22)
    for parameter in model.parameters():
        parameter.grad.mul_(torch.tensor(1e-22))
    norm = swapstore.clip_grad_norm_(model.parameters(), 1e9)
    assert_same(norm, torch.nn.utils.get_total_norm(p.grad for p in model.parameters()), **ROUNDING)


def test_the_norm_is_right_after_applying_a_clip_has_failed(open_store, monkeypatch):
    def refuse(*arguments):
        raise swapstore.StorageError("The drive is full.")

    model, plain = swapstore.offload(mlp(depth=1), store := open_store()), mlp(depth=1)
    set_gradients(0, model, plain)
    swapstore.clip_grad_norm_(model.parameters(), 0.5)
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
    with monkeypatch.context() as patch, pytest.raises(swapstore.StorageError, match="full"):
        patch.setattr(type(blocks_of(store)), "write", refuse)
        next(model.parameters()).grad.sum()
    norm = swapstore.clip_grad_norm_(model.parameters(), 1e9)
    assert_same(norm, torch.nn.utils.get_total_norm(p.grad for p in plain.parameters()), **ROUNDING)
    assert_same_gradients(model, plain, **ROUNDING)
