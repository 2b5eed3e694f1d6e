"""`from_pretrained(in_place=)`: a model that is read from its own files."""

import copy
import os
import shutil

import peft
import pytest
import torch
import transformers
from oracle import assert_same, assert_same_weights, final_stats, weight_bytes
from prometheus_client import CollectorRegistry
from twins import language_model, tokens, train

import swapstore
from swapstore.hf import from_pretrained
from swapstore.metrics.collector import StoreCollector


@pytest.fixture
def plain(folder):
    model = language_model().eval()
    model.save_pretrained(folder, max_shard_size="600KB")
    return model


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def logits(model):
    with torch.no_grad():
        return model(tokens().to(model.device)).logits.cpu()


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))


def test_adapters_train_and_generate_with_nothing_written(plain, folder, open_store, either_store):
    store, size = open_store(), weight_bytes(plain)
    paged = from_pretrained(folder, store, in_place=True)
    assert store.stats().read_bytes == 0
    paged, plain = with_lora(paged), with_lora(plain)
    assert_same(train(paged, steps=3), train(plain, steps=3))
    assert_same(*(m.generate(input_ids=tokens(), max_new_tokens=3) for m in (paged, plain)))
    store.flush()
    stats = final_stats(store)
    assert stats.written_bytes == stats.disk_bytes == 0
    assert stats.read_bytes > 4 * size and stats.prefetch_hits > stats.prefetch_misses
    (registry := CollectorRegistry()).register(StoreCollector())
    samples = [s for family in registry.collect() for s in family.samples]
    assert stats.read_bytes in [s.value for s in samples if s.labels.get("drive") == "in place"]


@pytest.mark.parametrize("optimizer", [swapstore.AdamW, torch.optim.AdamW])
def test_training_moves_it_to_swap(plain, folder, open_store, anywhere, optimizer, tmp_path):
    before, store = contents(folder), open_store()
    ours, copied = (
        swapstore.offload(from_pretrained(folder, store, in_place=choice), store, anywhere)
        for choice in (True, False)
    )
    assert_same(logits(ours), logits(plain.to(anywhere)))
    for model in (ours, copied):
        train(model, optimizer(model.parameters()), steps=2)
    assert contents(folder) == before
    for path in folder.glob("*.safetensors"):
        os.truncate(path, 0)
    assert_same_weights(ours, copied)
    assert not torch.equal(logits(ours), logits(plain))


def test_saving_into_the_folder_that_is_being_read(plain, folder, open_store):
    paged = from_pretrained(folder, open_store(), in_place=True)
    for shard in ("600KB", "300KB", "1GB"):
        for model in (paged, plain):
            model.lm_head.weight.data[3].mul_(2)
        paged.save_pretrained(folder, max_shard_size=shard)
        assert_same_weights(paged, plain)
        assert_same_weights(transformers.LlamaForCausalLM.from_pretrained(folder), plain)


def test_a_checkpoint_needs_none_of_the_files(plain, folder, open_store, tmp_path):
    store = open_store()
    paged = from_pretrained(folder, store, in_place=True)
    other = copy.deepcopy(untouched := from_pretrained(folder, store, in_place=True))
    shutil.rmtree(folder)
    swapstore.save_checkpoint(tmp_path / "first", paged)
    train(other)
    swapstore.save_checkpoint(tmp_path / "second", other)
    swapstore.load_checkpoint(tmp_path / "second", untouched)
    assert_same_weights(untouched, other)
    swapstore.load_checkpoint(tmp_path / "first", other)
    assert_same_weights(other, plain)


def test_an_overwritten_file_is_an_error(plain, folder, open_store, either_store):
    paged = from_pretrained(folder, open_store(), in_place=True)
    logits(paged)
    for path in folder.glob("*.safetensors"):
        path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(swapstore.CorruptionError, match=r"safetensors' has been changed"):
        logits(paged)


def test_weights_that_are_cast_are_copied(plain, folder, open_store):
    store = open_store("512KiB")
    paged = from_pretrained(folder, store, in_place=True, dtype=torch.bfloat16)
    assert_same_weights(paged, plain.bfloat16())
    assert store.stats().written_bytes and not store.stats().in_place_read_bytes


def test_by_default_only_the_cache_on_a_swap_drive_is_read_in_place(
    plain, folder, open_store, tmp_path
):
    repository = tmp_path / "hub/models--someone--model"
    shutil.copytree(folder, repository / "blobs")
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    for blob in (repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    cached = {"name": "someone/model", "cache_dir": tmp_path / "hub", "local_files_only": True}

    def is_in_place(store, **options):
        assert_same_weights(from_pretrained(store=store, **options), plain)
        return store.stats().in_place_read_bytes > 0

    assert is_in_place(open_store(), **cached)
    assert not is_in_place(open_store(), **cached, in_place=False)
    assert not is_in_place(open_store(), name=folder)
    assert not is_in_place(open_store("8MiB", None), **cached)
    assert not is_in_place(open_store("8MiB", "/dev/shm"), **cached)


def test_bad_choices_are_named(folder, open_store):
    with pytest.raises(swapstore.ConfigError, match="in_place='yes'"):
        from_pretrained(folder, open_store(), in_place="yes")
    with pytest.raises(swapstore.ConfigError, match=r"in_place=True needs.*nvme_path"):
        from_pretrained(folder, open_store(nvme_path=None), in_place=True)
