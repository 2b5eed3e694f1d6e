"""Starts a program of this folder under torchrun, on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]


def start(program, *arguments, ranks, nodes=1):
    """Returns one agent for each node."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--nnodes {nodes} --nproc-per-node {ranks // nodes} --master-addr 127.0.0.1"
    command = [sys.executable, "-m", "torch.distributed.run", *options.split()]
    command += ["--master-port", str(port)]
    return [
        subprocess.Popen(
            [
                *command,
                "--node-rank",
                str(node),
                "-m",
                f"distributed.{program}",
                *map(str, arguments),
            ],
            env=os.environ | {"PYTHONPATH": str(TESTS), "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node in range(nodes)
    ]


def finish(agents, seconds):
    """Each agent's exit status, and all that they printed."""
    try:
        output = "".join(agent.communicate(timeout=seconds)[0] for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()  # which an agent passes on to its ranks
    return [agent.returncode for agent in agents], output


def run(program, *arguments, **layout):
    statuses, output = finish(start(program, *arguments, **layout), seconds=700)
    assert not any(statuses), output[-8000:]
    return output
