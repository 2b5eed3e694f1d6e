"""Measures frozen models: reading in place, generating, experts, and quantizing as they load.

The models are made from configs, with random weights. Each measurement is a process of its own.
"""

import argparse
import concurrent.futures
import json
import mmap
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import peft
import report
import torch
import transformers
from safetensors.torch import save_file
from test_io import fio
from workload import kernel_counter

import swapstore
from swapstore.hf import from_pretrained
from swapstore.sizes import GIB, MIB
from swapstore.store.machine import available_memory

DENSE = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16")  # 6.7B
SPARSE = transformers.Qwen3MoeConfig(
    architectures=["Qwen3MoeForCausalLM"],
    dtype="bfloat16",
    vocab_size=8192,
    hidden_size=1024,
    num_hidden_layers=4,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
)
SPARSE_POOLS = (128 * MIB, 256 * MIB, 512 * MIB, GIB)
BESIDE_THE_POOL = 3 * GIB // 2  # what a process that generates is left, for torch and the rest


def empty_model(config) -> torch.nn.Module:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def save_dense(folder: Path, config) -> None:
    """A layer to a file. Its weights are cut from one random run, since drawing is slow."""
    config.save_pretrained(folder)
    weights, files = empty_model(config).state_dict(), {}
    noise = torch.randn(2 * max(w.numel() for w in weights.values())).mul_(0.02).bfloat16()
    for name in weights:
        files.setdefault(".".join(name.split(".")[:3]) + ".safetensors", []).append(name)

    def random_like(weight):
        first = int(torch.randint(len(noise) // 2, ()))
        return noise[first : first + weight.numel()].view(weight.shape) + (weight.dim() == 1)

    for file, names in files.items():
        save_file({n: random_like(weights[n]) for n in names}, folder / file, {"format": "pt"})
    places = {name: file for file, names in files.items() for name in names}
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def save_sparse(folder: Path) -> None:
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(SPARSE).save_pretrained(folder)


def uncache(folder: Path) -> None:
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def alone(function, *arguments):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as process:
        result = process.submit(function, *arguments).result()
    print(f"{function.__name__}: {result}", flush=True)
    return result


def growth_since(resident_kib: int) -> int:
    return (kernel_counter("status", "VmHWM") - resident_kib) * 1024


def lora(folder: Path, steps: int, tokens: int) -> dict:
    empty_model(DENSE)  # for its imports
    resident, start = kernel_counter("status", "VmRSS"), time.perf_counter()
    with swapstore.Store(folder / "swap", 2 * GIB) as store:
        model = from_pretrained(folder, store, in_place=True)
        ready = time.perf_counter() - start
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        optimizer = swapstore.AdamW([p for p in model.parameters() if p.requires_grad])
        for _ in range(steps):
            ids = torch.randint(DENSE.vocab_size, (1, tokens))
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        store.flush()
        written = store.stats().written_bytes
        return {"ready_s": ready, "written": written, "above": growth_since(resident) - 2 * GIB}


class Meter(transformers.StoppingCriteria):
    """The time, and the bytes read from drives by the kernel's count, at each new token."""

    def __init__(self) -> None:
        self.marks = []

    def __call__(self, ids, scores, **_):
        self.marks.append((time.perf_counter(), kernel_counter("io", "read_bytes")))
        return torch.zeros(len(ids), dtype=torch.bool)


def generate(folder: Path, pool: int | None, untimed: int, timed: int, sample=False) -> dict:
    if pool:
        model = from_pretrained(folder, swapstore.Store(folder / "swap", pool), in_place=True)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, device_map="auto", offload_folder=folder / "offload"
        )
    torch.manual_seed(0)
    count, meter = untimed + timed, Meter()
    options = {"min_new_tokens": count, "max_new_tokens": count, "stopping_criteria": [meter]}
    ids = model.generate(torch.tensor([[5]]), do_sample=sample, **options)
    ends = zip(meter.marks[untimed - 1], meter.marks[-1], strict=True)
    seconds, read = ((end - start) / timed for start, end in ends)
    return {"token_s": seconds, "read": read, "ids": ids[0].tolist()}


def quantize(folder: Path, pool: int) -> int:
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    import bitsandbytes  # noqa: F401

    empty_model(DENSE)
    resident = kernel_counter("status", "VmRSS")
    from_pretrained(folder, swapstore.Store(folder / "swap", pool), quantization_config=config)
    return growth_since(resident) - pool


def row(measure: str, value: str, target: str, is_met: bool) -> dict[str, str]:
    return {"Measure": measure, "swapstore": value, "Target": target + ", missed" * (not is_met)}


def lora_rows(folder: Path, options: argparse.Namespace):
    result = alone(lora, folder, options.lora_steps, options.lora_tokens)
    ready, written, above = result["ready_s"], result["written"], result["above"]
    yield row("Ready to call, in a 2 GiB pool", f"{ready:.1f} s", "under 5 s", ready < 5)
    name = f"LoRA, {options.lora_tokens} tokens a step"
    yield row(f"{name}: bytes written", f"{written:,}", "none", not written)
    yield row(f"{name}: peak RAM above the pool", f"{above // MIB} MiB", "1 GiB", above <= GIB)


def generation_rows(folder: Path, options: argparse.Namespace):
    pool = sum(p.nbytes for p in empty_model(DENSE).parameters()) // 4
    fio(folder, "write")
    rounds = []
    # Holding the rest of RAM limits the page cache too, and needs no privilege.
    spare = max(MIB, available_memory() - pool - BESIDE_THE_POOL)
    with mmap.mmap(-1, spare, mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
        for _ in range(options.rounds):
            uncache(folder)
            ours, drive = alone(generate, folder, pool, 3, 4), fio(folder, "read")
            theirs = alone(generate, folder, None, 2, 2)
            rounds.append((ours["token_s"], ours["read"] / 1e9, drive, theirs["token_s"]))
    ours, read, drive, theirs = map(statistics.median, zip(*rounds, strict=True))
    speed = f"{read / ours:.2f} GB/s, {read / ours / drive:.2f} of fio's"
    yield row("`generate`: reading", speed, "0.8", read / ours >= 0.8 * drive)
    against = f'{ours:.1f} s, {theirs / ours:.2f} times as fast as `device_map="auto"`'
    yield row("`generate`: a token", against, "1.5", theirs >= 1.5 * ours)


def quantizing_rows(folder: Path, options: argparse.Namespace):
    two = 2 * max(p.nbytes for p in empty_model(DENSE).parameters())
    above = alone(quantize, folder, 512 * MIB)
    measure = "Loading as NF4: peak RAM above a 512 MiB pool"
    yield row(measure, f"{above // MIB} MiB", f"two tensors, {two // MIB} MiB", above <= two)


def expert_rows(folder: Path, options: argparse.Namespace):
    alone(save_sparse, folder := folder / "sparse")
    share = SPARSE.num_experts_per_tok / SPARSE.num_experts
    weights = empty_model(SPARSE).parameters()
    active = sum(p.nbytes * (share if p.dim() == 3 else 1) for p in weights)
    reads = [alone(generate, folder, pool, 32, 64, True)["read"] / active for pool in SPARSE_POOLS]
    pools = ", ".join(str(pool // MIB) for pool in SPARSE_POOLS)
    yield row(
        f"Experts: bytes a token over the active weights, in pools of {pools} MiB",
        ", ".join(f"{read:.2f}" for read in reads),
        "at most 1.5, and falling",
        max(reads) <= 1.5 and reads == sorted(reads, reverse=True),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    folder = os.environ.get("BENCH_DIR", "/var/tmp")
    parser.add_argument("--dir", default=folder, help="a folder on the drive to measure")
    parser.add_argument("--rounds", type=int, default=3, help="of generating")
    parser.add_argument("--lora-steps", type=int, default=2)
    parser.add_argument("--lora-tokens", type=int, default=32)
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory(dir=options.dir) as name:
        alone(save_dense, folder := Path(name), DENSE)
        for measure in (lora_rows, generation_rows, quantizing_rows, expert_rows):
            uncache(folder)
            rows += measure(folder, options)
    method = (
        f"Runs: {options.rounds} of `generate`, with medians, and 1 of the rest; "
        f"{report.machine()}; torch {torch.__version__}, transformers {transformers.__version__}."
    )
    print(report.write_section("frozen", rows, method))


if __name__ == "__main__":
    main()
