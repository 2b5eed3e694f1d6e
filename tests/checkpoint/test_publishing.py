import errno
import functools
import itertools
import os
import random
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import swapstore
from swapstore import ConfigError, CorruptionError, StorageError, leftovers
from swapstore.checkpoint import commit
from swapstore.engine.saving import note_latest

FILES = ["extra.safetensors", "manifest.json", "model.safetensors"]
CALLS = ["mkdir", "open", "pwrite", "fsync", "replace", "rename", "unlink", "rmdir"]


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


def found_in(path):
    """None if no save to it has been committed yet."""
    return value_in(path) if (path / "manifest.json").exists() else None


def is_killed_at(moment, work):
    if not (child := os.fork()):
        try:
            strike_at(moment, lambda: os.kill(os.getpid(), signal.SIGKILL), setattr)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("file_system", "earlier"),
    [
        ("local", None),
        ("local", "plain"),
        ("bucket", None),
        ("bucket", "compressed"),
        pytest.param("local", "compressed", marks=pytest.mark.repeat),
        pytest.param("nfs", None, marks=pytest.mark.repeat),
    ],
    indirect=["file_system"],
)
def test_a_kill_at_any_moment(tmp_path, file_system, earlier):
    outcomes = set()
    for moment in itertools.count():
        path = tmp_path / str(moment) / "latest"
        if earlier:
            save(path, 1, compress=earlier == "compressed")
        if not is_killed_at(moment, functools.partial(save, path, 2)):
            break
        outcomes.add(found := found_in(path))
        if found is None and path.exists():
            assert file_system == "bucket"
            with pytest.raises(CorruptionError, match="partial checkpoint"):
                value_in(path)
        save(path, 3)
        assert (os.listdir(path.parent), sorted(os.listdir(path))) == (["latest"], FILES)
        assert value_in(path) == 3
    assert outcomes == {1 if earlier else None, 2}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("file_system", ["bucket"], indirect=True)
@pytest.mark.parametrize("name", ["model.safetensors", "latest"])
def test_a_kill_at_any_moment_of_replacing_a_single_file(tmp_path, file_system, name):
    models = [nn.Linear(4, 4) for _ in range(2)]

    def write(number):
        if name == "latest":
            note_latest(tmp_path, number)
        else:
            swapstore.export_weights(tmp_path, models[number])
        return (tmp_path / name).read_bytes()

    new, old, outcomes = write(1), write(0), set()
    for moment in itertools.count():
        if not is_killed_at(moment, lambda: write(1)):
            break
        outcomes.add((tmp_path / name).read_bytes())
        write(0)
        assert os.listdir(tmp_path) == [name]
    assert outcomes == {old, new}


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


def test_a_full_disk_is_told_with_the_sizes(path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(StorageError, match=r"It needs .*KiB, with .* free"):
        save(path, 1)
    assert os.listdir(path.parent) == []


@pytest.mark.parametrize("compress", [False, True])
def test_a_real_limit_on_file_size(path, compress):
    save(path, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        for target in (path, path.with_name("step-2")):
            with pytest.raises(StorageError, match=r"limit of 293 KiB \(`ulimit -f`\)"):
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
    with commit.drafting(path.with_name("other")) as live:
        os.close(live.create("model.safetensors"))
        save(path, 1)
        assert sorted(os.listdir(path.parent)) == [live.folder.name, "step-1"]


@pytest.mark.parametrize("file_system", ["nfs"], indirect=True)
def test_another_nodes_save_is_spared_until_it_has_long_been_idle(path, file_system, monkeypatch):
    path.parent.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(leftovers, "_node", lambda: "0" * 16)
        patch.setattr(os, "getpid", lambda: 4194304)  # no process here has it
        theirs = leftovers.beside(path.with_name("step-0"), ".swapstore-partial")
    theirs.mkdir()
    (theirs / "data").write_text("half")
    long_ago = (time.time() - leftovers.IDLE_SECONDS - 60,) * 2
    for entry in (theirs, theirs / "data"):
        save(path, 1)
        assert (theirs / "data").exists()
        os.utime(entry, long_ago)
    save(path, 1)
    assert os.listdir(path.parent) == ["step-1"]


class Turns:
    """Runs savers one at a time, and at random stalls one before a system call for another."""

    def __init__(self, seed, check):
        self._chance, self._check = random.Random(seed), check
        self._odds = self._chance.choice([0.03, 0.1, 0.4])
        self._waiting, self._own = [], threading.local()

    def wrap(self, call, changes):
        def wrapped(*args, **kwargs):
            if (turn := getattr(self._own, "turn", None)) is None:
                return call(*args, **kwargs)
            if self._chance.random() < self._odds:
                self._waiting.append(turn)
                self._pass_on()
                turn.acquire()
            result = call(*args, **kwargs)
            if changes:
                self._own.turn = None
                self._check()
                self._own.turn = turn
            return result

        return wrapped

    def run(self, savers):
        self._waiting = [threading.Semaphore(0) for _ in savers]
        with ThreadPoolExecutor(len(savers)) as threads:
            outcomes = threads.map(self._take_turns, savers, list(self._waiting))
            self._pass_on()
        return list(outcomes)

    def _take_turns(self, saver, turn):
        turn.acquire()
        self._own.turn = turn
        try:
            return saver()
        finally:
            self._own.turn = None
            self._pass_on()

    def _pass_on(self):
        if self._waiting:
            self._waiting.pop(self._chance.randrange(len(self._waiting))).release()


def race(path, seed, patch):
    """After each change to the folder, as after a kill there, it holds one whole checkpoint."""
    seen = [None]

    def check():
        try:
            found = found_in(path)
        except swapstore.SwapError as error:  # which the saver would take for its own
            pytest.fail(f"seed {seed}: {error}")
        if found != seen[-1]:
            if found in seen:
                pytest.fail(f"seed {seed}: {found} came after {seen}")
            seen.append(found)

    def saver(value):
        try:
            save(path, value, compress=bool(seed >> value & 1))
        except StorageError as error:
            assert "another save has taken this one's place" in str(error), seed
            return None
        return value

    if seed & 1:
        save(path, 0)
        check()
    turns = Turns(seed, check)
    for name in ("replace", "rename", "unlink", "mkdir", "rmdir", "open", "listdir", "stat"):
        patch(os, name, turns.wrap(getattr(os, name), name in ("replace", "rename", "unlink")))
    saved = set(turns.run([functools.partial(saver, value) for value in (1, 2, 3)])) - {None}
    assert saved and saved == set(seen) - {None, 0}, seed
    save(path, 4)
    assert (os.listdir(path.parent), sorted(os.listdir(path))) == ([path.name], FILES), seed


@pytest.mark.parametrize("file_system", ["nfs", "bucket"], indirect=True)
@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 100), marks=pytest.mark.repeat)])
def test_savers_whose_locks_do_not_see_each_other(tmp_path, monkeypatch, file_system, seeds):
    for seed in seeds:
        with monkeypatch.context() as patch:
            race(tmp_path / str(seed) / "latest", seed, patch.setattr)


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
