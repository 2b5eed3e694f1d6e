"""`swapstore plan` for training: its figures and its table."""

from typing import Any

from swapstore.cli.plan import advice, sizing
from swapstore.cli.plan.machine import Machine

_DAY = 86_400


def figures(job: sizing.Job, budget: int, machine: Machine) -> dict[str, Any]:
    disk, read, written = sizing.traffic(job, budget)
    seconds = (read + written) / (machine.bandwidth * job.drives)
    daily = written / seconds * _DAY / job.drives if written else 0
    job = sizing.as_run(job, budget)
    problems = machine.drive_problems(job) if disk else []
    if job.update_in_backward and job.precision == "fp16":
        problems.append("The update in backward cannot go with fp16's loss scale.")
    return {
        "trained_parameters": job.trained,
        "optimizer": "AdamW" if job.rule.name == "Adam" else job.rule.name,
        "state_bits": job.state_bits,
        "update_in_backward": job.update_in_backward,
        "interleaved": job.interleave,
        "ranks": job.ranks,
        "state_bytes": sizing.state_bytes(job),
        "frozen_bytes": job.weight_bytes if job.lora_rank else 0,
        "disk_bytes": disk,
        "free_disk_bytes": machine.free_disk,
        "activation_bytes": sizing.working_bytes(job),
        "read_bytes_per_step": read,
        "written_bytes_per_step": written,
        "step_seconds": seconds,
        "tb_written_per_day": daily / 1e12,
        "endurance_days": machine.endurance / daily if daily else None,
        "endurance_steps": machine.endurance * job.drives // written if written else None,
        "problems": problems,
    }


def rows(
    plan: dict[str, Any], size: dict[str, str], memory: dict[str, str], precision: str
) -> dict[str, str]:
    disk = f"{size['disk_bytes']}; keep room for all of the state"
    disk += " and the waiting activations" * plan["interleaved"]
    if plan["in_place_bytes"]:
        disk += f", but for the {size['in_place_bytes']} that can be read in place"
    rows = {
        "Model": f"{plan['parameters']:,} parameters in {precision}, "
        f"{plan['trained_parameters']:,} trained by {plan['optimizer']}"
        + f" with {plan['state_bits']}-bit state" * (plan["state_bits"] != 32)
        + ", in backward (no clipping or loss scale)" * plan["update_in_backward"]
        + ", interleaved" * plan["interleaved"],
        "Training state": size["state_bytes"],
        "Disk needed": disk if plan["disk_bytes"] else "none: it all stays in RAM",
        "Activations" + " of each rank" * (plan["ranks"] > 1): f"about {size['activation_bytes']}",
    } | memory
    if plan["disk_bytes"]:
        rows["Traffic a step"] = (
            f"{size['read_bytes_per_step']} read, {size['written_bytes_per_step']} written"
        )
        rows["A step takes"] = (
            f"at least {plan['step_seconds']:.3g} s, on {plan['drives']} x "
            f"{plan['bandwidth_gb_s']:.3g} GB/s"
        )
    if plan["endurance_days"]:
        rows["Wear, at that pace"] = (
            f"{plan['tb_written_per_day']:.3g} TB a day on a drive, its endurance in "
            f"{plan['endurance_days']:,.1f} days or {plan['endurance_steps']:,} steps"
        )
    return rows | advice.rows_for(plan["suggestions"])
