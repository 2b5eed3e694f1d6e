"""`swapstore plan`: its options.

outline               a model's proportions
sizing                a job's bytes and traffic
machine               whether its memory fits
advice                which settings would help
training, inference   each one's own figures; `report` has the rest
"""

import enum
import json
import math
import os
import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from swapstore.errors import ConfigError
from swapstore.sizes import parse_size


class Precision(enum.StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


class StateBits(enum.StrEnum):
    full = "32"
    half = "16"
    byte = "8"


class Quantization(enum.StrEnum):
    nf4 = "nf4"
    int8 = "int8"


def _switch(name: str, text: str) -> Any:
    return typer.Option(f"--{name}/--no-{name}", help=text, show_default=False)


def _count(text: str, most: int) -> Any:
    return typer.Option(min=1, max=most, help=text, show_default=False)


def plan(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face name or folder, or a count such as 7B.")
    ],
    config: Annotated[Path | None, typer.Option(help="Take defaults from this config.")] = None,
    precision: Annotated[Precision | None, typer.Option(help="By default the model's.")] = None,
    lora: Annotated[
        int | None, _count("Train LoRA of this rank on every linear layer.", 4096)
    ] = None,
    inference: Annotated[
        bool, typer.Option("--inference", help="Generate, and train nothing.")
    ] = False,
    quantization: Annotated[
        Quantization | None, typer.Option(help="Of a frozen model; by default its own.")
    ] = None,
    ranks: Annotated[int, _count("Ranks on the node; by default 1.", 65536)] = 1,
    batch: Annotated[int | None, _count("Sequences in a rank's micro-batch.", 1 << 20)] = None,
    sequence_length: Annotated[int, _count("By default 1024.", 1 << 24)] = 1024,
    accumulation: Annotated[int | None, _count("Micro-batches in a step.", 1 << 20)] = None,
    checkpointing: Annotated[bool, typer.Option("--checkpointing", help="Of gradients.")] = False,
    state_bits: Annotated[
        StateBits | None, typer.Option(help="The width of the optimizer's state; by default 32.")
    ] = None,
    update_in_backward: Annotated[
        bool | None, _switch("update-in-backward", "Update each weight as its gradient is made.")
    ] = None,
    interleave: Annotated[bool | None, _switch("interleave", "Of a step's micro-batches.")] = None,
    host_memory: Annotated[
        str | None, typer.Option(help="Each rank's pool; by default the recommended one.")
    ] = None,
    drives: Annotated[int | None, _count("By default the config's, or 1.", 64)] = None,
    bandwidth: Annotated[str, typer.Option(help="Of a drive, a second, mixed.")] = "3GB",
    endurance: Annotated[
        str, typer.Option(help="The writes that a drive is rated for.")
    ] = "1200TB",
    gpu_memory: Annotated[
        str | None, typer.Option(help="Of each GPU. Without it, activations count as RAM.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 if it does not fit.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Will it fit, and how fast? Nothing is allocated, and only a model's config is fetched."""
    from swapstore.cli.plan import report, sizing
    from swapstore.cli.plan.machine import Machine
    from swapstore.cli.plan.outline import outline_of
    from swapstore.store.budget import choose_budget
    from swapstore.store.machine import available_memory

    speed, rated = parse_size(bandwidth, "--bandwidth"), parse_size(endurance, "--endurance")
    on_gpu = None if gpu_memory is None else parse_size(gpu_memory, "--gpu-memory")
    outline = outline_of(model)
    given = _from_config(config, ranks, precision, outline.precision) if config else {}
    wanted = host_memory or given.get("host_memory")
    budget = choose_budget(wanted, has_drives=True) if wanted else None
    folders = given.get("folders", [])
    bits, rule = state_bits or given.get("state_bits"), given.get("rule", sizing.ADAM)
    early = _either(update_in_backward, given.get("update_in_backward"))
    if rule.name == "SGD" and not (bits or early):  # it stays torch's, whose state is wider
        rule = sizing.ADAM
    job = sizing.Job(
        outline,
        precision=str(precision or given.get("precision") or outline.precision),
        lora_rank=lora or 0,
        ranks=ranks,
        drives=drives or len(folders) or 1,
        batch=batch or given.get("batch", 1),
        sequence=sequence_length,
        accumulation=accumulation or given.get("accumulation", 1),
        checkpointing=checkpointing,
        fp32_gradients=given.get("fp32_gradients", False),
        rule=rule,
        state_bits=int(bits or 32),
        update_in_backward=early,
        interleave=_either(interleave, given.get("interleave")),
        quantization=str(quantization) if quantization else outline.quantization,
        is_inference=inference,
    )
    if job.quantization and not (lora or inference):
        raise ConfigError("Quantized weights cannot be trained. Add --lora or --inference.")
    if inference:
        training: dict[str, object] = {"--lora": lora, "--ranks": ranks > 1}
        training |= {"--accumulation": accumulation}
        training |= {"--checkpointing": checkpointing, "--state-bits": state_bits}
        training |= {"--update-in-backward": update_in_backward, "--interleave": interleave}
        if given_too := [option for option, value in training.items() if value]:
            raise ConfigError(
                f"--inference is for one process that trains nothing. Leave out {given_too[0]}."
            )
    if lora and not outline.linear_edges:
        raise ConfigError(f"{model!r} has no linear layers for --lora to adapt.")
    refusals = []
    if early and not inference and given.get("clips_and_updates_early"):
        refusals.append("update_in_backward needs the config's gradient_clipping to be 0.")
    has_drives = bool(drives or not given.get("ram_only"))
    machine = Machine(available_memory(), speed, rated, on_gpu, _free_space(folders), has_drives)
    result = report.plan_for(job, budget, machine, refusals)
    typer.echo(json.dumps(result, indent=2)) if as_json else report.show(result, job)
    raise typer.Exit(check and not result["fits"])


def _either(flag: bool | None, configured: bool | None) -> bool:
    return bool(configured if flag is None else flag)


def _from_config(path: Path, ranks: int, flag: str | None, models: str) -> dict[str, Any]:
    """The last two are precisions: the command line's, and the model's own."""
    from swapstore.engine.config.loading import load_for
    from swapstore.kernels.rules import AdamRule, LionRule, MomentRule, SGDRule

    config = load_for(path, ranks)
    _, micro, accumulation = config.batches(ranks)
    precision = flag or (models if config.precision == "fp32" else config.precision)
    choice = config.state_choice(precision, with_optimizer=True)
    name, params = (
        (config.optimizer.type, config.optimizer.params) if config.optimizer else ("", {})
    )
    rule: MomentRule = AdamRule("float32", amsgrad=bool(params.get("amsgrad")))
    if name == "Lion":
        rule = LionRule("float32")
    elif name == "SGD":
        rule = SGDRule("float32", momentum=params.get("momentum", 0))
    return {
        "precision": precision,
        "rule": rule,
        "state_bits": choice and choice.bits,
        "update_in_backward": config.swapstore.update_in_backward,
        "clips_and_updates_early": config.swapstore.update_in_backward
        and 0 < config.gradient_clipping < math.inf,
        "interleave": config.swapstore.interleave,
        "host_memory": config.swapstore.host_memory,
        "folders": [*{f for rank in range(ranks) for f in config.folders_for(rank)}],
        "ram_only": not (config.nvme_paths or config.swapstore.server),
        "batch": micro,
        "accumulation": accumulation,
        "fp32_gradients": config.data_types.grad_accum_dtype == "fp32",
    }


def _free_space(folders: list[str]) -> int | None:
    existing = (next(p for p in (Path(f), *Path(f).parents) if os.path.exists(p)) for f in folders)
    by_device = {path.stat().st_dev: shutil.disk_usage(path).free for path in existing}
    return sum(by_device.values()) if by_device else None
