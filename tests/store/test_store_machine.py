"""Store against a dictionary."""

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from store.books import check_books, check_empty
from store.machines import SETUPS, fractions, run_machine, seeds, store_options
from store.raw import noise, same

from swapstore import BudgetError, Store
from swapstore.store import blocks_of

keys = st.integers(0, 11)


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, folders, budget, backend, totals):
        super().__init__()
        self.store = Store(folders or None, budget, io_backend=backend)
        self.blocks = blocks_of(self.store)
        self.has_drives = bool(folders)
        self.model = {}
        self.totals = totals

    @initialize(first=st.lists(fractions, min_size=4, max_size=8))
    def start(self, first):
        for key, fraction in enumerate(first):
            self.put(key, fraction, key, as_tensor=False)

    @rule(key=keys, fraction=fractions, seed=seeds, as_tensor=st.booleans())
    def put(self, key, fraction, seed, as_tensor):
        data = noise(int(fraction * self.blocks.capacity) + seed % 7, seed)
        held = sum(segment.size for segment in {block.segment for block in self.blocks._blocks})
        try:
            self.store.put(key, torch.from_numpy(data) if as_tensor else data)
        except BudgetError:
            assert not self.has_drives
            assert held + len(data) + self.blocks.geometry.request_size > self.blocks.capacity
        else:
            self.model[key] = data

    @rule(key=keys)
    def get(self, key):
        assert (key in self.store) == (key in self.model)
        if key in self.model:
            assert same(np.asarray(self.store.get(key)), self.model[key])
        else:
            with pytest.raises(KeyError):
                self.store.get(key)

    @rule(times=st.integers(1, 3))
    def scan(self, times):
        for key in list(self.model) * times:
            self.get(key)

    @rule(key=keys)
    def delete(self, key):
        if self.model.pop(key, None) is not None:
            self.store.delete(key)

    @rule(wanted=st.lists(keys, max_size=6))
    def prefetch(self, wanted):
        self.store.prefetch(key for key in wanted if key in self.model)

    @rule()
    def flush(self):
        self.store.flush()
        if self.has_drives:
            assert not any(block.segment.dirty for block in self.blocks._blocks)

    @invariant()
    def books_balance(self):
        check_books(self.blocks)
        stats = self.store.stats()
        assert stats.stored_bytes == sum(map(len, self.model.values()))
        assert stats.resident_bytes <= min(stats.stored_bytes, stats.host_memory)

    def teardown(self):
        with self.store:
            for key in list(self.model):
                self.get(key)
                self.delete(key)
            check_empty(self.blocks)
            self.totals.append(self.store.stats().read_bytes)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_store_acts_like_a_dictionary(request, tmp_path, setup):
    options, totals = store_options(request, tmp_path, setup), []
    run_machine(lambda: StoreMachine(*options, totals), examples=8, steps=60)
    assert any(totals) == bool(options[0])
