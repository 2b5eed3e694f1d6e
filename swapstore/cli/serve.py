"""`swapstore serve`."""

import contextlib
import logging
import resource
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from swapstore.errors import ConfigError
from swapstore.log import logger
from swapstore.sizes import format_size, parse_size


def serve(
    nvme_path: Annotated[
        list[Path],
        typer.Option(help="A folder on a drive; repeat it for each.", show_default=False),
    ],
    socket: Annotated[Path, typer.Option(help="Where clients connect.", show_default=False)],
    host_memory: Annotated[
        str | None, typer.Option(help="The pool. By default a quarter of the available memory.")
    ] = None,
    metrics_port: Annotated[int | None, typer.Option(help="Serve Prometheus metrics.")] = None,
    metrics_addr: Annotated[str, typer.Option(help="The address for metrics.")] = "127.0.0.1",
    max_clients: Annotated[int, typer.Option(min=1, max=1024, help="At once.")] = 64,
    client_limit: Annotated[
        str | None, typer.Option(help="The most that one client may store. By default, all.")
    ] = None,
) -> None:
    """Share this node's drives and one pool among this user's processes."""
    from swapstore.metrics import start_metrics_server
    from swapstore.service import sockets
    from swapstore.service.server import Server, notify_systemd
    from swapstore.store import BlockStore
    from swapstore.store.budget import default_budget, warn_if_too_large
    from swapstore.store.machine import available_memory, usable_cores

    logging.basicConfig(format="swapstore: %(message)s", level=logging.INFO)
    limit = None if client_limit is None else parse_size(client_limit, "--client-limit")
    # It serves the whole node, even where a rank's script starts it.
    available = available_memory()
    if host_memory is None:
        budget = default_budget(available, has_drives=True)
    else:
        budget = parse_size(host_memory, "--host-memory")
    if budget > (spare := available_memory(hard_only=True)):
        raise ConfigError(
            f"--host-memory is {format_size(budget)}, all of which the service may take at once, "
            f"and {format_size(spare)} is available."
        )
    warn_if_too_large(budget, available)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with contextlib.ExitStack() as stack:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # until it is serving
        listener = stack.enter_context(sockets.listening(path := sockets.resolve(socket)))
        if metrics_port is not None:
            metrics = stack.enter_context(start_metrics_server(metrics_port, metrics_addr))
            logger.info("Metrics are at http://%s:%d/metrics", metrics_addr, metrics.port)
        store = BlockStore(nvme_path, budget, usable_cores(), shared=True)
        stack.callback(store.close)
        server = Server(store, max_clients, limit)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: server.stop())
        logger.info(
            "Serving a %s pool, %s, and %s (I/O: %s) at %r",
            format_size(store.budget),
            "pinned" if store.arena.locked else "not pinned (see ulimit -l)",
            *(", ".join(map(repr, store.folders)), store.io_method, str(path)),
        )
        notify_systemd("READY=1")
        server.run(listener)
        notify_systemd("STOPPING=1")
