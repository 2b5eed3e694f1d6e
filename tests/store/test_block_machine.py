"""BlockStore against plain arrays."""

import contextlib

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from store.books import check_books, check_empty
from store.machines import SETUPS, fractions, run_machine, seeds, store_options
from store.raw import WIDTHS, adam, noise, read, same, view, write

from swapstore import BudgetError
from swapstore.store import Access, BlockStore

picks = st.integers(0, 999)
formats = st.sampled_from(list(WIDTHS))
spans = st.tuples(*[st.sampled_from([0, 1, 0.5, 0.25, 0.013, 0.4999, 0.99])] * 2).map(sorted)


class AbandonedError(Exception):
    pass


class BlockMachine(RuleBasedStateMachine):
    """Blocks come in *families*, each the operands of one update."""

    def __init__(self, folders, budget, backend, totals):
        super().__init__()
        self.store = BlockStore(folders, budget, 2, backend)
        self.has_drives = bool(folders)
        self.model = {}
        self.families = []
        self.lasting = None
        self.totals = totals

    def pick(self, number):
        return list(self.model)[number % len(self.model)]

    def is_held(self, block):
        return self.lasting is not None and self.lasting[0] is block

    def allocate(self, size, role):
        block = self.store.allocate(size, f"{role}:{size}", group=str(role % 2))
        self.model[block] = np.zeros(size, np.uint8)
        return block

    @initialize(shapes=st.lists(st.tuples(fractions, formats, seeds), min_size=3, max_size=6))
    def start(self, shapes):
        for shape in [(0.02, next(iter(WIDTHS)), 1), *shapes]:
            self.add_family(*shape)

    @rule(fraction=fractions, format=formats, seed=seeds)
    def add_family(self, fraction, format, seed):
        capacity = self.store.capacity
        count = int(fraction * capacity / (4 if self.has_drives else 16))
        count = min(count, 45_000) + 1 + seed % 5  # still more than the smallest pools
        held = sum(segment.size for segment in {block.segment for block in self.model})
        spare = capacity - held - 20 * count - 8 * self.store.geometry.request_size
        if len(self.families) < 10 and (held < 3 * capacity if self.has_drives else spare > 0):
            family = [self.allocate(count * w, role) for role, w in enumerate(WIDTHS[format])]
            self.families.append((format, family))
            for block in family[: seed % 6]:
                self.model[block] = noise(block.nbytes, seed := seed + 1)
                write(self.store, block, self.model[block].copy())

    @rule(number=picks)
    def replace(self, number):
        old = self.pick(number)
        if not self.is_held(old):
            self.store.free(old)
            del self.model[old]
            (family,) = (family for _, family in self.families if old in family)
            role = family.index(old)
            family[role] = self.allocate(old.nbytes, role)

    @rule(number=picks)
    def clear(self, number):
        if not self.is_held(block := self.pick(number)):
            self.store.clear(block)
            self.model[block][:] = 0

    @rule(
        wanted=st.lists(st.tuples(picks, st.sampled_from(Access)), min_size=1, max_size=4),
        seed=seeds,
    )
    def lease(self, wanted, seed):
        accesses = {self.pick(number): access for number, access in wanted}
        try:
            lease = self.store.lease(accesses)
        except BudgetError:
            assert self.lasting or not self.store.fits(accesses)
            return
        with lease as offsets:
            for (block, access), offset in zip(accesses.items(), offsets, strict=True):
                memory, model = view(self.store, block, offset), self.model[block]
                if access is not Access.OVERWRITE:
                    assert same(memory, model)
                if access is not Access.READ:
                    first = 0 if access is Access.OVERWRITE else seed % block.nbytes
                    memory[first:] = model[first:] = noise(block.nbytes - first, seed)

    @rule(number=picks, seed=seeds, dropped=st.booleans())
    def abandon_overwrite(self, number, seed, dropped):
        block = self.pick(number)
        if self.is_held(block) or (self.lasting and block.segment.size > self.store.capacity // 4):
            return
        if not self.store.fits([block]):
            return
        lease, scribble = self.store.lease({block: Access.OVERWRITE}), noise(block.nbytes, seed)
        view(self.store, block, lease.offsets[0])[:] = scribble
        if not dropped:
            with contextlib.suppress(AbandonedError), lease:
                raise AbandonedError
        del lease
        now = read(self.store, block)
        assert same(now, self.model[block]) or same(now, scribble)
        self.model[block] = now

    @rule(number=picks)
    def begin_lasting_lease(self, number):
        block = self.pick(number)
        if self.has_drives and not self.lasting and block.segment.size <= self.store.capacity // 4:
            self.lasting = block, self.store.lease({block: Access.WRITE}, lasting=True)

    @rule(seed=seeds, end=st.booleans())
    def edit_under_lasting_lease(self, seed, end):
        if self.lasting:
            block, lease = self.lasting
            assert same(read(self.store, block), self.model[block])  # waits for any update
            memory = view(self.store, block, lease.offsets[0])
            assert same(memory, self.model[block])
            memory[:] = self.model[block] = noise(block.nbytes, seed)
            if end:
                lease.__exit__(None, None, None)
                self.lasting = None

    @rule(number=picks, span=spans, cache=st.booleans())
    def read_range(self, number, span, cache):
        block = self.pick(number)
        first, end = (int(part * block.nbytes) for part in span)
        assert same(read(self.store, block, first, end, cache), self.model[block][first:end])

    @rule(number=picks, span=spans, cache=st.booleans(), seed=seeds)
    def write_range(self, number, span, cache, seed):
        block = self.pick(number)
        first, end = (int(part * block.nbytes) for part in span)
        self.model[block][first:end] = data = noise(end - first, seed)
        write(self.store, block, data, first, cache)

    @rule(numbers=st.lists(picks, min_size=1, max_size=6))
    def update(self, numbers):
        updates = []
        for index in dict.fromkeys(number % len(self.families) for number in numbers):
            format, family = self.families[index]
            update, oracle = adam(family, format)
            updates.append(update)
            oracle([self.model[block] for block in family])
        self.store.update(updates, "step")

    @rule(steps=st.integers(1, 3), seed=seeds)
    def train(self, steps, seed):
        """The repeating pattern that sets the forecast and the scheduler to work."""
        for step in range(steps):
            for _, (weight, *_) in self.families:
                assert same(read(self.store, weight), self.model[weight])
            for _, (_, gradient, *_) in reversed(self.families):
                self.model[gradient] = noise(gradient.nbytes, seed + step)
                write(self.store, gradient, self.model[gradient].copy())
            self.update(range(len(self.families)))
            for _, (_, gradient, *_) in self.families:
                self.clear(list(self.model).index(gradient))

    @rule(numbers=st.lists(picks, max_size=5))
    def prefetch(self, numbers):
        self.store.prefetch([self.pick(number) for number in numbers])

    @rule()
    def flush(self):
        self.store.flush()
        assert not any(block.update for block in self.model)
        if self.has_drives:
            assert not any(b.segment.dirty and not b.segment.pins for b in self.model)

    @invariant()
    def books_balance(self):
        check_books(self.store)
        assert len(self.store.demand._pins) == bool(self.lasting)

    def teardown(self):
        with contextlib.closing(self.store):
            self.edit_under_lasting_lease(0, end=True)
            for block, expected in self.model.items():
                assert same(read(self.store, block), expected)
                self.store.free(block)
            check_empty(self.store)
            self.totals.append(self.store.stats().read_bytes)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_blocks_act_like_memory(request, tmp_path, setup):
    options, totals = store_options(request, tmp_path, setup), []
    run_machine(lambda: BlockMachine(*options, totals), examples=5, steps=50)
    assert any(totals) == bool(options[0])
