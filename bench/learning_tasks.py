"""The two tasks that `learning.py` trains, and one run of a task."""

import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tokenizers
import torch
import transformers
from torch import Tensor
from torch.func import functional_call

import swapstore

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 4096  # of the model that is trained from scratch

Curve = list[tuple[int, float]]  # steps taken, and the held-out loss after them


@dataclass(frozen=True)
class Task:
    name: str
    model: Callable[[], Any]
    passages: Callable[[], tuple[Tensor, Tensor]]  # to train on, and held out
    batch: int
    lr: float
    warmup: int
    measure_at: tuple[int, ...]  # training ends at the last


def small_llama() -> Any:
    """Its embedding is not tied, so a rare token's row goes many steps without a gradient."""
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,  # the least whose square matrices get 8-bit state
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=False,
    )
    return transformers.LlamaForCausalLM(config)


def demo_model() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.bfloat16)


@cache
def library_passages() -> tuple[Tensor, Tensor]:
    """The source of Python's top-level modules. Every tenth module is held out."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    modules = [path.read_text(encoding="utf-8") for path in paths]
    training, held_out = _split(modules)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(training, vocab_size=VOCABULARY, show_progress=False)

    def encode(texts: list[str]) -> list[int]:
        return [token for text in texts for token in tokenizer.encode(text).ids]

    return _cut(encode(training), 32), _sample(_cut(encode(held_out), 32), 512)


@cache
def help_passages() -> tuple[Tensor, Tensor]:
    """The demo's text. Topics quote each other, so repeats go before a tenth is held out."""
    paragraphs = {" ".join(p.split()): p for text in topics.values() for p in text.split("\n\n")}
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_MODEL)
    training, held_out = (
        _cut(tokenizer("\n\n".join(part), add_special_tokens=False).input_ids, 128)
        for part in _split(list(paragraphs.values()), together=20)
    )
    return training, _sample(held_out, 8)


def _split(texts: list[str], together: int = 1) -> tuple[list[str], list[str]]:
    training, held_out = [], []
    for index, text in enumerate(texts):
        (held_out if index // together % 10 == 9 else training).append(text)
    return training, held_out


def _cut(tokens: list[int], length: int) -> Tensor:
    return torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)


def _sample(passages: Tensor, count: int) -> Tensor:
    return passages[torch.arange(count) * len(passages) // count]


TASKS = (
    Task(
        "From scratch, fp32",
        small_llama,
        library_passages,
        batch=8,
        lr=3e-3,
        warmup=100,
        measure_at=tuple(range(250, 1501, 250)),
    ),
    Task(
        "Fine-tuning, bf16",
        demo_model,
        help_passages,
        batch=1,
        lr=1e-4,
        warmup=4,
        measure_at=(8, 16, 24, 32),
    ),
)


def train(task: Task, beta2: float, bits: int, seed: int) -> Curve:
    """The seed decides the order of the passages, and any random weights."""
    training, held_out = task.passages()
    steps = task.measure_at[-1]
    if len(training) < steps * task.batch:
        raise SystemExit(f"This Python ships too little text for {task.name!r}.")
    torch.manual_seed(seed)
    batches = training[torch.randperm(len(training))].split(task.batch)[:steps]
    model = task.model()
    optimizer = swapstore.AdamW(
        model.parameters(), task.lr, (0.9, beta2), max_grad_norm=1.0, state_bits=bits
    )
    schedule = transformers.get_scheduler(
        "cosine_with_min_lr", optimizer, task.warmup, steps, {"min_lr_rate": 0.1}
    )
    curve = []
    for step, tokens in enumerate(batches, 1):
        model.train()
        _loss_in_fp32(model)(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step in task.measure_at:
            curve.append((step, _mean_loss(model, held_out)))
    _check_width(optimizer, bits)
    return curve


@torch.no_grad()
def _mean_loss(model: Any, passages: Tensor) -> float:
    model.eval()
    batches = passages.split(256 // passages.shape[1])
    loss = _loss_in_fp32(model)
    return sum(loss(batch).item() * len(batch) for batch in batches) / len(passages)


def _loss_in_fp32(model: Any) -> Callable[[Tensor], Tensor]:
    """Weights and gradients keep their dtype. Most processors multiply bf16 four times slower."""
    wide = {name: parameter.float() for name, parameter in model.named_parameters()}
    return lambda tokens: (
        functional_call(model, wide, tokens, {"labels": tokens, "use_cache": False}).loss
    )


def _check_width(optimizer: torch.optim.Optimizer, bits: int) -> None:
    """A matrix that fell back to wider state would pass for the wrong reason."""
    for parameter, state in optimizer.state.items():
        found = 8 * state.get("exp_avg_sq_codes", state.get("exp_avg_sq")).element_size()
        if parameter.dim() > 1 and found != bits:
            raise SystemExit(f"A {tuple(parameter.shape)} matrix has {found} bits, not {bits}.")
