import pytest


@pytest.fixture(autouse=True)
def everywhere(anywhere):
    """Each scenario runs in the pool, through the device tier's twin, and on accelerators."""
