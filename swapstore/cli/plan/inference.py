"""`swapstore plan --inference`: its figures and its table."""

from typing import Any

from swapstore.cli.plan import advice, sizing
from swapstore.cli.plan.machine import Machine


def figures(job: sizing.Job, budget: int, machine: Machine) -> dict[str, Any]:
    model, read = job.model, sizing.token_traffic(job, budget)
    return {
        "active_parameters": model.parameters - round(model.experts * (1 - model.routed_share)),
        "batch": job.batch,
        "weight_bytes": job.weight_bytes,
        "cache_bytes": sizing.working_bytes(job),
        "read_bytes_per_token": read,
        "tokens_per_second": job.batch * machine.bandwidth * job.drives / read if read else None,
        "problems": machine.drive_problems(job) if read else [],
    }


def rows(
    plan: dict[str, Any], size: dict[str, str], memory: dict[str, str], precision: str
) -> dict[str, str]:
    is_sparse = plan["active_parameters"] < plan["parameters"]
    rows = {
        "Model": f"{plan['parameters']:,} parameters in {precision}"
        + f", {plan['active_parameters']:,} of them used by a token" * is_sparse,
        "Weights": size["weight_bytes"]
        + ", which need no swap space if they are read in place" * bool(plan["in_place_bytes"]),
        "Key-value cache": f"up to {size['cache_bytes']}",
        **memory,
        "Read for a token": "nothing: it all stays in RAM",
    }
    if plan["tokens_per_second"]:
        shared = f", shared by the batch's {plan['batch']:,} sequences" * (plan["batch"] > 1)
        rows["Read for a token"] = size["read_bytes_per_token"] + shared
        rows["Tokens a second"] = (
            f"at most {plan['tokens_per_second']:.3g}, on {plan['drives']} x "
            f"{plan['bandwidth_gb_s']:.3g} GB/s"
        )
    return rows | advice.rows_for(plan["suggestions"])
