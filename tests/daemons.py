"""The service for tests: on a thread of this process, or as the real command."""

import contextlib
import re
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from swapstore.service import sockets
from swapstore.service.server import SHARES, Server
from swapstore.store import BlockStore, blocks_of

_served = {}  # by socket


@contextlib.contextmanager
def serving(nvme_path, host_memory, shares=SHARES, server=None, **options):
    """Yields the socket."""
    folders = nvme_path if isinstance(nvme_path, list) else [nvme_path]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "socket")
        with sockets.listening(path) as listener:
            _served[path] = store = BlockStore(folders, host_memory, 2, shared=True, **options)
            daemon = Server(store, shares=shares, **server or {})
            thread = threading.Thread(target=daemon.run, args=(listener,))
            thread.start()
            try:
                yield path
            finally:
                daemon.stop()
                sockets.dial(path, 1).close()  # so that it notices at once
                thread.join()
                del _served[path]


def engine_of(store):
    """The BlockStore behind a store, once it has heard all that its client has to say."""
    blocks = blocks_of(store)
    if isinstance(blocks, BlockStore):
        return blocks
    store.stats()
    return _served[blocks._connection._path]


class Daemon:
    """`swapstore serve`, as a context that ends it."""

    def __init__(self, folder, *options, host_memory="12MiB", **popen):
        self.socket = folder / "socket"
        self.command = [sys.executable, "-m", "swapstore", "serve", "--socket", self.socket]
        self.command += ["--nvme-path", folder / "swap", "--host-memory", host_memory]
        self.process = subprocess.Popen(
            [*self.command, "--metrics-port", "0", *options],
            stderr=subprocess.PIPE,
            text=True,
            **popen,
        )
        self.log = ""
        while "Serving" not in self.log and (line := self.process.stderr.readline()):
            self.log += line
        assert "Serving" in self.log, self.log
        self.port = int(re.search(r":(\d+)/metrics", self.log)[1])
        self._reader = threading.Thread(target=self._read_log)
        self._reader.start()

    def _read_log(self):
        for line in self.process.stderr:
            self.log += line

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        self._reader.join()
        assert "Traceback" not in self.log, self.log


def metrics_text(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=10) as response:
        return response.read().decode()


def scrape(port):
    """Each metric's sum over its labels."""
    totals = defaultdict(float)
    for family in text_string_to_metric_families(metrics_text(port)):
        for sample in family.samples:
            totals[sample.name.removeprefix("swapstore_")] += sample.value
    return totals


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result
