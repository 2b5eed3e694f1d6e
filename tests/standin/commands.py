"""Runs commands under `swapstore run`."""

import json
import os
import socket
import sys
from pathlib import Path

import programs

SCRIPTS = Path(__file__).with_name("scripts")
RUN = [sys.executable, "-m", "swapstore", "run"]
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "GLOO_SOCKET_IFNAME": "lo",
}


def run(folder, *command, pool="256KiB"):
    options = ["--nvme-path", folder / "swap", "--host-memory", pool]
    return programs.run(*RUN, *map(str, (*options, *command)), env=ENVIRONMENT, cwd=folder)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def deepspeed(ranks):
    return "deepspeed", "--num_gpus", ranks, "--master_port", free_port()


def accelerate(folder, ranks, stage, accumulation=2):
    settings = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "DEEPSPEED",
        "num_processes": ranks,
        "main_process_port": free_port(),
        "mixed_precision": "no",
        "deepspeed_config": {
            "zero_stage": stage,
            "offload_optimizer_device": "cpu",
            "gradient_accumulation_steps": accumulation,
        },
    }
    (folder / "accelerate.yaml").write_text(json.dumps(settings))
    return "accelerate", "launch", "--config_file", folder / "accelerate.yaml"


def cpu_offload(folder, stage, **more):
    auto = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = dict.fromkeys((*auto, "gradient_clipping"), "auto") | more
    config["zero_optimization"] = {"stage": stage, "offload_optimizer": {"device": "cpu"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


def result_in(folder):
    return json.loads((folder / "result.json").read_text())
