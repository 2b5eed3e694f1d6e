"""`start_metrics_server`."""

from typing import Any, Self

from swapstore.errors import ConfigError, StorageError
from swapstore.threads import THREAD_ADVICE


class MetricsServer:
    """Serves metrics from a background thread until it is closed, or the process ends."""

    def __init__(self, server: Any) -> None:
        self.port: int = server.server_port
        self._server = server

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def start_metrics_server(port: int, addr: str = "127.0.0.1") -> MetricsServer:
    """Serves the counters of this process's stores at `/metrics`. Port 0 picks a free one."""
    from prometheus_client import CollectorRegistry, start_http_server

    from swapstore.metrics.collector import StoreCollector

    if type(port) is not int or not 0 <= port <= 65535:
        raise ConfigError(f"The metrics port {port!r} is not a number between 0 and 65535.")
    if not (isinstance(addr, str) and addr):
        raise ConfigError(f'addr={addr!r} is not an address. "0.0.0.0" means all interfaces.')
    registry = CollectorRegistry()
    registry.register(StoreCollector())
    try:
        server, _ = start_http_server(port, addr, registry)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot serve metrics on {addr} port {port}: {error}. Choose another port or address."
        ) from error
    except (RuntimeError, MemoryError) as error:
        raise StorageError(f"Cannot start the metrics server's thread. {THREAD_ADVICE}") from error
    return MetricsServer(server)
