import copy
import gc
import threading

import pytest
import torch
from device_twin import Twin
from oracle import (
    assert_same,
    assert_same_gradients,
    assert_same_weights,
    assert_went_to_disk,
    loss_of,
    mlp,
    weight_bytes,
)
from runs import Run, assert_same_state
from tiers import labelled, sgd, tier_of, train, twin_only
from torch import nn

import swapstore
from swapstore.log import warn_once
from swapstore.paging import device
from swapstore.paging.device import pinning
from swapstore.paging.device.sums import LateSums
from swapstore.paging.device.tier import Tier
from swapstore.paging.device.transfers import CopyWorkers
from swapstore.paging.ops import operands
from swapstore.store import blocks_of


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("budget", ["192KiB", "64MiB"])
def test_adams_new_weights_replace_those_on_the_device(accelerator, open_store, dtype, budget):
    store = open_store("512KiB")
    model, plain = swapstore.offload(mlp().to(dtype), store, accelerator, budget), mlp().to(dtype)
    for each in (model, plain):
        train(each, swapstore.AdamW(each.parameters()), accumulate=2)
    assert_same_weights(model, plain)
    assert_same_gradients(model, plain)
    assert_went_to_disk(store)
    assert tier_of(model).uploads.moved_bytes >= 3 * weight_bytes(model)


def test_clipping_uses_the_cards_norms_and_fetches_them_once(accelerator, open_store, monkeypatch):
    model, plain = swapstore.offload(mlp(), open_store(), accelerator, "16MiB"), mlp()
    fetches, fetch = [], LateSums.fetch
    monkeypatch.setattr(LateSums, "fetch", lambda *a: fetches.append(fetch(*a)))
    loss = loss_of(model, 0)
    waits, wait = [], Tier._await_download

    def noting(self, slot):
        waits.extend(filter(None, [slot.download]))
        return wait(self, slot)

    monkeypatch.setattr(Tier, "_await_download", noting)
    loss.backward()
    assert (fetches, waits) == ([], [])
    norm = swapstore.clip_grad_norm_(model.parameters(), 0.1)
    assert (len(fetches), waits) == (1, [])
    loss_of(plain, 0).backward()
    assert_same(norm, nn.utils.clip_grad_norm_(plain.parameters(), 0.1), rtol=1e-5)
    assert_same_gradients(model, plain, rtol=1e-5)


def test_weights_that_fit_stay_on_the_device(accelerator, open_store):
    model = swapstore.offload(mlp(), open_store("256KiB"), accelerator, "2MiB").requires_grad_(
        False
    )
    for step in range(4):
        assert_same(loss_of(model, step), loss_of(mlp(), step))
    tier_of(model).uploads.close()
    assert tier_of(model).uploads.moved_bytes == weight_bytes(model)


@twin_only
def test_the_budget_holds_and_copies_are_asked_for_ahead(accelerator, open_store, monkeypatch):
    model = swapstore.offload(mlp(), open_store("512KiB"), accelerator, "400KiB")
    optimizer, tier = swapstore.AdamW(model.parameters()), tier_of(model)
    train(model, optimizer)
    uploads, admit = [], Tier._admit

    def noting(self, storage, fetch):
        uploads.extend([storage.slot.pins] * fetch)
        admit(self, storage, fetch)

    monkeypatch.setattr(Tier, "_admit", noting)
    train(model, optimizer)
    assert tier._backend.peak <= 400 << 10
    assert len(uploads) > 3 * 96
    assert sum(map(bool, uploads)) < len(uploads) / 10  # those that an operation had to ask for


WAITS = {
    "for an upload": (Tier, "_await_upload", lambda self, upload: None),
    "for a copy, before its lease ends": (CopyWorkers, "_wait_for_copy", lambda self, copied: None),
    "for a download": (Tier, "sync_block", lambda self, storage: self.write_back(storage)),
    "for the kernels, before a copy": (Twin, "record", lambda self: Twin.long_ago),
}


@twin_only
@pytest.mark.parametrize("wait", [None, *WAITS])
def test_removing_a_wait_gives_wrong_numbers(accelerator, open_store, monkeypatch, wait):
    monkeypatch.setattr(Twin, "delay", 0.004)
    model = swapstore.offload(mlp(depth=3), open_store("256KiB"), accelerator, "140KiB")
    monkeypatch.setattr(Twin, "long_ago", tier_of(model)._backend.record(), raising=False)
    if wait:
        monkeypatch.setattr(*WAITS[wait])
    try:
        pairs = zip(sgd(model).parameters(), sgd(mlp(depth=3)).parameters(), strict=True)
        assert all(torch.equal(*pair) for pair in pairs) == (wait is None)
    except swapstore.CorruptionError:  # the late copy landed between a checksum and its write
        assert wait == "for a copy, before its lease ends"


@twin_only
def test_the_default_budget_and_the_summary(accelerator, open_store, monkeypatch, caplog):
    monkeypatch.setattr(device, "Tier", Tier)
    with caplog.at_level("INFO", "swapstore"):
        swapstore.offload(mlp(), open_store(), accelerator)
    assert f"up to 256 KiB on {accelerator} until the first step" in caplog.text


@twin_only
def test_a_pool_that_cannot_be_registered_still_works(accelerator, open_store, monkeypatch, caplog):
    monkeypatch.setattr(Twin, "register", lambda *_: False)
    warn_once.cache_clear()
    model = swapstore.offload(mlp(depth=3), open_store(), accelerator)
    assert_same_weights(sgd(model), sgd(mlp(depth=3)))
    assert "could not be pinned" in caplog.text


def test_the_pool_is_registered_in_chunks_as_it_fills(accelerator, open_store, monkeypatch):
    monkeypatch.setattr(pinning, "CHUNK", 48 << 10)  # so every weight spans two
    model = swapstore.offload(mlp(depth=6), open_store("1GiB", None), accelerator, "200KiB")
    sizes, backend = [], tier_of(model)._backend
    register = backend.register
    monkeypatch.setattr(backend, "register", lambda at, n: sizes.append(n) or register(at, n))
    assert_same_weights(sgd(model), sgd(mlp(depth=6)))
    assert weight_bytes(model) < sum(sizes) < 8 * weight_bytes(model)


@labelled
def test_other_copies_to_the_device_never_touch_a_pinned_pool(accelerator, open_store, monkeypatch):
    monkeypatch.setattr(pinning, "CHUNK", 48 << 10)
    store = open_store()
    sgd(swapstore.offload(mlp(), store, accelerator))
    with torch.device("cpu"):
        host, plain = swapstore.offload(mlp(depth=1), store)[0].weight, mlp(depth=1)[0].weight
    blocks, run_on = blocks_of(store), operands.run_on

    def checked(call, paged, reals):
        if not all(tensor.is_cpu for tensor in call.tensors()):
            assert not any(0 <= r.data_ptr() - blocks.address < blocks.capacity for r in reals)
        return run_on(call, paged, reals)

    monkeypatch.setattr(operands, "run_on", checked)
    with torch.no_grad():
        assert_same(host.to(accelerator, non_blocking=True), plain.to(accelerator))
        values = torch.empty(3, 128, 128)
        torch._foreach_copy_([values], [host], non_blocking=True)
        assert_same(values.cpu(), plain.expand(3, -1, -1))
        torch._foreach_copy_([host], [values[0] * 2], non_blocking=True)
        assert_same(host, plain * 2)


def test_closing_gives_everything_back(accelerator, open_store):
    store = open_store()
    model = swapstore.offload(mlp(), store, accelerator, "16MiB")
    loss_of(model, 0).backward()
    tier = tier_of(model)
    store.close()
    assert (tier.held_bytes, getattr(tier._backend, "registered", {})) == (0, {})
    assert not [thread for thread in threading.enumerate() if thread.name == "swapstore-copy"]
    with pytest.raises(swapstore.StorageError, match="closed"):
        loss_of(model, 0)


def test_a_deleted_model_leaves_the_device(accelerator, open_store):
    store = open_store()
    model = sgd(swapstore.offload(mlp(depth=3), store, accelerator, "16MiB"))
    tier = tier_of(model)
    tier.uploads.close(), tier.downloads.close()
    del model
    gc.collect()
    tier.prefetch([])
    assert (tier.held_bytes, store.stats().stored_bytes) == (0, 0)


def test_a_failed_copy_raises_and_loses_nothing(accelerator, open_store, monkeypatch):
    store = open_store()
    model, plain = swapstore.offload(mlp(), store, accelerator, "300KiB"), mlp()
    with torch.no_grad():
        model[0].weight.add_(1), plain[0].weight.add_(1)

    def full(*arguments):
        raise swapstore.StorageError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(blocks_of(store), "lease", full)
        for use in (model[0].weight.tolist, lambda: loss_of(model, 0)):
            with pytest.raises(swapstore.StorageError, match="the disk is full"):
                use()
    assert_same_weights(sgd(model), sgd(plain))


def test_threads_share_a_tier(accelerator, open_store):
    store = open_store("512KiB")
    models = [
        swapstore.offload(mlp(depth=6, seed=s), store, accelerator, "300KiB") for s in range(3)
    ]

    def work(model):
        with accelerator:
            sgd(model)

    threads = [threading.Thread(target=work, args=(model,)) for model in models]
    for thread in threads:
        thread.start()
    for seed, (thread, model) in enumerate(zip(threads, models, strict=True)):
        thread.join()
        assert_same_weights(model, sgd(mlp(depth=6, seed=seed)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("optimizer", [swapstore.AdamW, torch.optim.AdamW])
def test_a_checkpoint_resumes_exactly(accelerator, open_store, tmp_path, dtype, optimizer):
    run = Run(open_store("512KiB"), dtype, optimizer).train(2).save(tmp_path / "saved")
    expected = run.train(2).state()
    assert_same_state(run.load(tmp_path / "saved").train(2).state(), expected)
    for store in (open_store(), None):
        fresh = Run(store, dtype, optimizer, seed=1).load(tmp_path / "saved")
        assert_same_state(fresh.train(2).state(), expected)


@labelled
def test_moving_a_model_moves_no_bytes(accelerator, open_store):
    with torch.device("cpu"):
        store, plain = open_store(), mlp().append(nn.BatchNorm1d(128))
        model = swapstore.offload(copy.deepcopy(plain), store)
        optimizers = [swapstore.AdamW(each.parameters()) for each in (model, plain)]
        train(model, optimizers[0]), train(plain, optimizers[1])
    store.flush()
    before, parameters = store.stats(), list(model.parameters())
    model.to(accelerator), plain.to(accelerator)
    after = store.stats()
    assert (after.requests, after.stored_bytes) == (before.requests, before.stored_bytes)
    assert tier_of(model).uploads.moved_bytes == 0
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    tensors = [*parameters, *(p.grad for p in parameters), *model.buffers()]
    assert {tensor.device for tensor in tensors} == {accelerator}
    assert repr(model[1].bias) == repr(plain[1].bias)
    train(model, optimizers[0]), train(plain, optimizers[1])
    assert_same_weights(model.cpu(), plain.cpu())


@labelled
def test_a_state_dict_taken_before_the_move_keeps_its_values(accelerator, open_store):
    with torch.device("cpu"):
        model, expected = swapstore.offload(mlp(depth=3), open_store()), mlp(depth=3).state_dict()
    earlier = model.state_dict()
    earlier_weight = earlier["3.weight"]
    model.to(accelerator)
    earlier_weight.zero_(), expected["3.weight"].zero_()
    assert model[3].weight.any()
    sgd(model)
    assert_same_state(dict(earlier), dict(expected))


@labelled
def test_building_initialises_as_on_the_cpu_and_then_moves(accelerator, open_store):
    with torch.device("cpu"):
        with swapstore.building(open_store(), device=accelerator.type, device_memory="1MiB"):
            model = mlp().append(nn.BatchNorm1d(128))
        plain = mlp().append(nn.BatchNorm1d(128)).to(accelerator)
    assert tier_of(model).budget == 1 << 20
    assert_same_weights(sgd(model), sgd(plain))
    assert_same_weights(swapstore.materialize(model), plain)
    with pytest.raises(RuntimeError, match="same device"):
        swapstore.offload(model, open_store())(torch.ones(2, 128, device="cpu"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "is not a device"),
        ({"device": "meta"}, "is not supported"),
        ({"device": "cuda:99"}, "cannot be used"),
        ({"device_memory": "1GiB"}, "needs a GPU"),
    ],
)
def test_bad_devices_are_refused_before_anything_is_paged(open_store, options, message):
    model = mlp(depth=1)
    with pytest.raises(swapstore.ConfigError, match=message):
        swapstore.offload(model, open_store(), **options)
    assert type(model[0].weight) is nn.Parameter
