"""`swapstore top`: is it offloading, and is the disk or the compute the bottleneck?"""

import json
import time
import urllib.parse
from collections import defaultdict
from typing import Annotated, Any

import typer
from rich.live import Live
from rich.table import Table

from swapstore.cli.console import plain_console, table_of
from swapstore.errors import ConfigError, StorageError
from swapstore.sizes import MIB, format_size

_MAX_BYTES = 4 * MIB
_NEGLIGIBLE, _SATURATED = 0.15, 0.7  # shares of the time


def top(
    address: Annotated[
        str, typer.Argument(help="A metrics port, host:port or URL.", show_default=False)
    ],
    interval: Annotated[
        float, typer.Option(min=0.05, max=3600, help="Seconds to measure for, each time.")
    ] = 5,
    once: Annotated[bool, typer.Option("--once", help="Print one measurement and exit.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="The same, as JSON.")] = False,
) -> None:
    """Watch a training process or the service, through its metrics."""
    url, console = _url_for(address), plain_console()
    before = _scrape(url)
    if once or as_json or not console.is_terminal:
        time.sleep(interval)
        report = summarize(before, _scrape(url))
        typer.echo(json.dumps(report, indent=2)) if as_json else console.print(_table(report))
        return
    with Live("Measuring...", console=console) as live:
        while True:
            time.sleep(interval)
            live.update(_table(summarize(before, before := _scrape(url))))


def summarize(before: dict[str, float], now: dict[str, float]) -> dict[str, Any]:
    """Rates and a verdict from two scrapes, each added up over its labels."""

    def rate(name: str) -> float:
        return max(0, now[f"{name}_total"] - before[f"{name}_total"]) / (now["at"] - before["at"])

    accesses = rate("prefetch_hits") + rate("prefetch_misses")
    report: dict[str, Any] = {
        "read_gb_s": rate("read_bytes") / 1e9,
        "write_gb_s": rate("written_bytes") / 1e9,
        "stalled": min(1, rate("stall_seconds") / max(1, now["clients"])),
        "disk_busy": min(1, rate("disk_busy_seconds")),
        "update_cores": rate("update_seconds"),
        "prefetched": rate("prefetch_hits") / accesses if accesses else None,
    }
    sizes = "stored_bytes pool_used_bytes pool_limit_bytes disk_used_bytes disk_limit_bytes clients"
    report |= {name: int(now[name]) for name in sizes.split()}
    report["errors"] = int(now["io_errors_total"] + now["checksum_errors_total"])
    report["offloading"] = report["disk_used_bytes"] > 0
    return report | dict(zip(("bottleneck", "advice"), _verdict(report), strict=True))


def _verdict(report: dict[str, Any]) -> tuple[str, str]:
    if not report["stored_bytes"]:
        return "none", "Nothing is paged."
    if not (report["disk_busy"] or report["update_cores"] or report["stalled"]):
        return "none", "The store was idle. If a step takes longer than this, raise --interval."
    if report["stalled"] < _NEGLIGIBLE:
        return "compute", "Swapping is hidden behind the computing."
    if report["disk_busy"] > _SATURATED:
        return "disk", "More tokens a step, a larger host_memory or another drive would help."
    if report["update_cores"] > report["disk_busy"]:
        return "optimizer", "Adam is bound by the cores or by memory. More threads may help."
    return "disk", "It waits for the drives in bursts. A larger host_memory would help."


def _url_for(address: str) -> str:
    url = f"127.0.0.1:{address}" if address.isdecimal() else address
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urllib.parse.urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"{address!r} is not a port, a host:port or an http URL.")
    return url if parts.path.strip("/") else f"{url.rstrip('/')}/metrics"


def _scrape(url: str) -> dict[str, float]:
    import http.client
    import urllib.request

    from prometheus_client.parser import text_string_to_metric_families

    totals: dict[str, float] = defaultdict(float)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(url, timeout=5) as response:
            text = response.read(_MAX_BYTES).decode()
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                totals[sample.name.removeprefix("swapstore_")] += sample.value
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise StorageError(f"Cannot read metrics from {url}: {error!s:.200}.") from error
    if "build_info" not in totals:
        raise ConfigError(f"{url} has no swapstore metrics.")
    totals["at"] = time.monotonic()
    return totals


def _table(report: dict[str, Any]) -> Table:

    def used(name: str) -> str:
        amounts = (format_size(report[f"{name}_{kind}_bytes"]) for kind in ("used", "limit"))
        return " of ".join(amounts)

    prefetched = report["prefetched"]
    rows = {
        "Offloading": "yes, to disk" if report["offloading"] else "nothing is on disk",
        "Bottleneck": f"{report['bottleneck']}. {report['advice']}",
        "Stored": format_size(report["stored_bytes"]),
        "Pool": used("pool"),
        "Disk": used("disk"),
        "Traffic": f"{report['read_gb_s']:.2f} GB/s read, {report['write_gb_s']:.2f} GB/s written",
        "Time": f"{report['stalled']:.0%} stalled, drives {report['disk_busy']:.0%} busy, "
        f"Adam on {report['update_cores']:.1f} cores",
        "Prefetched in time": "" if prefetched is None else f"{prefetched:.0%}",
        "Clients": str(report["clients"] or ""),
        "I/O and checksum errors": str(report["errors"]),
    }
    return table_of(rows)
