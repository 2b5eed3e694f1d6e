"""The settings that would lower a plan's traffic, each tried by itself."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from swapstore.cli.plan import sizing
from swapstore.cli.plan.machine import Machine
from swapstore.sizes import MIB

_WORTHWHILE = 1.05


def suggestions(job: sizing.Job, budget: int, machine: Machine) -> list[dict[str, Any]]:
    """The best first. `gain` divides the traffic, and `life` multiplies the steps a drive lasts."""
    read, written = _moved(job, budget)
    found = []
    for setting, cost, other, pool in _alternatives(job, budget, machine) if read else ():
        new_read, new_written = _moved(other, pool)
        fits = len(machine.memory_problems(other, pool)) <= len(
            machine.memory_problems(job, budget)
        )
        if fits and read + written >= _WORTHWHILE * (new_read + new_written):
            found.append(
                {
                    "setting": setting,
                    "cost": cost,
                    "read_bytes": new_read,
                    "written_bytes": new_written,
                    "gain": _ratio(read + written, new_read + new_written),
                    "life": _ratio(written, new_written) if written else 1.0,
                }
            )
    return sorted(found, key=lambda each: each["read_bytes"] + each["written_bytes"])


def describe(suggestion: dict[str, Any]) -> str:
    gain, life = suggestion["gain"], suggestion["life"]
    effects = ["no traffic at all" if gain is None else f"{gain:.2f} times less traffic"]
    if life is None:
        effects.append("no wear")
    elif abs(life - 1) > 0.02:
        effects.append(f"a drive lasts {life:.2f} times as many steps")
    cost = f" ({suggestion['cost']})" * bool(suggestion["cost"])
    return f"{suggestion['setting']}: {', and '.join(effects)}{cost}"


def rows_for(suggestions: list[dict[str, Any]]) -> dict[str, str]:
    best, *others = [*map(describe, suggestions)] or [""]
    return {"Would help most": best, "Would also help": "\n".join(others)}


def _ratio(before: int, after: int) -> float | None:
    return before / after if after else None


def _moved(job: sizing.Job, budget: int) -> tuple[int, int]:
    if job.is_inference:
        return sizing.token_traffic(job, budget) // job.batch, 0
    return sizing.traffic(job, budget)[1:]


def _alternatives(
    job: sizing.Job, budget: int, machine: Machine
) -> Iterator[tuple[str, str, sizing.Job, int]]:
    def trying(setting: str, cost: str, **changes: Any) -> tuple[str, str, sizing.Job, int]:
        return setting, cost, replace(job, **changes), budget

    if (larger := machine.largest_budget(job)) > budget:
        yield f"--host-memory {larger // MIB}MiB", "", job, larger
    if job.precision == "fp32":
        yield trying("--precision bf16", "rounds the weights", precision="bf16")
    if (job.is_inference or job.lora_rank) and job.quantization != "nf4":
        yield trying("--quantization nf4", "approximates", quantization="nf4")
    if job.is_inference:
        yield trying(f"--batch {2 * job.batch}", "for each token", batch=2 * job.batch)
        return
    if job.accumulation > 1 and job.ranks == 1:
        yield trying("--interleave", "", interleave=True)
        if not job.checkpointing:
            setting = "--interleave " * (not job.interleave) + "--checkpointing"
            yield trying(setting, "a third more computing", interleave=True, checkpointing=True)
    yield trying("--state-bits 8", "approximates", state_bits=8)
    if job.precision != "fp16":
        yield trying("--update-in-backward", "no clipping", update_in_backward=True)
