"""The drive fills up in the middle of training."""

import io

import pytest
import torch
from faults.training import Job, build, unpaged
from oracle import assert_same, weight_bytes
from store.books import check_books
from store.raw import KIB, files_limited_to

from swapstore import StorageError
from swapstore.store import blocks_of

WEIGHTS = weight_bytes(build())


def fill_up(store):
    """Leaves the swap file the size that it has."""
    return files_limited_to(blocks_of(store).drives.files[0].size)


def check_weights_can_be_saved(job):
    torch.save(job.model.state_dict(), saved := io.BytesIO())
    saved.seek(0)
    expected = unpaged(job.recipe, job.steps).model.state_dict()
    for name, value in torch.load(saved).items():
        assert_same(value, expected[name], name)


@pytest.mark.parametrize("recipe", ["fp32", "bf16"])
def test_a_step_whose_state_has_no_room_is_refused_whole(open_store, tmp_path, recipe):
    store = open_store("512KiB")
    job = Job(store, recipe)
    job.backward()
    used = store.stats().disk_bytes
    with fill_up(store):
        message = rf"this step adds.* needs 2\.\d+ MiB, with .* free in '{tmp_path}"
        with pytest.raises(StorageError, match=message):
            job.step()
        assert store.stats().disk_bytes == used
        check_weights_can_be_saved(job)
    job.step()
    job.train().check()
    check_books(blocks_of(store))


def test_a_full_disk_in_backward(open_store):
    store = open_store("512KiB")
    job = Job(store)
    with fill_up(store):
        with pytest.raises(StorageError, match=r"It needs .* free in"):
            job.backward()
        check_weights_can_be_saved(job)
    job.train().check()


@pytest.mark.parametrize("budget", ["512KiB", "2MiB"])
def test_a_step_that_was_accepted_ends_although_the_disk_then_fills(open_store, budget):
    store = open_store(budget)
    job = Job(store).train(1)
    with fill_up(store):
        check_weights_can_be_saved(job)
        blocks_of(store).finish_updates()
    job.train().check()


def test_later_steps_need_no_more_space(open_store):
    store = open_store("512KiB")
    job = Job(store).train(2)
    with fill_up(store):
        job.train(5).check()


def test_the_pool_and_the_drive_hold_together_what_neither_could_alone(open_store):
    store = open_store("3MiB")
    with files_limited_to(4 * WEIGHTS - 1300 * KIB):
        Job(store).train().check()


def test_a_full_drive_leaves_the_work_to_the_other(open_store, tmp_path, monkeypatch):
    def refuse(count):
        raise OSError(28, "No space left on device")

    store = open_store("512KiB", [tmp_path / "a", tmp_path / "b"])
    job = Job(store)
    monkeypatch.setattr(blocks_of(store).drives.files[0], "grow", refuse)
    job.train().check()
    assert blocks_of(store).drives.files[1].size > 2 * WEIGHTS


@pytest.mark.parametrize("room", range(0, 4 * WEIGHTS, WEIGHTS // 2))
def test_wherever_space_runs_out_weights_can_be_saved_and_work_goes_on(open_store, room):
    store = open_store("2MiB")
    job = Job(store)
    with files_limited_to(room):
        try:
            job.train()
        except StorageError as error:
            assert "Raise the file size limit" in str(error)
        check_weights_can_be_saved(job)
    job.train().check()
    check_books(blocks_of(store))
