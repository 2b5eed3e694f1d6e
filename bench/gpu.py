"""Times one system on a GPU, and prints a line of JSON for each workload. gpu_check.py runs it.

All train the same bf16 Llama with checkpointing, clipping and fused or native AdamW. Only swapstore
keeps fp32 masters and moments, so the peers have less to do.
"""

import argparse
import contextlib
import json
import tempfile
import time

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from workload import ADAMW, MAX_NORM, VOCABULARY, kernel_counter, make_model

import swapstore

SYSTEMS = ["swapstore-ram", "torch", "fsdp2", "swapstore-disk"]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=SYSTEMS)
    for name, default in {"layers": 32, "hidden": 2048, "tokens": 4096, "steps": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--accumulate", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dir", default="/var/tmp", help="a folder on the drive to measure")
    parser.set_defaults(dtype="bf16", checkpointing=True, lora=False)
    return parser.parse_args()


def parameter_count(layers: int, hidden: int) -> int:
    return int((layers * 12.25 * hidden + 2 * VOCABULARY) * hidden)


class CopyCounter(TorchDispatchMode):
    """The bytes that torch's own copies take to a GPU and from it."""

    def __init__(self) -> None:
        super().__init__()
        self.moved = [0, 0]

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
            source = args[1] if operator is torch.ops.aten.copy_.default else args[0]
            if isinstance(source, torch.Tensor) and source.is_cpu != result.is_cpu:
                self.moved[result.is_cpu] += result.nbytes
        return result


def on_swapstore(options: argparse.Namespace, stack: contextlib.ExitStack):
    weights = 2 * parameter_count(options.layers, options.hidden)
    if options.system == "swapstore-disk":
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=options.dir))
        store = stack.enter_context(swapstore.Store(folder, weights))
    else:
        store = stack.enter_context(swapstore.Store(None))
    with swapstore.building(store, options.device, weights // 4):
        model = make_model(options, drawn_on=options.device)
    return model, swapstore.AdamW(model.parameters(), max_grad_norm=MAX_NORM, **ADAMW)


def on_torch(options: argparse.Namespace, stack: contextlib.ExitStack):
    model = make_model(options, drawn_on=options.device).to(options.device)
    if options.system == "fsdp2":
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

        on_gpu = options.device != "cpu"
        backend = "cpu:gloo" + ",cuda:nccl" * on_gpu
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        mesh = dist.device_mesh.init_device_mesh(torch.device(options.device).type, (1,))
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=on_gpu))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def clip(*arguments):
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)

    optimizer.register_step_pre_hook(clip)
    return model, optimizer


def measure(options: argparse.Namespace, model, optimizer, count: int) -> dict:
    is_ours, on_gpu = "swapstore" in options.system, options.device != "cpu"
    generator, losses = torch.Generator().manual_seed(count), []

    def micro_step(ids):
        loss = model(input_ids=ids, labels=ids).loss / count
        loss.backward()
        return loss.detach()

    def step():
        shape = count, 1, options.tokens
        batches = torch.randint(VOCABULARY, shape, generator=generator).to(options.device)
        run = swapstore.interleave if is_ours else lambda _, *rest: list(map(*rest))
        losses.append(sum(run(model, micro_step, batches)))
        optimizer.step()
        optimizer.zero_grad()

    def counters():
        if on_gpu:
            torch.cuda.synchronize()
        tier = next(model.parameters())._storage.tier if is_ours else None
        copies = [tier.uploads.moved_bytes, tier.downloads.moved_bytes] if tier else [0, 0]
        disk = sum(kernel_counter("io", f"{name}_bytes") for name in ("read", "write"))
        return time.perf_counter(), disk, *copies

    if not optimizer.state:
        step()
    with contextlib.nullcontext() if is_ours else CopyCounter() as copies:
        step()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    # Our update runs in the next step, so each timed step pays for one, as the peers' do.
    before = counters()
    for _ in range(options.steps):
        step()
    ends = zip(before, counters(), strict=True)
    seconds, disk, *moved = ((end - start) / options.steps for start, end in ends)
    up, down = moved if is_ours else copies.moved
    return {
        "system": options.system,
        "parameters": model.parameter_count,
        "micro_batches": count,
        "tokens": options.tokens,
        "step_s": seconds,
        "gpu_mib": torch.cuda.max_memory_allocated() >> 20 if on_gpu else None,
        "host_mib": kernel_counter("status", "VmHWM") >> 10,
        "up_per_parameter": up / model.parameter_count,
        "down_per_parameter": down / model.parameter_count,
        "disk_per_parameter": disk / model.parameter_count,
        "losses": [loss.item() for loss in losses],
    }


def main() -> None:
    options = parse_options()
    with contextlib.ExitStack() as stack:
        start = on_swapstore if "swapstore" in options.system else on_torch
        model, optimizer = start(options, stack)
        for count in options.accumulate:
            print(json.dumps(measure(options, model, optimizer, count)), flush=True)


if __name__ == "__main__":
    main()
