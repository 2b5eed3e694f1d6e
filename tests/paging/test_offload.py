import gc
import logging
import subprocess
import sys

import pytest
import torch
from oracle import (
    assert_same,
    assert_same_gradients,
    assert_same_weights,
    assert_went_to_disk,
    batch,
    final_stats,
    loss_of,
    mlp,
    weight_bytes,
)
from torch import nn

import swapstore
from swapstore import kernels
from swapstore.paging import is_paged
from swapstore.store import blocks_of


@pytest.mark.parametrize("backend", ["auto", "threads"])
@pytest.mark.parametrize("budget", ["64KiB", "200KiB", "1MiB"])
def test_losses_and_gradients_are_identical(open_store, budget, backend):
    store = open_store(budget, io_backend=backend)
    model, plain = swapstore.offload(mlp(), store), mlp()
    for step in range(3):
        losses = loss_of(model, step), loss_of(plain, step)
        assert_same(*losses)
        for loss in losses:
            loss.backward()
    assert all(is_paged(p) and is_paged(p.grad) for p in model.parameters())
    assert_same_gradients(model, plain)
    assert_went_to_disk(store, weight_bytes(plain))
    assert store.stats().resident_bytes <= store.stats().host_memory


def test_parameters_keep_identity_attributes_and_hooks(open_store):
    class Marked(nn.Parameter):
        pass

    model = mlp()
    model[0].bias = Marked(model[0].bias.detach())
    weight, calls = model[0].weight, []
    weight.note = "kept"
    weight.register_hook(lambda gradient: calls.append("before"))
    weight.register_post_accumulate_grad_hook(lambda parameter: calls.append("after"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    store = open_store()
    assert swapstore.offload(model, store) is model
    assert model[0].weight is weight and weight.note == "kept"
    assert isinstance(weight, nn.Parameter) and isinstance(model[0].bias, Marked)

    plain = mlp()
    for network, stepper in (model, optimizer), (plain, torch.optim.SGD(plain.parameters(), 0.1)):
        loss_of(network, 0).backward()
        stepper.step()
    assert calls == ["before", "after"]
    assert_same_weights(model, plain)
    assert_went_to_disk(store)


def test_existing_gradients_are_kept(open_store):
    model, plain = mlp(), mlp()
    for network in model, plain:
        loss_of(network, 0).backward()
    store = open_store()
    swapstore.offload(model, store)
    for network in model, plain:
        loss_of(network, 1).backward()
    assert_same_gradients(model, plain)
    assert_went_to_disk(store)


def test_a_graph_from_before_paging_is_refused(open_store):
    model = nn.Embedding(4, 4)
    loss = model(torch.tensor([1])).sum()
    swapstore.offload(model, open_store())
    with pytest.raises(RuntimeError, match="built before its parameters were paged"):
        loss.backward()


@pytest.mark.parametrize("budget", ["64KiB", "1MiB"])
def test_building_draws_the_same_random_weights(open_store, budget):
    store = open_store(budget)
    with swapstore.building(store):
        model = mlp()
        assert all(map(is_paged, model.parameters()))
    assert not is_paged(nn.Linear(2, 2).weight)
    assert_same_weights(model, mlp())
    assert_went_to_disk(store)


def test_building_sees_later_edits_through_a_shared_tensor(open_store):
    with swapstore.building(open_store()):
        module, values = nn.Module(), torch.zeros(8)
        module.weight = nn.Parameter(values)
        module.other = nn.Linear(2, 2)
        values.fill_(3)
    assert is_paged(module.weight)
    assert module.weight.tolist() == [3] * 8


def test_the_previous_step_drives_prefetching(open_store):
    store = open_store("8MiB")
    model = swapstore.offload(mlp(width=256, depth=64), store)
    optimizer = swapstore.AdamW(model.parameters())

    # Each layer takes as long as the drive needs, so only a wrong forecast can cause a miss.
    def wait(*_):
        final_stats(store)

    for layer in model:
        layer.register_forward_pre_hook(wait)
        layer.register_full_backward_pre_hook(wait)
    for step in range(4):
        before = store.stats()
        model(batch(step, 256).requires_grad_()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    after = store.stats()
    assert after.read_bytes - before.read_bytes > 3 * weight_bytes(model)
    assert after.prefetch_hits - before.prefetch_hits > 64
    assert after.prefetch_misses == before.prefetch_misses


def test_deleting_the_model_empties_the_store(open_store):
    store = open_store()
    model = swapstore.offload(mlp(), store)
    optimizer = swapstore.AdamW(model.parameters())
    loss_of(model, 0).backward()
    optimizer.step()
    store.flush()
    assert store.stats().stored_bytes == 4 * weight_bytes(model)
    del model, optimizer
    gc.collect()
    assert store.stats().stored_bytes == store.stats().disk_bytes == 0


def test_a_model_keeps_its_store_open(tmp_path):
    model = swapstore.offload(mlp(), swapstore.Store(tmp_path, "1MiB"))
    gc.collect()
    assert_same(loss_of(model, 0), loss_of(mlp(), 0))


def test_a_closed_store_is_an_error(open_store):
    store = open_store()
    model = swapstore.offload(mlp(), store)
    store.close()
    with pytest.raises(swapstore.StorageError, match="closed"):
        loss_of(model, 0)


def test_ram_only(open_store):
    store = open_store("16MiB", nvme_path=None)
    model, plain = swapstore.offload(mlp(), store), mlp()
    for network in model, plain:
        optimizer = swapstore.AdamW(network.parameters())
        for step in range(3):
            loss_of(network, step).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, plain)


def test_ram_only_that_is_too_small_fails_at_the_step_and_loses_nothing(open_store):
    model = swapstore.offload(mlp(), open_store("5MiB", nvme_path=None))
    loss_of(model, 0).backward()
    with pytest.raises(swapstore.BudgetError, match="nvme_path"):
        swapstore.AdamW(model.parameters()).step()
    assert_same_weights(model, mlp())


def test_an_operation_too_large_for_the_pool_names_the_tensor_and_a_budget(open_store):
    def convolve(budget):
        torch.manual_seed(0)
        model = nn.ModuleDict({"big": nn.Conv2d(256, 256, 3)})
        return swapstore.offload(model, open_store(budget))["big"](torch.ones(1, 256, 3, 3))

    with pytest.raises(swapstore.BudgetError, match=r"big\.weight") as caught:
        convolve("1MiB")
    assert convolve(str(caught.value).split()[-1].rstrip(".")).shape == (1, 256, 1, 1)


def test_one_summary_says_what_is_paged_and_how(open_store, tmp_path, caplog):
    caplog.set_level(logging.INFO, "swapstore")
    store = open_store(io_backend="threads")
    caplog.clear()
    with swapstore.building(store):
        model = mlp()
    swapstore.offload(model, store)
    (line,) = caplog.messages
    for part in "402,432 parameters", str(tmp_path), "1 MiB", "threads", kernels.LEVELS[-1]:
        assert part in line


def test_the_summary_shows_without_any_logging_set_up(tmp_path):
    code = (
        "import sys, swapstore as s, torch; s.offload(torch.nn.Linear(2, 2), s.Store(sys.argv[1]))"
    )
    run = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert run.returncode == 0
    assert "paging 6 parameters" in run.stderr


def test_a_torch_optimizers_state_is_paged_without_importing_ours(tmp_path):
    code = """if True:
        import sys, swapstore, torch
        layer = swapstore.offload(torch.nn.Linear(2, 2), swapstore.Store(sys.argv[1]))
        optimizer = torch.optim.Adagrad(layer.parameters())  # makes its state here
        optimizer.step()
        assert type(optimizer.state[layer.weight]["sum"]) is type(layer.weight)
    """
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 0


def test_importing_swapstore_does_not_import_torch():
    code = "import sys, swapstore; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_stalls_show_in_the_profiler_and_the_counters(open_store):
    store = open_store()
    model = swapstore.offload(mlp(), store)
    optimizer = swapstore.AdamW(model.parameters())
    with torch.profiler.profile() as profile:
        loss_of(model, 0).backward()
        optimizer.step()
        store.flush()
    assert "swapstore::stall" in {event.name for event in profile.events()}
    stats = store.stats()
    assert min(stats.stall_seconds, stats.update_seconds, stats.disk_busy_seconds) > 0
    assert_went_to_disk(store)


def test_small_tensors_share_requests_and_train_exactly(open_store):
    store = open_store("4MiB")
    model, plain = swapstore.offload(mlp(32, 500), store), mlp(32, 500)
    for network in model, plain:
        optimizer = swapstore.AdamW(network.parameters(), max_grad_norm=1.0)
        for step in range(3):
            before = store.stats().requests
            batches = batch(step, 32)
            sum(layer(batches).square().sum() for layer in network).backward()
            optimizer.step()
            optimizer.zero_grad()
            assert store.stats().requests - before < len(list(model.parameters())) / 2
    assert_same_weights(model, plain)
    assert_went_to_disk(store, weight_bytes(model))


def test_casts_of_ever_new_slices_do_not_pile_up(open_store):
    store = open_store("512KiB")
    paged, plain = swapstore.offload(mlp(depth=12), store), mlp(depth=12)

    def loss_at(model, length):
        hidden = torch.ones(length, 4)
        with torch.autocast("cpu", torch.bfloat16):
            for layer in model[::3]:
                hidden = layer.weight[:length, :length] @ hidden
        return hidden.float().sum()

    for length in range(80, 128):
        losses = [loss_at(model, length) for model in (paged, plain)]
        assert torch.equal(*losses)
        losses[0].backward()
        store.flush()
    # The weights, their gradients, and casts of at most a weight's size each.
    assert sum(block.nbytes for block in blocks_of(store)._blocks) < 3.1 * weight_bytes(plain)
    assert_went_to_disk(store)
