"""Every open store's counters, for Prometheus. They are read only when it asks."""

from swapstore.metrics.endpoint import start_metrics_server

__all__ = ["start_metrics_server"]
