"""What crosses to the device, how often the host waits for it, and what counts as a stall."""

import contextlib
import time
import warnings

import mock_device
import pytest
import torch
from device_twin import Twin
from oracle import assert_same_weights, loss_of, mlp, weight_bytes
from tiers import labelled, tier_of, train, twin_only
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import swapstore
from swapstore.paging.device.transfers import CopyWorkers
from swapstore.store import blocks_of


class Stack(nn.Module):
    def __init__(self, depth=16, width=128):
        super().__init__()
        self.layers = nn.ModuleList(mlp(width, depth=2, seed=seed) for seed in range(depth))
        self.register_buffer("gain", torch.ones(width))

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x * self.gain


def moved(tier):
    """Bytes up and down, once the copies that have been asked for are over."""
    for slot in list(tier._held):
        for transfer in filter(None, (slot.upload, slot.download)):
            transfer.over.wait()
    return torch.tensor([tier.uploads.moved_bytes, tier.downloads.moved_bytes], device="cpu")


@pytest.mark.parametrize("rows", [8, 64])
def test_interleaved_bf16_moves_four_bytes_up_and_two_down(accelerator, open_store, rows):
    model = Stack(48) if rows == 8 else Stack(12, width=512)
    budget = weight_bytes(model.bfloat16()) // 3
    swapstore.offload(model, open_store("128MiB"), accelerator, budget)
    optimizer = swapstore.AdamW(model.parameters(), max_grad_norm=1.0)
    inputs, tier = torch.randn(rows, len(model.gain)).bfloat16(), tier_of(model)
    for _ in range(3):
        before = moved(tier)
        swapstore.interleave(model, lambda x: model(x).float().mean().backward(), [inputs] * 4)
        optimizer.step()
        optimizer.zero_grad()
    up, down = (moved(tier) - before).tolist()
    count = weight_bytes(model) // 2
    waiting = 4 * (len(model.layers) + 2) * inputs.nbytes * (rows > 8)
    assert 2 * count < up <= 4 * count + waiting
    assert 2 * count <= down <= 2 * count + waiting


@pytest.mark.parametrize(
    "make",
    [
        optim.AdamW,
        lambda p, **options: optim.SGD(p, 0.1, momentum=0.9, **options),
        lambda p, **options: optim.RMSprop(p, 1e-3, momentum=0.5, centered=True, **options),
    ],
    ids=["AdamW", "SGD", "RMSprop"],
)
def test_foreach_moves_no_more_than_a_loop(accelerator, open_store, monkeypatch, make):
    def send_and_wait(self, transfer):  # or what is evicted depends on which copies have ended
        send(self, transfer).over.wait()
        return transfer

    costs, send = [], CopyWorkers.send
    monkeypatch.setattr(CopyWorkers, "send", send_and_wait)
    for foreach in (False, True):
        model = swapstore.offload(mlp(depth=12), open_store("8MiB"), accelerator, "512KiB")
        optimizer = make(model.parameters(), foreach=foreach)
        before = moved(tier_of(train(model, optimizer, steps=2)))
        costs.append(int((moved(tier_of(train(model, optimizer, steps=2))) - before).sum()))
    assert costs[1] <= costs[0]
    plain = mlp(depth=12)
    optimizer = make(plain.parameters(), foreach=True)
    assert_same_weights(model, train(train(plain, optimizer, steps=2), optimizer, steps=2))


@contextlib.contextmanager
def counting_waits(device):
    """Gives a function that says how often the host has waited for all of the device's work."""
    if device.type == "mock":
        before = mock_device.waits()
        yield lambda: mock_device.waits() - before
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("called a synchronizing" in str(each.message) for each in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@labelled
@pytest.mark.parametrize("loop", ["plain", "interleaved", "engine", "our clip", "torch's clip"])
def test_the_host_waits_once_a_step(accelerator, open_store, loop):
    model = swapstore.offload(Stack(), open_store("8MiB"), accelerator, "600KiB")
    optimizer = (optim.AdamW if "torch" in loop else swapstore.AdamW)(model.parameters())
    batches = [torch.randn(8, 128)] * 4
    if loop == "engine":
        config = {"gradient_accumulation_steps": 4, "gradient_clipping": 0.01}
        engine = swapstore.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step():
        if loop == "engine":
            swapstore.interleave(
                engine, lambda x: (engine.backward(engine(x).sum()), engine.step()), batches
            )
            return
        run = swapstore.interleave if loop == "interleaved" else lambda _, f, b: list(map(f, b))
        run(model, lambda x: model(x).sum().backward(), batches)
        if "clip" in loop:
            (nn.utils if "torch" in loop else swapstore).clip_grad_norm_(model.parameters(), 0.01)
        with torch.device("cpu"):  # torch 2.11 puts Adam's counters on the default device
            optimizer.step()
        optimizer.zero_grad()

    step(), step()
    with counting_waits(accelerator) as waits:
        step()
        assert waits() == 1


@twin_only
def test_the_update_in_backward_leaves_the_newest_norms_alone(accelerator, open_store, monkeypatch):
    model = swapstore.offload(mlp(width=512, depth=6), open_store("4MiB"), accelerator)
    optimizer = swapstore.AdamW(model.parameters(), update_in_backward=True)
    counts, fetch = [], Twin.fetch
    monkeypatch.setattr(Twin, "fetch", lambda s, *a: counts.append(len(a[0])) or fetch(s, *a))
    loss_of(model, 0, width=512).backward()
    optimizer.step()
    assert counts[:4] == [1] * 4


@twin_only
@pytest.mark.parametrize("is_busy", [False, True])
def test_a_stall_is_time_that_the_device_is_idle(
    accelerator, either_store, open_store, monkeypatch, is_busy
):
    model = swapstore.offload(mlp(depth=6), store := open_store("256KiB"), accelerator, "140KiB")
    monkeypatch.setattr(Twin, "delay", 0.02)
    monkeypatch.setattr(Twin, "busy_until", time.perf_counter() + 1000 * is_busy)
    store.flush()
    before, notes, note = store.stats(), [], tier_of(model)._stalls._note
    monkeypatch.setattr(tier_of(model)._stalls, "_note", lambda s: note(s) or notes.append(s))
    with torch.no_grad():
        loss_of(model, 0)
    after = store.stats()
    assert after.read_bytes > before.read_bytes  # which the copy threads have waited for
    assert after.stall_seconds - before.stall_seconds == pytest.approx(sum(notes), abs=1e-9)
    assert sum(notes) == 0 if is_busy else sum(notes) > 0.01
    assert blocks_of(store).capacity < weight_bytes(model)
