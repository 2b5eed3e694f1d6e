"""Fine-tunes a language model whose weights, gradients and Adam state do not fit in its RAM budget.

    make demo
    make demo ARGS="--model distilbert/distilgpt2 --text notes.txt --folder /mnt/nvme --budget 1GiB"

The lines that differ from ordinary PyTorch are in `load_model`, `make_optimizer` and `take_step`.
With --plain the same training runs in RAM without swapstore, and prints the same losses, unless the
model has dropout: interleaved micro-batches draw other random numbers.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import re
import sys
import time
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from rich.console import Console
from rich.progress import track
from torch import Tensor

import swapstore
from swapstore.aio.files import file_system_of
from swapstore.paging import finish_updates
from swapstore.sizes import format_size

HELD_OUT = 4  # passages that are never trained on, to measure the loss on
MEASURE_EVERY = 5  # steps. The loss of a single step mostly shows how hard its passage is.
MAX_GRAD_NORM = 1.0
STATE_BYTES = 16  # per parameter: its weight, its gradient and Adam's two moments, in fp32

console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


class DemoError(Exception):
    """Something that the user can put right."""


def load_model(args: argparse.Namespace, store: swapstore.Store | None) -> Any:
    auto = transformers.AutoModelForCausalLM
    if args.random:
        with swapstore.building(store) if store else contextlib.nullcontext():
            return auto.from_config(random_config())
    options = {"dtype": torch.float32, "local_files_only": args.offline}
    if store is None:
        return auto.from_pretrained(args.model, **options)
    return swapstore.hf.from_pretrained(args.model, store, model_class=auto, **options)


def make_optimizer(args: argparse.Namespace, model: Any) -> torch.optim.Optimizer:
    if args.plain:
        return torch.optim.AdamW(model.parameters(), lr=args.lr)
    return swapstore.AdamW(model.parameters(), lr=args.lr, max_grad_norm=MAX_GRAD_NORM)


def take_step(args: argparse.Namespace, model: Any, optimizer: Any, batches: list[Tensor]) -> float:
    def micro_step(tokens: Tensor) -> Tensor:
        loss = model(tokens, labels=tokens, use_cache=False).loss / len(batches)
        loss.backward()
        return loss.detach()

    if args.plain:
        losses = [micro_step(tokens) for tokens in batches]
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
    else:  # they take turns in each layer, so its weights are fetched once for all of them
        losses = swapstore.interleave(model, micro_step, batches)
    optimizer.step()
    optimizer.zero_grad()
    return float(sum(losses))


def train(
    args: argparse.Namespace, model: Any, passages: Tensor, held_out: Tensor, store: Any
) -> dict[str, Any]:
    """Returns the losses, and the sums over the steps of `counters`."""
    optimizer, losses, spent = make_optimizer(args, model), [], Counter()
    batches = itertools.cycle(passages.split(1))
    steps = range(args.steps)
    for step in track(steps, "Training", console=console, disable=not console.is_terminal):
        start = counters(store)
        micro_batches = list(itertools.islice(batches, args.accumulate))
        losses.append(take_step(args, model.train(), optimizer, micro_batches))
        seconds = time.perf_counter() - start["seconds"]
        console.print(f"step {step + 1:3}/{args.steps}   loss {losses[-1]:.4f}   {seconds:.1f} s")
        is_last = step + 1 == args.steps
        is_measured = (step + 1) % MEASURE_EVERY == 0 and not is_last
        if is_last or is_measured:  # or the update, which is put off, would not be counted
            finish_updates(model.parameters())
        spent += counters(store) - start
        if is_measured:
            console.print(f"held-out loss {mean_loss(model, held_out):.4f}", style="bold")
    return {"losses": losses} | {name: spent[name] for name in counters(store)}


def counters(store: swapstore.Store | None) -> Counter:
    names = ["read_bytes", "written_bytes", "stall_seconds", "disk_busy_seconds"] * bool(store)
    stats = store and store.stats()
    return Counter({name: getattr(stats, name) for name in names}, seconds=time.perf_counter())


@torch.no_grad()
def mean_loss(model: Any, passages: Tensor) -> float:
    model.eval()
    losses = [model(row, labels=row, use_cache=False).loss.item() for row in passages.split(1)]
    return sum(losses) / len(losses)


def evaluate(
    when: str, args: argparse.Namespace, model: Any, tokenizer: Any, passages: Tensor
) -> float:
    """Prints how the model continues the prompt, and returns its loss on the passages."""
    loss = mean_loss(model, passages)
    prompt = encode(tokenizer, args.prompt)[None]
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=args.sample_tokens,
        do_sample=False,
        repetition_penalty=1.2,
    )
    sample = tokenizer.decode(output[0], skip_special_tokens=True)
    console.print(f"\n{when} training, held-out loss {loss:.4f}:", style="bold")
    console.print("".join(c if c.isprintable() or c in "\n\t" else "?" for c in sample), "\n")
    return loss


def run(args: argparse.Namespace, store: swapstore.Store | None) -> dict[str, Any]:
    text = read_text(args.text)
    args.offline = not args.random and not hub_has(args.model)
    if args.offline and not os.path.isdir(args.model) and not is_cached(args.model):
        offer_random_model(args)
    torch.manual_seed(0)
    try:
        tokenizer = load_tokenizer(args)
        passages = cut_passages(encode(tokenizer, text), args.tokens)
        model = load_model(args, store)
    except (OSError, ValueError) as error:
        raise DemoError(f"Cannot load {args.model!r}: {str(error).splitlines()[0]}") from error
    check_lengths(args, model, len(encode(tokenizer, args.prompt)))
    held_out, training = passages[:HELD_OUT], passages[HELD_OUT:]

    before = evaluate("Before", args, model, tokenizer, held_out)
    report = train(args, model, training, held_out, store)
    after = evaluate("After", args, model, tokenizer, held_out)

    state, peak = STATE_BYTES * model.num_parameters(), peak_rss()
    console.print(f"Held-out loss    {before:.4f} -> {after:.4f}")
    console.print(f"Training state   {format_size(state)} (weights, gradients, Adam's moments)")
    closing = f"{format_size(peak)} of RAM at the peak, with Python, torch and activations"
    if store:
        closing += describe_swapping(store, report, args.steps * model.num_parameters())
    console.print(f"\n{closing}.", style="bold")
    return report | {"held_out": [before, after], "state": state, "peak_rss": peak}


def describe_swapping(store: swapstore.Store, spent: dict[str, Any], updates: int) -> str:
    """Prints its totals, and returns the rest of the closing line."""
    read, written = spent["read_bytes"], spent["written_bytes"]
    console.print(f"Pool             {format_size(store.stats().host_memory)}")
    if read + written:
        speed = (read + written) / spent["disk_busy_seconds"]
        console.print(
            f"Disk             {format_size(read)} read, {format_size(written)} written, "
            f"{format_size(speed)}/s while busy"
        )
    else:
        console.print("Disk             not needed: everything fits in the pool")
    return (
        f"; {(read + written) / updates:.1f} disk bytes per parameter and step; "
        f"stalled {spent['stall_seconds'] / spent['seconds']:.0%} of the time"
    )


def peak_rss() -> int:
    # Unlike getrusage's figure, this one is not inherited from the parent process.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(dict.fromkeys(topics.values()))
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise DemoError(f"Cannot read {str(path)!r} as UTF-8 text: {error}") from error


def load_tokenizer(args: argparse.Namespace) -> Any:
    if args.random:
        return transformers.ByT5Tokenizer()  # works on bytes, so it has no files to download
    return transformers.AutoTokenizer.from_pretrained(args.model, local_files_only=args.offline)


def encode(tokenizer: Any, text: str) -> Tensor:
    return torch.tensor(tokenizer(text, add_special_tokens=False).input_ids, dtype=torch.long)


def cut_passages(tokens: Tensor, length: int) -> Tensor:
    """Rows of `length` tokens, shuffled."""
    count = len(tokens) // length
    if count <= HELD_OUT:
        raise DemoError(
            f"The text has {len(tokens)} tokens, and {(HELD_OUT + 1) * length} are needed. "
            "Give a longer text, or lower --tokens."
        )
    return tokens[: count * length].view(count, length)[torch.randperm(count)]


def check_lengths(args: argparse.Namespace, model: Any, prompt_length: int) -> None:
    if not prompt_length:
        raise DemoError("--prompt needs some text to continue.")
    limit = getattr(model.config, "max_position_embeddings", None) or math.inf
    if max(args.tokens, prompt_length + args.sample_tokens) > limit:
        raise DemoError(f"This model takes {limit} tokens. Lower --tokens or --sample-tokens.")


def hub_has(name: str) -> bool:
    """False for a folder, or without a network. One try: transformers would retry for minutes."""
    if os.path.isdir(name):
        return False
    try:
        url = huggingface_hub.hf_hub_url(name, "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=10)
    except Exception as error:  # a failed connection's type depends on the hub client's version
        refused = isinstance(error, HfHubHTTPError) and error.response.status_code < 429
        if isinstance(error, HFValidationError) or (refused and not is_cached(name)):
            raise DemoError(
                f"{name!r} is neither a folder nor a model that you can download from the hub."
            ) from error
        return False
    return True


def is_cached(name: str) -> bool:
    files = ("model.safetensors", "model.safetensors.index.json")
    return any(isinstance(huggingface_hub.try_to_load_from_cache(name, f), str) for f in files)


def offer_random_model(args: argparse.Namespace) -> None:
    console.print(f"Cannot reach the Hugging Face hub, and {args.model!r} is not downloaded yet.")
    if sys.stdin.isatty():
        with contextlib.suppress(EOFError):
            answer = input("Train a randomly initialised model instead? [Y/n] ")
            args.random = answer.strip().lower() in ("", "y", "yes")
    if not args.random:
        raise DemoError("A randomly initialised model needs no network: make demo ARGS=--random")


def random_config() -> transformers.LlamaConfig:
    """The shape of SmolLM2-135M, with bytes for tokens."""
    return transformers.LlamaConfig(
        vocab_size=384,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
    )


def default_folder() -> Path:
    """An existing one will do, since swap files have no names. /tmp is often in RAM."""
    for folder in (Path.cwd(), Path("/var/tmp"), Path.home()):
        if os.access(folder, os.W_OK) and file_system_of(folder) not in ("tmpfs", "ramfs"):
            return folder
    raise DemoError("Found no writable folder on a drive. Name one with --folder.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--text", type=Path, help="a UTF-8 file to train on (default: Python's own help topics)")
    add("--folder", help="where to swap, best on NVMe (default: here, unless that is in RAM)")
    add("--budget", default="512MiB", help="the size of the RAM pool (default: %(default)s)")
    add("--steps", type=int, default=15, help="training steps (default: %(default)s)")
    add("--accumulate", type=int, default=4, help="micro-batches in each (default: %(default)s)")
    add("--tokens", type=int, default=64, help="tokens in each of those (default: %(default)s)")
    add("--lr", type=float, default=1e-4, help="the learning rate (default: %(default)s)")
    add("--prompt", default='The "with" statement', help="what the samples start with")
    add("--sample-tokens", type=int, default=32, help="their length (default: %(default)s)")
    add("--random", action="store_true", help="a randomly initialised model: needs no network")
    add("--plain", action="store_true", help="train in RAM with plain PyTorch, for comparison")
    add("--json", type=argparse.FileType("w"), help="a file to write the losses and figures to")
    args = parser.parse_args()
    floors = {"steps": 0, "accumulate": 0, "tokens": 1, "lr": 0, "sample_tokens": 0}
    for name, floor in floors.items():
        if not floor < getattr(args, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be a number above {floor}")
    return args


def main() -> None:
    args = parse_arguments()
    transformers.logging.set_verbosity_error()
    if not console.is_terminal:
        transformers.logging.disable_progress_bar()
    try:
        if args.plain:
            report = run(args, None)
        else:
            with swapstore.Store(args.folder or default_folder(), args.budget) as store:
                report = run(args, store)
    except (DemoError, swapstore.SwapError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    if args.json:
        with args.json as file:
            json.dump(report, file)


if __name__ == "__main__":
    main()
