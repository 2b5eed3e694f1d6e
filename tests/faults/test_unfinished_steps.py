"""An optimizer step that is cut short has changed some tensors and not others."""

import pytest
import torch
from faults.training import Job
from store.raw import files_limited_to

import swapstore
from swapstore import StorageError, SwapError
from swapstore.store import blocks_of


def check_refused_until_loaded(job, tmp_path):
    with pytest.raises(SwapError, match="cut short"):
        swapstore.save_checkpoint(tmp_path / "saved", job.model, job.optimizer)
    swapstore.load_checkpoint(tmp_path / "saved", job.model, job.optimizer)
    swapstore.save_checkpoint(tmp_path / "saved", job.model, job.optimizer)
    job.train().check()


def test_a_full_disk_in_a_torch_optimizers_step(open_store, tmp_path):
    store = open_store("512KiB")
    job = Job(store, "torch")
    swapstore.save_checkpoint(tmp_path / "saved", job.model, job.optimizer)
    job.backward()
    with files_limited_to(blocks_of(store).drives.files[0].size), pytest.raises(StorageError):
        job.step()
    check_refused_until_loaded(job, tmp_path)


def test_ctrl_c_between_queueing_updates_and_counting_the_step(open_store, tmp_path, monkeypatch):
    def interrupt(tensors):
        raise KeyboardInterrupt

    job = Job(open_store()).train(1)
    swapstore.save_checkpoint(tmp_path / "saved", job.model, job.optimizer)
    job.backward()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.autograd.graph, "increment_version", interrupt)
        job.step()
    check_refused_until_loaded(job, tmp_path)


def test_a_step_that_was_refused_whole_can_be_saved(open_store, tmp_path):
    store = open_store("512KiB")
    job = Job(store)
    job.backward()
    with files_limited_to(blocks_of(store).drives.files[0].size), pytest.raises(StorageError):
        job.step()
    swapstore.save_checkpoint(tmp_path / "saved", job.model, job.optimizer)
    resumed = Job(open_store())
    swapstore.load_checkpoint(tmp_path / "saved", resumed.model, resumed.optimizer)
    resumed.train().check()


@pytest.mark.parametrize("kind", [swapstore.AdamW, torch.optim.AdamW, torch.optim.LBFGS])
def test_a_closure_that_fails_before_any_change_does_not_block_saving(open_store, tmp_path, kind):
    def closure():
        job.backward()
        raise ValueError("a bad batch")

    job = Job(open_store())
    job.optimizer = kind(job.model.parameters())
    with pytest.raises(ValueError, match="a bad batch"):
        job.optimizer.step(closure)
    swapstore.save_checkpoint(tmp_path / "saved", job.model, job.optimizer)
    resumed = Job()
    resumed.model[0].weight.data.zero_()
    swapstore.load_checkpoint(tmp_path / "saved", resumed.model)
    resumed.check()


def test_a_closure_that_fails_after_a_change_does(open_store, tmp_path):
    def closure():
        job.backward()
        return losses.pop()

    job, losses = Job(open_store()), [torch.tensor(1.0)]
    job.optimizer = torch.optim.LBFGS(job.model.parameters())
    with pytest.raises(IndexError):
        job.optimizer.step(closure)
    with pytest.raises(SwapError, match="cut short"):
        swapstore.save_checkpoint(tmp_path / "saved", job.model, job.optimizer)
