"""The swap file is damaged, or the drive fails, in the middle of training."""

import io
import os
import re

import pytest
import torch
from faults.training import Job
from store.raw import evict_everything

import swapstore
from swapstore import CorruptionError, StorageError
from swapstore.store import blocks_of


class Swapped:
    """The first page of a paged tensor, as it lies in the swap file."""

    def __init__(self, tensor):
        blocks, block = tensor._storage.blocks, tensor._storage.block
        evict_everything(blocks)
        self.path = f"/proc/self/fd/{blocks.drives.files[0].fd}"
        self.offset = block.segment.places[0] + block.offset
        self.size = min(block.nbytes, blocks.geometry.page_size)

    def read(self):
        with open(self.path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), self.size, self.offset)

    def write(self, data):
        with open(self.path, "r+b", buffering=0) as file:
            os.pwrite(file.fileno(), data, self.offset)


def flip(job, victim, other):
    page = Swapped(victim)
    data = bytearray(page.read())
    data[7] ^= 1
    page.write(data)


def misplace(job, victim, other):
    Swapped(victim).write(Swapped(other).read())


def make_stale(job, victim, other):
    older = Swapped(victim).read()
    job.train(job.steps + 1)
    Swapped(victim).write(older)


@pytest.mark.parametrize("damage", [flip, misplace, make_stale])
@pytest.mark.parametrize(
    ("recipe", "name"),
    [("fp32", "0.weight"), ("fp32", "exp_avg of 0.weight"), ("torch", "0.weight")],
)
def test_wrong_bytes_name_the_tensor_and_the_drive(open_store, tmp_path, damage, recipe, name):
    store = open_store()
    job = Job(store, recipe).train(1)
    damage(job, job.tensors()[name], job.tensors()[name.replace("0.", "2.")])
    for _ in range(2):
        with pytest.raises(CorruptionError, match=f"mismatch in {name},.*{tmp_path}"):
            job.train(job.steps + 2)
    job.check_losses()
    assert store.stats().checksum_errors


def test_a_small_tensor_is_named_among_those_that_share_its_request(open_store):
    model = torch.nn.ParameterList(torch.ones(16384) for _ in range(4))
    swapstore.offload(model, open_store("32MiB"))
    flip(None, model[3], None)
    assert model[3]._storage.block.segment is model[0]._storage.block.segment
    with pytest.raises(CorruptionError, match="mismatch in 3, 0, 1 and 1 more"):
        model[3].sum()


def test_writes_that_the_drive_drops_are_noticed(open_store, disk):
    job = Job(open_store()).train(1)
    disk.behave(lose_writes=100)
    with pytest.raises(CorruptionError):
        job.train()
    job.check_losses()


@pytest.mark.parametrize("fault", ["truncated", "fail_reads", "fail_writes"])
def test_a_broken_drive_raises_and_the_store_still_closes(open_store, disk, tmp_path, fault):
    store = open_store()
    job = Job(store).train(1)
    (file,) = blocks_of(store).drives.files
    if fault == "truncated":
        evict_everything(blocks_of(store))
        os.ftruncate(file.fd, 0)
    else:
        disk.behave(**{fault: 100})
    cause = "truncated" if fault == "truncated" else "Input/output error"
    with pytest.raises(StorageError, match=f"{re.escape(str(tmp_path))}.*{cause}"):
        job.train()
    job.check_losses()
    store.close()
    assert file.fd == -1
    with pytest.raises(StorageError, match="closed"):
        job.backward()


@pytest.mark.parametrize("recipe", ["fp32", "bf16"])
def test_a_failed_update_is_raised_at_the_next_access_and_cannot_be_saved(
    open_store, tmp_path, recipe
):
    store = open_store()
    job = Job(store, recipe).train(1)
    job.backward()
    flip(job, job.tensors()["exp_avg_sq of 4.weight"], None)
    job.step()
    for use in (
        job.model[4].weight.sum,
        store.flush,
        lambda: torch.save(job.model.state_dict(), io.BytesIO()),
        lambda: torch.save(job.optimizer.state_dict(), io.BytesIO()),
        lambda: swapstore.save_checkpoint(tmp_path / "saved", job.model, job.optimizer),
        job.optimizer.step,
        job.backward,
    ):
        with pytest.raises(CorruptionError, match=r"are lost.* exp_avg_sq of 4\.weight"):
            use()
    assert not (tmp_path / "saved").exists()


def test_loading_saved_state_repairs_what_a_failed_update_lost(open_store):
    store = open_store()
    job = Job(store).train(1)
    torch.save((job.model.state_dict(), job.optimizer.state_dict()), saved := io.BytesIO())
    job.backward()
    flip(job, job.tensors()["exp_avg of 4.weight"], None)
    job.step()
    with pytest.raises(CorruptionError):
        store.flush()
    saved.seek(0)
    weights, state = torch.load(saved)
    job.model.load_state_dict(weights)
    job.optimizer.load_state_dict(state)
    job.steps = 1
    job.train().check()
    store.flush()


@pytest.mark.parametrize("recipe", ["fp32", "bf16"])
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_step_on_bad_gradients_touches_no_state(open_store, recipe, bad):
    job = Job(open_store(), recipe).train(1)
    job.backward()
    job.model[3].bias.grad[5] = bad
    with pytest.warns(RuntimeWarning, match="Skipping"):
        job.optimizer.step()
    job.check()
    job.train(2).check()


@pytest.mark.parametrize("recipe", ["fp32", "bf16"])
def test_a_load_recovers_from_an_update_on_a_damaged_slab(open_store, tmp_path, recipe):
    job = Job(open_store("512KiB"), recipe).train(1)
    swapstore.save_checkpoint(tmp_path / "saved", job.model, job.optimizer)
    job.backward()
    flip(job, job.optimizer.state[job.model[0].bias]["exp_avg"], None)
    job.optimizer.step()
    with pytest.raises(CorruptionError):
        job.backward()
    swapstore.load_checkpoint(tmp_path / "saved", job.model, job.optimizer)
    job.train().check()
