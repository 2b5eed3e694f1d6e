import errno
import itertools
import os
import resource
import signal
import threading

import pytest
import torch
from torch import nn

import swapstore
from swapstore import ConfigError, StorageError
from swapstore.checkpoint import folder

FILES = ["extra.safetensors", "manifest.json", "model.safetensors"]
CALLS = ["mkdir", "open", "posix_fallocate", "pwrite", "fsync", "replace", "rename", "unlink"]


def save(path, value, **options):
    model = nn.Linear(200, 100, bias=False)
    model.weight.data.numpy().fill(value)
    swapstore.save_checkpoint(path, model, extra=value, **options)


def value_in(path):
    model = nn.Linear(200, 100, bias=False)
    value = swapstore.load_checkpoint(path, model)
    assert (model.weight == value).all()
    return value


def strike_at(moment, strike, patch):
    """Calls `strike` before the `moment`-th system call. The list returned says if it did."""
    count, struck = itertools.count(), []

    def wrap(call):
        def wrapped(*args, **kwargs):
            if next(count) == moment:
                struck.append(call)
                strike()
            return call(*args, **kwargs)

        return wrapped

    for name in CALLS:
        patch(os, name, wrap(getattr(os, name)))
    return struck


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("earlier", [None, "plain", "compressed"])
def test_a_kill_at_any_moment(tmp_path, earlier):
    outcomes = set()
    for moment in itertools.count():
        path = tmp_path / str(moment) / "latest"
        if earlier:
            save(path, 1, compress=earlier == "compressed")
        if not (child := os.fork()):
            try:
                strike_at(moment, lambda: os.kill(os.getpid(), signal.SIGKILL), setattr)
                save(path, 2)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if not status:
            break
        assert status == -signal.SIGKILL
        outcomes.add(value_in(path) if earlier or path.exists() else None)
        save(path, 3)
        assert (os.listdir(path.parent), sorted(os.listdir(path))) == (["latest"], FILES)
        assert value_in(path) == 3
    assert outcomes == {1 if earlier else None, 2}


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_at_any_moment(path, monkeypatch, error):
    def strike():
        raise error

    for moment in itertools.count():
        save(path, 1)
        with monkeypatch.context() as patch:
            struck = strike_at(moment, strike, patch.setattr)
            try:
                save(path, 2)
            except (StorageError, KeyboardInterrupt):
                assert struck
                possible = (1, 2)
            else:
                possible = (2,)
        assert value_in(path) in possible
        if not struck:
            break
    assert moment > 10


@pytest.mark.parametrize("compress", [False, True])
def test_a_real_limit_on_space(path, compress):
    save(path, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        for target in (path, path.with_name("step-2")):
            with pytest.raises(StorageError, match=r"It needs .*MiB, with .* free"):
                swapstore.save_checkpoint(target, nn.Linear(600, 600), compress=compress)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(path.parent), sorted(os.listdir(path))) == (["step-1"], FILES)
    assert value_in(path) == 1


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json", "model.safetensors", ".hidden"])
def test_a_folder_that_is_not_a_checkpoint_is_left_alone(path, name):
    path.mkdir(parents=True)
    (path / name).write_text('{"format": "mine"}')
    for target in (path, path / name, path / name / "inside"):
        with pytest.raises(ConfigError, match=str(target)):
            save(target, 1)
    assert [(file.name, file.read_text()) for file in path.iterdir()] == [
        (name, '{"format": "mine"}')
    ]


def test_saving_again_keeps_the_users_files_and_drops_our_old_ones(path):
    path.mkdir(parents=True)
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adagrad(model.parameters())
    swapstore.save_checkpoint(path, model, optimizer, compress=True)
    (path / "tokenizer.json").write_text("{}")
    (link := path.with_name("latest")).symlink_to(path)
    save(link, 2)
    assert link.is_symlink()
    assert sorted(os.listdir(path)) == [*FILES, "tokenizer.json"]


def test_a_damaged_checkpoint_can_be_saved_over(path):
    save(path, 1)
    os.truncate(path / "manifest.json", 100)
    save(path, 2)
    assert value_in(path) == 2


def test_leftovers_of_another_step_go_but_a_live_save_is_spared(path):
    dead = path.with_name(".step-0.0123456789abcdef.swapstore-partial")
    dead.mkdir(parents=True)
    (dead / "data").write_text("half")
    with folder.drafting(path.with_name("other")) as live:
        os.close(live.create("model.safetensors"))
        save(path, 1)
        assert sorted(os.listdir(path.parent)) == [live.folder.name, "step-1"]


def test_readers_and_writers_of_one_path_at_once(path):
    save(path, 0)
    writers = [
        threading.Thread(target=lambda: [save(path, value) for value in range(1, 16)])
        for _ in range(2)
    ]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        value_in(path)
    assert (value_in(path), sorted(os.listdir(path))) == (15, FILES)
