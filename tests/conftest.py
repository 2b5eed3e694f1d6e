import contextlib
import ctypes
import functools
import os
import signal
from pathlib import Path

import mock_device
import pytest
import torch
from daemons import serving
from device_twin import Twin

import swapstore
from swapstore.paging import device
from swapstore.paging.device.tier import Tier
from swapstore.paging.storage import copy_limit
from swapstore.store.residency import Residency

TESTS = Path(__file__).parent
COSTLY = set((TESTS / "costly.txt").read_text().splitlines())
# They take minutes, so they start first.
LONGEST = ("test_three_ranks", "test_each_route")
# Every scenario runs in the pool. Its other variants wait for `make test-all`, except in these.
ALWAYS_SERVED = ("test_training.py", "test_our_adam.py", "test_resident.py")
ALWAYS_ON_THE_TWIN = (*ALWAYS_SERVED, "test_loops.py", "test_large.py")
COSTLY_ON_THE_TWIN = "test_bookkeeping_stays_bounded"


def pytest_configure(config):
    # Engines and trainers would take a GPU, where all the other tests mean the CPU.
    if not config.option.markexpr.startswith("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # A shell starts background jobs with Ctrl-C ignored, and tests that send it would hang.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    seen = set()
    for item in items:
        name = f"{item.path.relative_to(TESTS)}::{item.originalname}"
        if is_repeat(item) or name in COSTLY or (f"{name}[]" in COSTLY and name in seen):
            item.add_marker(pytest.mark.repeat)
        if not {mark.name for mark in item.iter_markers()} & {"repeat", "mock", "gpu"}:
            seen.add(name)
    yield  # which deselects by marker
    stretch = len(items) // getattr(config, "workerinput", {}).get("workercount", 1)
    longest = [item for item in items if item.name.startswith(LONGEST)]
    for number, item in enumerate(longest):  # each worker begins with a stretch of the list
        items.remove(item)
        items.insert(number * stretch, item)


def is_repeat(item):
    kind = variant_of(item).get("anywhere")
    if kind == "twin":
        return item.path.name not in ALWAYS_ON_THE_TWIN or item.originalname == COSTLY_ON_THE_TWIN
    return kind == "service" and item.path.name not in ALWAYS_SERVED


def variant_of(item):
    return getattr(getattr(item, "callspec", None), "params", {})


@pytest.fixture(autouse=True)
def poison_vacated_memory(monkeypatch):
    """Fills whatever leaves the pool with NaNs, so that a use after its lease shows."""
    vacate = Residency._vacate

    def poisoning(self, segment):
        ctypes.memset(self.address_of(segment), 0xFF, segment.size)
        return vacate(self, segment)

    monkeypatch.setattr(Residency, "_vacate", poisoning)


@pytest.fixture
def own_signals():
    """Puts back the handlers that the test replaces."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def open_store(request, tmp_path):
    """Opens stores on a real disk, and closes them after the test.

    In a test's "service" variant each is the only client of a daemon that runs on a thread.
    """
    variant = variant_of(request.node)
    served = "service" in (variant.get("anywhere"), variant.get("either_store"))
    with contextlib.ExitStack() as stack:

        def opener(host_memory="1MiB", nvme_path=tmp_path / "swap", **options):
            if served and nvme_path:
                socket = stack.enter_context(serving(nvme_path, host_memory, shares=1, **options))
                return stack.enter_context(swapstore.connect(socket))
            return stack.enter_context(swapstore.Store(nvme_path, host_memory, **options))

        yield opener


@pytest.fixture(params=["embedded", "service"])
def either_store(request):
    _skip_if_marked(request)


TWIN = pytest.param("twin", marks=pytest.mark.twin)
MOCK = pytest.param("mock", marks=pytest.mark.mock)
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=[TWIN, CUDA])
def card(request, monkeypatch):
    """As `accelerator`, but torch's default device stays the CPU, as it does in most programs."""
    for where in _computing_on(request, monkeypatch):
        torch.set_default_device(None)
        yield where


@pytest.fixture(params=[TWIN, MOCK, CUDA])
def accelerator(request, monkeypatch):
    """A device with a tier, which is torch's default device for the test.

    "twin" gives the CPU a tier. "mock" is the same twin under another device's label.
    """
    yield from _computing_on(request, monkeypatch)


@pytest.fixture(params=["pool", TWIN, "service", MOCK, CUDA])
def anywhere(request, monkeypatch):
    """As `accelerator`, and also the plain CPU, which computes in its own pool or the service's."""
    yield from _computing_on(request, monkeypatch)


def _skip_if_marked(request):
    for marker in request.node.iter_markers("not_on"):
        if request.param in marker.args:
            pytest.skip(marker.kwargs["reason"])


def _computing_on(request, monkeypatch):
    kind = request.param
    _skip_if_marked(request)
    if kind == "twin":
        monkeypatch.setitem(device.BACKENDS, "cpu", Twin)
    elif kind == "mock":
        mock_device.install()
        twin = functools.partial(Twin, host_view=mock_device.as_cpu)
        monkeypatch.setitem(device.BACKENDS, "mock", twin)
    elif kind == "cuda":
        if not torch.cuda.is_available():
            pytest.fail("torch sees no GPU")
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)

    # By default as large as the pool, so that a test pages on the device if it does in the pool.
    def sized_tier(blocks, backend, budget, **options):
        return Tier(blocks, backend, budget or copy_limit(blocks), **options)

    monkeypatch.setattr(device, "Tier", sized_tier)
    if kind in ("pool", "twin", "service"):
        yield torch.device("cpu")
        return
    torch.set_default_device(kind)
    yield device.resolve(kind)
    torch.set_default_device(None)
