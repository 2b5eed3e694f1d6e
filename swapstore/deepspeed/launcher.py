"""The `deepspeed` command, over torchrun. It starts the ranks of one node."""

import argparse
import os
import re
import socket
import sys
from pathlib import Path

from swapstore.errors import ConfigError

DEEPSPEED_ENVIRONMENT_NAME = ".deepspeed_env"

_PASSED_ON = "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2"  # or the ranks would be orphaned
_LOCAL = ("localhost", "127.0.0.1")
_ON_EACH_NODE = (
    "swapstore's launcher does not log in to other nodes. Run the command on each, with --no_ssh, "
    "--num_nodes, --node_rank and --master_addr."
)


def main(arguments: list[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        torchrun = _torchrun_arguments(options)
    except ConfigError as error:
        sys.exit(f"swapstore: {error}")
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as launch

    try:
        launch(torchrun)
    except ChildFailedError as error:
        status = error.get_first_failure()[1].exitcode
        sys.exit(status if status > 0 else 128 - status)
    except SignalException as error:
        sys.exit(128 + error.sigval)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("deepspeed", description="swapstore, in DeepSpeed's place.")
    add = parser.add_argument
    add("--num_gpus", "--num_accelerators", type=int, default=-1, help="ranks on this node")
    add("-i", "--include", default="", help="the GPUs to use, as localhost:0,2")
    add("-e", "--exclude", default="", help="the GPUs to leave out")
    add("--num_nodes", type=int, default=-1)
    add("--node_rank", type=int, default=-1)
    add("-H", "--hostfile", help="only its number of hosts, and their order, are used")
    add("--no_ssh", action="store_true", help="the command is run on each node")
    add("--master_addr", default="127.0.0.1")
    add("--master_port", type=int, default=29500)
    add("--module", action="store_true", help="the script is a module's name")
    add("--no_python", action="store_true", help="the script is a program")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank to the script")
    for flag in ("--no_ssh_check", "--force_multi", "--bind_cores_to_rank"):
        add(flag, action="store_true", help="has no effect")
    add("--launcher", help="has no effect")
    add("script")
    add("arguments", nargs=argparse.REMAINDER)
    return parser


def _torchrun_arguments(options: argparse.Namespace) -> list[str]:
    if options.module and options.no_python:
        raise ConfigError("--module and --no_python do not go together.")
    hosts = _hosts_in(options.hostfile)
    nodes = options.num_nodes if options.num_nodes > 0 else len(hosts) or 1
    if nodes > 1 and options.node_rank < 0:
        raise ConfigError(_ON_EACH_NODE)
    node = max(0, options.node_rank)
    ranks = _choose_gpus(options, hosts[node : node + 1])
    for folder in (Path.home(), Path.cwd()):
        os.environ.update(_variables_in(folder / DEEPSPEED_ENVIRONMENT_NAME))
    program = [options.script]
    if not options.no_python:
        program = [sys.executable, "-u", *["-m"] * options.module, options.script]
    rank = [] if options.no_local_rank else ["--local_rank=${local_rank}"]
    # torchrun fills in that name wherever it is, and takes "$$" for "$".
    escaped = [text.replace("$", "$$") for text in (*program, *options.arguments)]
    return [
        *(f"--nnodes={nodes}", f"--node-rank={node}", f"--nproc-per-node={ranks}"),
        *(f"--master-addr={options.master_addr}", f"--master-port={options.master_port}"),
        f"--signals-to-handle={_PASSED_ON}",
        *("--no-python", "--", *escaped[: len(program)], *rank, *escaped[len(program) :]),
    ]


def _choose_gpus(options: argparse.Namespace, names: list[str]) -> int:
    """Returns the number of ranks. With no GPU there is one, unless the flags say otherwise."""
    import torch

    if sum(map(bool, (options.include, options.exclude, options.num_gpus > 0))) > 1:
        raise ConfigError("Give only one of --num_gpus, --include and --exclude.")
    if options.num_gpus > 0:
        return int(options.num_gpus)
    slots = _slots_in(options.include or options.exclude, [*names, *_LOCAL, socket.gethostname()])
    if not slots:
        return max(1, torch.cuda.device_count())
    if options.exclude:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        slots = [slot for slot in range(torch.cuda.device_count()) if slot not in slots]
    if not slots:
        raise ConfigError(f"--exclude {options.exclude} leaves no GPU.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, slots))
    return len(slots)


def _slots_in(text: str, own_names: list[str]) -> list[int]:
    if not text:
        return []
    nodes = [re.fullmatch(r"([^:]+)(?::(\d+(?:,\d+)*))?", part) for part in text.split("@")]
    if not all(nodes):
        raise ConfigError(f"{text!r} is not a list of hosts and GPUs, such as localhost:0,2.")
    for node in nodes:
        if node and node[1] in own_names:
            return sorted({int(slot) for slot in (node[2] or "").split(",") if slot})
    raise ConfigError(f"{text!r} does not name this node. {_ON_EACH_NODE}")


def _hosts_in(hostfile: str | None) -> list[str]:
    """As in DeepSpeed, a file that is not there means this node alone."""
    return [line.split()[0] for line in _lines_of(Path(hostfile))] if hostfile else []


def _variables_in(path: Path) -> dict[str, str]:
    pairs = [line.partition("=") for line in _lines_of(path)]
    return {name.strip(): value for name, equals, value in pairs if equals and name.strip()}


def _lines_of(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines() if path.is_file() else []
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read {str(path)!r}: {error}.") from error
    return [line for line in map(str.strip, lines) if line and not line.startswith("#")]


if __name__ == "__main__":
    main()
