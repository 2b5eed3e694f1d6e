"""Pretrained models from the hub, paged and plain."""

import os
from pydoc_data.topics import topics

import huggingface_hub
import pytest
import torch
import transformers
from oracle import assert_same, assert_same_weights, assert_went_to_disk, weight_bytes

import swapstore
from swapstore.hf import from_pretrained

pytestmark = pytest.mark.timeout(600)  # the first run downloads


def require(name):
    """Skips if the model is neither cached nor within reach, except in CI."""
    cached = isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str)
    if cached or os.environ.get("CI", "").lower() in ("true", "1"):
        return name
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"))
    except Exception as error:
        pytest.skip(f"cannot download {name}: {error}")
    return name


def test_t5_loads_and_translates_as_in_transformers(open_store):
    name = require("google-t5/t5-small")
    store = open_store("160MiB")
    paged = from_pretrained(name, store, in_place=False)
    plain = transformers.T5ForConditionalGeneration.from_pretrained(name)
    assert_same_weights(paged, plain)

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    output = paged.generate(**inputs, max_new_tokens=10)
    assert torch.equal(output, plain.generate(**inputs, max_new_tokens=10))
    assert "Das Haus ist klein" in tokenizer.decode(output[0])
    assert_went_to_disk(store, weight_bytes(plain) - (160 << 20))


def test_fine_tuning_matches_plain_pytorch(open_store):
    name = require("distilbert/distilgpt2")
    store = open_store("192MiB")
    paged = from_pretrained(name, store)
    plain = transformers.GPT2LMHeadModel.from_pretrained(name)
    assert weight_bytes(plain) > 1.5 * store.stats().host_memory
    assert_same_weights(paged, plain)

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(topics["assignment"][:1000], return_tensors="pt").input_ids[:, :48]
    steps, lr = 4, 5e-5

    def train(model, optimizer, clip):
        torch.manual_seed(0)  # for dropout
        model.train()
        losses = []
        for _ in range(steps):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            clip()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def clip_plain():
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)

    ours = train(paged, swapstore.AdamW(paged.parameters(), lr, max_grad_norm=1.0), lambda: None)
    theirs = train(plain, torch.optim.AdamW(plain.parameters(), lr), clip_plain)

    assert ours[0] == theirs[0]
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert ours[-1] < ours[0] - 0.3
    assert_same(paged.lm_head.weight, plain.lm_head.weight, atol=lr / 10)
    assert_went_to_disk(store, steps * weight_bytes(plain))
