import pytest

from swapstore.checkpoint import writer


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that small models have many chunks, with tensors across their edges."""
    monkeypatch.setattr(writer, "CHUNK_BYTES", 64 << 10)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "step-1"
