"""One timed training run of a Llama-shaped model under one system, reported as a line of JSON.

All systems get the same weights, batches, AdamW settings and clipping, so their losses must agree.
Steps are timed end to end, so an update deferred into the next forward pass is paid for.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.initialization import no_init_weights

VOCABULARY = 8192
UNTIMED_STEPS = 2
ADAMW = {"lr": 1e-4, "weight_decay": 0.01}
MAX_NORM = 1.0


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=["torch", "deepspeed", "swapstore", "service"])
    counts = {"layers": 24, "hidden": 1024, "tokens": 32, "steps": 7, "accumulate": 1}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--host-memory", default="512MiB")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--device-memory", help="swapstore's budget on the GPU")
    parser.add_argument("--sub-group", type=float, default=1e7, help="DeepSpeed's sub_group_size")
    parser.add_argument("--reflow", action="store_true", help="DeepSpeed's fastest 16-bit mode")
    parser.add_argument("--interleave", action="store_true", help="swapstore's micro-batches")
    parser.add_argument("--no-clip", action="store_true", help="of the gradients' norm")
    parser.add_argument("--state-bits", type=int, help="of Adam's moments; DeepSpeed has 16")
    parser.add_argument("--update-in-backward", action="store_true", help="swapstore's")
    parser.add_argument("--checkpointing", action="store_true", help="of each layer's activations")
    parser.add_argument("--lora", action="store_true", help="train adapters on a frozen model")
    parser.add_argument("--dir", default="/var/tmp", help="a folder on the drive to measure")
    return parser.parse_args()


def kernel_counter(file: str, name: str, pid: int | str = "self") -> int:
    return int(re.search(rf"^{name}:\s*(\d+)", Path(f"/proc/{pid}", file).read_text(), re.M)[1])


def swap_space(folder: str, pid: int) -> int:
    """What the file system has given to a process's open files there, named or not."""
    sizes = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # the listing's own descriptor
            if link.readlink().is_relative_to(Path(folder).resolve()):
                status = link.stat()
                sizes[status.st_ino] = 512 * status.st_blocks
    return sum(sizes.values())


def make_model(
    options: argparse.Namespace, gathered=contextlib.nullcontext, drawn_on="cpu"
) -> torch.nn.Module:
    shape = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=options.hidden,
        intermediate_size=options.hidden * 11 // 4,
        num_attention_heads=options.hidden // 64,
        num_hidden_layers=options.layers,
        use_cache=False,
    )
    torch.set_default_dtype({"fp32": torch.float32, "bf16": torch.bfloat16}[options.dtype])
    with no_init_weights():
        model = LlamaForCausalLM(shape)
    torch.set_default_dtype(torch.float32)
    model.parameter_count = 0
    # Seeded by name, so that every system gets the same weights.
    for name, parameter in model.named_parameters():
        generator = torch.Generator(drawn_on).manual_seed(zlib.crc32(name.encode()))
        with torch.no_grad(), gathered(parameter):
            centre = 1 if parameter.dim() == 1 else 0
            noise = torch.randn(parameter.shape, generator=generator, device=drawn_on)
            parameter.copy_((noise * 0.02 + centre).to(parameter.dtype))
            model.parameter_count += parameter.numel()
    if options.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if options.lora:
        import peft

        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    return model


def offload_config(options: argparse.Namespace, folder: str) -> dict:
    offload = {
        section: {"device": "nvme", "nvme_path": folder}
        for section in ("offload_param", "offload_optimizer")
    }
    return {
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "gradient_clipping": 0 if options.no_clip else MAX_NORM,
        "gradient_accumulation_steps": options.accumulate,
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": options.dtype == "bf16"},
        "zero_optimization": {"stage": 3, **offload},
    }


@contextlib.contextmanager
def swapping_process(options: argparse.Namespace, folder: str):
    """Yields the id of the process that does the I/O."""
    if options.system != "service":
        yield os.getpid()
        return
    command = [sys.executable, "-m", "swapstore", "serve", "--socket", f"{folder}/socket"]
    command += ["--nvme-path", folder, "--host-memory", options.host_memory]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as daemon:
        try:
            daemon.stderr.readline()  # it is ready
            yield daemon.pid
        finally:
            daemon.terminate()


def on_swapstore(options: argparse.Namespace, folder: str):
    import swapstore

    if options.system == "service":
        store = swapstore.connect(f"{folder}/socket")
    else:
        store = swapstore.Store(folder, options.host_memory)
    with swapstore.building(store, options.device, options.device_memory):
        model = make_model(options)
    own = {"state_bits": options.state_bits or 32, "update_in_backward": options.update_in_backward}
    config = offload_config(options, folder) | {"swapstore": own}
    return model, swapstore.initialize(model=model, config=config)[0]


def on_deepspeed(options: argparse.Namespace, folder: str):
    """Tuned for speed, at the cost of memory: pipelined, with many large buffers."""
    with socket.create_server(("127.0.0.1", 0)) as free_port:
        os.environ["MASTER_PORT"] = str(free_port.getsockname()[1])
    os.environ.update(MASTER_ADDR="127.0.0.1", WORLD_SIZE="1", RANK="0", LOCAL_RANK="0")
    os.environ["DS_ACCELERATOR"] = options.device
    import deepspeed

    config = offload_config(options, folder) | {"aio": {"block_size": 2**20, "queue_depth": 32}}
    zero = config["zero_optimization"]
    zero |= {
        "sub_group_size": options.sub_group,
        "reduce_bucket_size": 1e7,
        "stage3_prefetch_bucket_size": 1e7,
        "stage3_max_live_parameters": 3e7,
        "stage3_max_reuse_distance": 0,
        "stage3_param_persistence_threshold": 1e4,
    }
    largest = VOCABULARY * options.hidden
    zero["offload_param"] |= {"max_in_cpu": 0, "buffer_size": largest, "buffer_count": 16}
    zero["offload_optimizer"] |= {"pipeline_read": True, "pipeline_write": True, "buffer_count": 12}
    if options.reflow:
        zero["reflow"] = {}
        config["timers"] = {"throughput": {"enabled": False}}  # which needs a GPU under Reflow
    if options.state_bits:
        config["bf16"] |= {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = make_model(options, lambda p: deepspeed.zero.GatheredParameters(p, modifier_rank=0))
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    return model, engine[0]


def trainer(options: argparse.Namespace, folder: str):
    """Returns the model, and a function that takes one step on a list of micro-batches."""
    if options.system == "torch":
        model = make_model(options).to(options.device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

        def plain_step(batches):
            for ids in batches:
                loss = model(input_ids=ids, labels=ids).loss
                (loss / len(batches)).backward()
                yield loss.item()
            if not options.no_clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()

        return model, plain_step

    start = on_deepspeed if options.system == "deepspeed" else on_swapstore
    model, engine = start(options, folder)

    def micro_step(ids):
        loss = engine(input_ids=ids, labels=ids).loss
        engine.backward(loss)
        engine.step()
        return loss.item()

    if options.interleave:
        import swapstore

        return model, lambda batches: swapstore.interleave(engine, micro_step, batches)
    return model, lambda batches: map(micro_step, batches)


def main() -> None:
    options = parse_options()
    after_imports = kernel_counter("status", "VmRSS")
    generator = torch.Generator().manual_seed(1)
    losses, clock, traffic = [], [], []
    with (
        tempfile.TemporaryDirectory(dir=options.dir) as folder,
        swapping_process(options, folder) as pid,
    ):
        model, step = trainer(options, folder)
        for _ in range(options.steps):
            shape, count = (1, options.tokens), options.accumulate
            batches = [torch.randint(VOCABULARY, shape, generator=generator) for _ in range(count)]
            losses += step([ids.to(options.device) for ids in batches])
            if options.device == "cuda":
                torch.cuda.synchronize()
            clock.append(time.perf_counter())
            traffic.append([kernel_counter("io", f"{n}_bytes", pid) for n in ("read", "write")])
        swap_bytes = swap_space(folder, pid)
    times = [end - start for start, end in itertools.pairwise(clock[UNTIMED_STEPS - 1 :])]
    ends = zip(traffic[UNTIMED_STEPS - 1], traffic[-1], strict=True)
    read, written = ((end - start) / len(times) / model.parameter_count for start, end in ends)
    report = {
        "parameters": model.parameter_count,
        "tensors": len(list(model.parameters())),
        "step_s": statistics.mean(times),
        "bytes_per_parameter": read + written,
        "read_per_parameter": read,
        "swap_per_parameter": swap_bytes / model.parameter_count,
        "peak_mib": (kernel_counter("status", "VmHWM") - after_imports) // 1024,
        "losses": losses,
        "device": torch.cuda.get_device_name() if options.device == "cuda" else "the CPU",
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
