"""A whole plan, as the values that `--json` prints and as a table."""

from typing import Any

from swapstore.cli.console import plain_console, table_of
from swapstore.cli.plan import advice, inference, sizing, training
from swapstore.cli.plan.machine import Machine
from swapstore.sizes import format_size


def plan_for(
    job: sizing.Job, budget: int | None, machine: Machine, refusals: list[str]
) -> dict[str, Any]:
    budget = budget or machine.recommended_budget(job)
    own = (inference if job.is_inference else training).figures(job, budget, machine)
    problems = refusals + machine.memory_problems(job, budget) + own.pop("problems")
    return {
        "parameters": job.model.parameters,
        "precision": job.precision,
        "quantization": job.quantization,
        **own,
        "in_place_bytes": job.in_place_bytes,
        "host_memory": budget,
        "smallest_host_memory": sizing.smallest_budget(job),
        "recommended_host_memory": machine.recommended_budget(job),
        "outside_pool_bytes": sizing.outside_pool(job),
        "memory_bytes": job.ranks * (budget + machine.beside_pool(job)),
        "available_memory_bytes": machine.memory,
        "gpu_bytes": machine.on_gpu(job),
        "drives": job.drives,
        "bandwidth_gb_s": machine.bandwidth / 1e9,
        "suggestions": advice.suggestions(job, budget, machine),
        "fits": not problems,
        "problems": problems,
    }


def show(plan: dict[str, Any], job: sizing.Job) -> None:
    size = {key: format_size(value) for key, value in plan.items() if type(value) is int}
    working = "the cache" if job.is_inference else "the activations"
    memory = {
        "Pool" + " of each rank" * (job.ranks > 1): f"{size['host_memory']} (smallest "
        f"{size['smallest_host_memory']}, recommended here {size['recommended_host_memory']})",
        "RAM in all": f"about {size['memory_bytes']} of the {size['available_memory_bytes']} "
        f"available, with torch{'' if plan['gpu_bytes'] else f' and {working}'}",
        "On the GPU": f"at least {size['gpu_bytes']}, with {working}" if plan["gpu_bytes"] else "",
    }
    precision = job.quantization or job.precision
    precision += f" (its experts in {job.precision})" * bool(job.quantization and job.model.experts)
    rows = (inference if job.is_inference else training).rows(plan, size, memory, precision)
    if job.interleave and not plan.get("interleaved", True):
        why = "there are several ranks" if job.ranks > 1 else "it would save nothing"
        rows["Model"] += f"; not interleaved, since {why}"
    unchecked = plan["fits"] and plan.get("disk_bytes") and plan["free_disk_bytes"] is None
    verdict = " ".join(["no.", *plan["problems"]]) if plan["problems"] else "yes"
    plain_console().print(
        table_of(rows | {"Fits": verdict + ", given that much disk" * bool(unchecked)})
    )
