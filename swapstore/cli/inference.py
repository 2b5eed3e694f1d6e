"""`swapstore plan --inference`: its figures and its table."""

from typing import Any

from swapstore.cli import sizing
from swapstore.cli.console import plain_console, table_of
from swapstore.sizes import format_size


def inference_plan(
    job: sizing.Job, budget: int, recommended: int, available: int, speed: int
) -> dict[str, Any]:
    model, read = job.model, sizing.token_traffic(job, budget)
    smallest, outside = sizing.smallest_budget(job), sizing.outside_pool(job, inference=True)
    problems = ["The pool is below the smallest."] * (budget < smallest)
    if budget + outside > available:
        problems.append(
            f"It needs {format_size(budget + outside)} of RAM besides the key-value cache, and "
            f"this machine has {format_size(available)} available."
        )
    return {
        "parameters": model.parameters,
        "active_parameters": model.parameters - round(model.experts * (1 - model.routed_share)),
        "precision": job.precision,
        "quantization": job.quantization,
        "batch": job.batch,
        "drives": job.drives,
        "weight_bytes": job.weight_bytes,
        "host_memory": budget,
        "smallest_host_memory": smallest,
        "recommended_host_memory": recommended,
        "outside_pool_bytes": outside,
        "cache_bytes": sizing.cache_bytes(job),
        "available_memory_bytes": available,
        "read_bytes_per_token": read,
        "bandwidth_gb_s": speed / 1e9,
        "tokens_per_second": job.batch * speed * job.drives / read if read else None,
        "fits": not problems,
        "problems": problems,
    }


def show_inference(plan: dict[str, Any]) -> None:
    size = {key: format_size(value) for key, value in plan.items() if type(value) is int}
    is_sparse = plan["active_parameters"] < plan["parameters"]
    rows = {
        "Model": f"{plan['parameters']:,} parameters in {plan['quantization'] or plan['precision']}"
        + f", {plan['active_parameters']:,} of them used by a token" * is_sparse,
        "Weights": f"{size['weight_bytes']}, which need no swap space if they are read in place",
        "Pool": f"{size['host_memory']} (smallest {size['smallest_host_memory']}, "
        f"recommended here {size['recommended_host_memory']})",
        "Outside the pool": f"about {size['outside_pool_bytes']}, and torch itself",
        "Key-value cache": f"up to {size['cache_bytes']}, on the GPU if there is one",
        "Read for a token": "nothing: it all stays in RAM",
    }
    if plan["tokens_per_second"]:
        shared = f", shared by the batch's {plan['batch']:,} sequences" * (plan["batch"] > 1)
        rows["Read for a token"] = size["read_bytes_per_token"] + shared
        rows["Tokens a second"] = (
            f"at most {plan['tokens_per_second']:.3g}, on {plan['drives']} x "
            f"{plan['bandwidth_gb_s']:.3g} GB/s"
        )
    rows["Fits"] = " ".join(["no.", *plan["problems"]]) if plan["problems"] else "yes"
    plain_console().print(table_of(rows))
