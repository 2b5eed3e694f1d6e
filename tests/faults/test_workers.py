"""DataLoader workers, started while updates are pending."""

import os

import pytest
from faults.processes import inherits
from faults.training import Job
from faults.workers import Inspector
from torch.utils.data import DataLoader

from swapstore.store import blocks_of

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_hold_nothing_of_the_store(open_store, tmp_path, method):
    store = open_store("512KiB")
    job = Job(store).train(1)
    assert blocks_of(store)._runner.unfinished
    forked = method == "fork"
    data = Inspector(tmp_path, job.model[0].weight if forked else None)
    loader = DataLoader(data, None, num_workers=1 + forked, multiprocessing_context=method)
    for pid, held, refusal in loader:
        assert pid != os.getpid()
        assert not held
        assert "forked from" in refusal if forked else refusal is None
        job.train(job.steps + 1)
    assert job.steps == 4
    job.check()


def test_a_child_gets_no_copy_of_the_pool_but_can_unmap_a_closed_one(open_store):
    store = open_store()
    address = blocks_of(store).address
    assert not inherits(address)
    store.close()
    assert inherits(address)
