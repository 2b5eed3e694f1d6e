import pytest

from swapstore import kernels


@pytest.fixture(params=["portable", "AVX2", "AVX-512"])
def level(request, monkeypatch):
    if request.param not in kernels.LEVELS:
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setattr(kernels, "level", kernels.LEVELS.index(request.param))
