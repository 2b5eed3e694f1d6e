import ctypes

import pytest

import swapstore
from swapstore.store.residency import Residency


@pytest.fixture(autouse=True)
def poison_vacated_memory(monkeypatch):
    """Fills whatever leaves the pool with NaNs, so that a use after its lease shows."""
    vacate = Residency._vacate

    def poisoning(self, segment):
        ctypes.memset(self.address_of(segment), 0xFF, segment.size)
        return vacate(self, segment)

    monkeypatch.setattr(Residency, "_vacate", poisoning)


@pytest.fixture
def open_store(tmp_path):
    """Opens stores on a real disk, and closes them after the test."""
    stores = []

    def opener(host_memory="1MiB", nvme_path=tmp_path / "swap", **options):
        stores.append(swapstore.Store(nvme_path, host_memory, **options))
        return stores[-1]

    yield opener
    for store in stores:
        store.close()
