import json
import os
import random
import shutil

import pytest
import torch
import zstandard
from runs import Run, assert_same_state
from torch import nn

import swapstore
from swapstore import ConfigError, CorruptionError, StorageError
from swapstore.checkpoint import manifest, reader


@pytest.fixture
def refused(open_store, path):
    """Checks that loading raises, and that a run under way is none the worse for it."""
    run = Run(open_store("512KiB"), seed=1).train(1)
    before = run.state(), torch.get_rng_state()

    def check(error, match):
        torch.set_rng_state(before[1])
        with pytest.raises(error, match=match):
            run.load(path)
        assert torch.equal(torch.get_rng_state(), before[1])

    yield check
    assert_same_state(run.state(), before[0])


def forge(path, edit):
    """Edits the manifest, and gives it the right checksum."""
    fields = json.loads((path / "manifest.json").read_text())
    del fields["checksum"]
    edit(fields)
    fields["checksum"] = manifest.checksum(json.dumps(fields, separators=(",", ":")).encode())
    (path / "manifest.json").write_text(json.dumps(fields))


@pytest.mark.parametrize("compress", [False, True])
def test_a_flipped_bit_a_cut_or_a_missing_file_anywhere(refused, path, compress):
    Run().train(1).save(path, compress=compress)
    chance = random.Random(0)
    for file in sorted(path.iterdir()):
        whole = file.read_bytes()
        for place in (0, 9, len(whole) - 1, *chance.sample(range(64, len(whole)), 4)):
            damaged = bytearray(whole)
            damaged[place] ^= 1 << chance.randrange(8)
            file.write_bytes(damaged)
            refused(CorruptionError, file.name)
        for wrong_length in (b"", whole[:-1], whole[: len(whole) // 2], whole + b"\0"):
            file.write_bytes(wrong_length)
            refused(CorruptionError, file.name)
        file.unlink()
        refused(CorruptionError, f"{file.name}' is missing")
        file.write_bytes(whole)


def test_damage_names_the_tensor(refused, path):
    Run().train(1).save(path)
    tensors = json.loads((path / "manifest.json").read_text())["tensors"]
    with (path / "optimizer.safetensors").open("r+b") as file:
        file.seek(tensors["optimizer/turned.exp_avg"]["parts"][0]["offset"] + 60_000)
        file.write(b"oops")
    refused(CorruptionError, r"turned\.exp_avg")


def test_a_file_from_another_save(refused, path, tmp_path):
    Run().train(1).save(path).train(1).save(tmp_path / "later")
    shutil.copy(tmp_path / "later/optimizer.safetensors", path)
    refused(CorruptionError, "optimizer.safetensors")


def test_a_newer_format_is_neither_loaded_nor_overwritten(refused, path):
    run = Run().save(path)
    forge(path, lambda fields: fields.update(version=3, novelty=1))
    refused(ConfigError, "version 3, which is newer")
    with pytest.raises(ConfigError, match="newer"):
        run.save(path)


def test_a_flipped_bit_in_the_version_is_not_a_newer_format(refused, path):
    Run().save(path)
    file = path / "manifest.json"
    file.write_bytes(file.read_bytes().replace(b'"version":1', b'"version":3'))
    refused(CorruptionError, "checksum")


def test_no_folder(refused):
    refused(ConfigError, "no such folder")


@pytest.mark.parametrize("name", ["manifest.json", "model.safetensors"])
def test_links_and_pipes_are_not_followed(refused, path, tmp_path, name):
    Run().save(path)
    (path / name).rename(tmp_path / name)
    (path / name).symlink_to(tmp_path / name)
    refused(CorruptionError, "links are not followed")
    (path / name).unlink()
    os.mkfifo(path / name)
    refused(CorruptionError, "not a regular file")


def tensor(fields):
    return fields["tensors"]["model/turned"]


def nested(depth):
    return [nested(depth - 1)] if depth else []


FORGERIES = {
    "path": lambda f: f["files"].update({"../model.safetensors": f["files"]["model.safetensors"]}),
    "part's path": lambda f: tensor(f)["parts"][0].update(file="/model.safetensors"),
    "id": lambda f: f.update(id="../../x"),
    "huge shape": lambda f: tensor(f).update(shape=[128, 1 << 40]),
    "overflowing shape": lambda f: tensor(f).update(shape=[128, 0, 1 << 61, 1 << 61]),
    "negative shape": lambda f: tensor(f).update(shape=[128, -200]),
    "rows": lambda f: tensor(f)["parts"][0].update(rows=[0, 100]),
    "no parts": lambda f: tensor(f).update(parts=[]),
    "overlap": lambda f: tensor(f)["parts"][0].update(offset=8192 * 16),
    "dtype": lambda f: tensor(f).update(dtype="load"),
    "chunk size": lambda f: f.update(chunk_bytes=1 << 40),
    "checksums": lambda f: f["files"]["model.safetensors"]["checksums"].pop(),
    "type": lambda f: f.update(extra={"pickle": "80"}),
    "object array": lambda f: f.update(extra={"scalar": ["O", "00" * 8]}),
    "key": lambda f: f.update(extra={"tensor": "nowhere"}),
    "depth": lambda f: f.update(extra=nested(200)),
    "generators": lambda f: f.update(random=[{"dict": []}]),
}


def test_forged_manifests(refused, path):
    Run().train(1).save(path)
    whole = (path / "manifest.json").read_bytes()
    for edit in FORGERIES.values():
        forge(path, edit)
        refused(CorruptionError, "manifest.json")
        (path / "manifest.json").write_bytes(whole)
    (path / "manifest.json").write_text("[" * 100_000)
    refused(CorruptionError, "manifest.json")
    os.truncate(path / "manifest.json", 1 << 40)
    refused(CorruptionError, "over the limit")


def test_a_chunk_that_would_decompress_to_more_than_it_declares(refused, path):
    Run().save(path, compress=True)
    name, bomb = "extra.safetensors.zplanes", zstandard.compress(bytes(1 << 27))
    (path / name).write_bytes(bomb)
    claims = {"frames": [[len(bomb), 1]], "checksums": [manifest.checksum(bomb)]}
    forge(path, lambda fields: fields["files"][name].update(claims))
    refused(CorruptionError, "does not decompress to the size")


def test_a_tensor_in_several_parts_is_put_together(path):
    def split(fields):
        (part,) = tensor(fields)["parts"]
        second = part | {"rows": [50, 128], "offset": part["offset"] + 50 * 200 * 4}
        tensor(fields)["parts"] = [part | {"rows": [0, 50]}, second]

    expected = Run().train(1).save(path).state()
    forge(path, split)
    assert_same_state(Run(seed=1).load(path).state(), expected)


def test_ranks_that_hold_no_rows(path):
    def pad(fields):
        for stored in fields["tensors"].values():
            (part,) = stored["parts"]
            stored["parts"].append(part | {"rows": [part["rows"][1]] * 2})

    expected = Run().train(1).save(path).state()
    forge(path, pad)
    assert_same_state(Run(seed=1).load(path).state(), expected)


def untied():
    run = Run()
    run.model.layers[-1].weight = nn.Parameter(torch.zeros(128, 128))
    return run


def reshaped():
    run = Run()
    run.model.unused.data = torch.zeros(4)
    return run


def regrouped():
    run = Run()
    first, second = run.optimizer.param_groups
    second["params"].append(first["params"].pop(0))
    return run


@pytest.mark.parametrize(
    ("other", "named"),
    [
        (lambda: Run(depth=11), r"only the model has layers\.11\.weight"),
        (lambda: Run(depth=13), r"only the checkpoint has layers\.12\.weight"),
        (
            lambda: Run(dtype=torch.bfloat16),
            r"turned is torch\.float32 .* saved as torch\.bfloat16",
        ),
        (lambda: Run(optimizer=torch.optim.SGD), "state of SGD, not of AdamW"),
        (reshaped, r"unused is torch.float32 \(3,\), and was saved as torch.float32 \(4,\)"),
        (untied, r"layers\.11\.weight is tied to layers\.0\.weight"),
        (regrouped, "only the optimizer has turned in parameter group 0"),
    ],
)
def test_a_checkpoint_of_something_else(refused, path, other, named):
    other().save(path)
    refused(ConfigError, named)


def test_an_optimizer_is_never_silently_left_as_it_was(refused, path):
    swapstore.save_checkpoint(path, Run().model)
    refused(ConfigError, "no optimizer state")


def test_bad_arguments(path):
    model = nn.Linear(1, 1)
    for arguments, named in [
        ((model, path), "not the path of a folder"),
        (("", model), "not the path of a folder"),
        ((path, model.state_dict()), "model must be"),
        ((path, model, {"step": 1}), "optimizer must be"),
        ((path, nn.LazyLinear(2)), "lazy"),
    ]:
        with pytest.raises(ConfigError, match=named):
            swapstore.save_checkpoint(*arguments)
    swapstore.save_checkpoint(path, model)
    with pytest.raises(ConfigError, match="meta device"):
        swapstore.load_checkpoint(path, model.to("meta"))


def test_a_load_that_fails_halfway_leaves_no_usable_mixture(open_store, path, monkeypatch):
    expected = Run().train(1).save(path).state()
    run = Run(open_store("512KiB"), seed=1).train(1)
    read = reader.Reader.read

    def interrupted(self, chunks, targets, workers):
        overwriting = "model/turned" in targets
        read(self, chunks[:3] if overwriting else chunks, targets, workers)
        if overwriting:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(reader.Reader, "read", interrupted)
        with pytest.raises(KeyboardInterrupt, match="partly loaded"):
            run.load(path)
    for use in (lambda: run.model.layers[9].weight.sum(), lambda: run.save(path)):
        with pytest.raises(StorageError, match="partly loaded"):
            use()
    assert_same_state(run.load(path).state(), expected)
