"""Generates from a mixture of experts that is read from its own files, in a far smaller pool."""

import sys
import tempfile

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import swapstore
from swapstore.hf import from_pretrained

NEW_TOKENS = 16


def save_model(folder: str) -> None:
    """A small one with random weights, in place of a download."""
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "moe_intermediate_size": 64}
    config = Qwen3MoeConfig(vocab_size=256, num_experts=32, num_experts_per_tok=2, **sizes)
    Qwen3MoeForCausalLM(config).save_pretrained(folder)


def main(folder: str) -> None:
    save_model(f"{folder}/model")
    with swapstore.Store(folder, host_memory="1MiB") as store:
        model = from_pretrained(f"{folder}/model", store, in_place=True)
        ids = model.generate(torch.tensor([[1]]), max_new_tokens=NEW_TOKENS)
        size, stats = sum(p.nbytes for p in model.parameters()), store.stats()
    print(ids[0].tolist())
    print(f"A token read {stats.read_bytes / NEW_TOKENS / size:.0%} of the weights.")
    print(f"{stats.written_bytes} bytes were written.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else "/var/tmp") as swap:
        main(swap)
