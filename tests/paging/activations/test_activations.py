"""Saved tensors go through the store, and the gradients are plain PyTorch's bit for bit."""

import contextlib
import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from memory import growth_mib
from oracle import assert_same, assert_same_gradients, assert_went_to_disk, final_stats, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint

import swapstore
from swapstore import offload_activations
from swapstore.paging.activations import offloading, saves
from swapstore.sizes import KIB, MIB

SIZE = 128 * KIB  # of `values()`
EDITED = "modified by an inplace operation"


@pytest.fixture(autouse=True)
def no_collector():
    """So that whatever is freed here was in no cycle."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def store(open_store):
    return open_store()


@pytest.fixture
def traffic(monkeypatch):
    """The size of everything put into the store, and of everything taken back."""
    put, get, sizes = saves.put_bytes, saves.get_bytes, {"put": [], "get": []}

    def noting(kind, moved):
        sizes[kind].append(moved.nbytes)
        return moved

    monkeypatch.setattr(saves, "put_bytes", lambda *args: noting("put", put(*args)))
    monkeypatch.setattr(saves, "get_bytes", lambda *args: noting("get", get(*args)))
    return sizes


def values(rows=256, seed=0):
    return torch.randn(rows, 128, generator=torch.Generator().manual_seed(seed))


def leaf(rows=256):
    return values(rows).requires_grad_()


def stored(store):
    return store.stats().stored_bytes


def push_to_disk(store):
    for key in range(16):
        store.put(key, values())
    store.flush()
    for key in [*range(16)] * 2:
        store.get(key)
    for key in range(16):
        store.delete(key)


def compare(store, function, rows=256):
    """Checks the gradient of `function`, and returns how many bytes it stored."""
    ours, theirs = leaf(rows), leaf(rows)
    torch.manual_seed(0)
    function(theirs).sum().backward()
    torch.manual_seed(0)
    with offload_activations(store):
        loss = function(ours).sum()
    nbytes = stored(store)
    push_to_disk(store)
    before = final_stats(store).read_bytes
    loss.backward()
    assert_same(ours.grad, theirs.grad)
    assert stored(store) == 0
    assert nbytes == 0 or store.stats().read_bytes > before
    return nbytes


def chain(x, length=24):
    for _ in range(length):
        x = (x + 1).sin()
    return x


class Saving(torch.autograd.Function):
    """Saves its other arguments, and puts them in `seen` when it gets them back."""

    @staticmethod
    def forward(ctx, x, seen, *tensors):
        ctx.seen = seen
        ctx.save_for_backward(*tensors)
        return x.sum()

    @staticmethod
    def backward(ctx, upstream):
        ctx.seen.extend(ctx.saved_tensors)
        return upstream.expand(1), None, *(None for _ in ctx.saved_tensors)


def saving(seen, *tensors):
    return Saving.apply(torch.ones(1, requires_grad=True), seen, *tensors)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("mode", ["plain", "autocast", "reentrant", "not reentrant"])
def test_training(store, traffic, paged, inside, mode):
    def forward(model, step):
        x = values(seed=step).requires_grad_() * 1
        with torch.autocast("cpu", enabled=mode == "autocast"):
            for first in range(0, len(model), 3):
                layer = model[first : first + 3]
                if "reentrant" in mode:
                    x = checkpoint(layer, x, use_reentrant=mode == "reentrant")
                else:
                    x = layer(x)
        return x.float().sum()

    plain = mlp(depth=16)
    model = swapstore.offload(copy.deepcopy(plain), store) if paged else copy.deepcopy(plain)
    for step in range(2):
        forward(plain, step).backward()
        with offload_activations(store):
            loss = forward(model, step)
            if inside:
                loss.backward()
        if not inside:
            loss.backward()
        assert_same_gradients(model, plain)
    assert_went_to_disk(store, MIB)
    if "reentrant" in mode:  # the checkpoints, and nothing that was recomputed
        assert traffic["put"] == [SIZE] * 2 * (15 if inside else 16)
    assert traffic["get"] and len(traffic["get"]) <= len(traffic["put"])


def shifted(x):
    return x + 1


def edited_unseen(x):
    hidden = shifted(x)
    result = hidden.sin()
    hidden.data.mul_(2)
    return result + hidden.cos()


def built(make, function):
    return lambda x: function(make(), shifted(x))


WORK = {
    "transposed": lambda x: shifted(x).t() @ shifted(x),
    "misaligned": lambda x: shifted(x).flatten()[3:-125].view(255, 128).softmax(0).var(1),
    "overlapping": lambda x: shifted(x).unfold(1, 8, 3).prod(2),
    "complex": lambda x: torch.complex(x, x + 1).conj().sin().conj().imag.sin(),
    "dropout": lambda x: F.dropout(shifted(x)).sin(),
    "noise drawn after it is saved": lambda x: F.rrelu(shifted(x), training=True),
    "edits through data": edited_unseen,
    "in place": lambda x: shifted(x).relu_().sin(),
    "in place on a view": lambda x: shifted(x)[64:].tanh_().sin(),
    "LSTM cell": built(lambda: nn.LSTMCell(128, 128), lambda m, x: m(x, m(x))[0]),
    "GRU": built(lambda: nn.GRU(128, 128), lambda m, x: m(x.view(2, 128, 128))[0]),
    "attention": built(
        lambda: nn.TransformerEncoderLayer(128, 4, 128), lambda m, x: m(x.view(64, 4, 128)).sin()
    ),
    "channels last": built(
        lambda: nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2)),
        lambda m, x: m(x.view(4, 32, 32, 8).permute(0, 3, 1, 2)).sin(),
    ),
    "reused addresses": chain,
}


@pytest.mark.parametrize("name", WORK)
def test_operations(store, name):
    assert compare(store, WORK[name]) > 0


VIEWS = {  # of a 2 MiB storage, with the bytes that they should take in the store
    "all, many ways": (lambda h: [h, h.t(), h[5:], h.detach(), h.view(torch.int16)], 2 * MIB),
    "columns that add up": (lambda h: h.chunk(4, dim=1), 2 * MIB),
    "first rows": (lambda h: [h[:256]], SIZE),
    "overlapping rows": (lambda h: [h[2001:2201], h[2101:2257].t(), h[2001:2201, 3]], SIZE),
    "both ends": (lambda h: [h[:256], h[-256:]], 2 * SIZE),
    "a few columns": (lambda h: [h[:, 3:11], h[:, 3:11].t(), h.view(64, 64, 128)[..., 3:11]], SIZE),
    "mixed widths": (lambda h: [h.view(torch.int8)[1:, 1:18], h[:, 64:72]], 4095 * 17 + SIZE),
    "expanded": (lambda h: [h[None, 1024:1280].expand(50, -1, -1)], SIZE),
    "one row": (lambda h: [h[3001]], 0),
    "one column, expanded": (lambda h: [h[:, 7:8].expand(-1, 128)], 0),
    "one number": (lambda h: [h[0, 0], h[9, 9]], 0),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_are_stored_once_and_come_back_as_they_were(store, name):
    make, nbytes = VIEWS[name]
    hidden, seen = values(4096), []
    memory = weakref.ref(hidden.untyped_storage())
    with offload_activations(store):
        loss = saving(seen, *make(hidden))
    del hidden
    assert memory() is None
    assert stored(store) == nbytes
    push_to_disk(store)
    loss.backward()
    for ours, theirs in zip(seen, make(values(4096)), strict=True):
        assert_same(ours, theirs)
        assert (ours.stride(), ours.storage_offset()) == (theirs.stride(), theirs.storage_offset())
        assert ours.data_ptr() % 64 == theirs.data_ptr() % 64
    assert len({view.untyped_storage().data_ptr() for view in seen}) == 1


@pytest.mark.parametrize("same_context", [False, True])
def test_an_edit_between_two_saves(store, same_context):
    hidden, seen = values(), []
    with offload_activations(store) if same_context else contextlib.nullcontext():
        with offload_activations(store):
            early = saving([], hidden)
        hidden.mul_(2)
        with offload_activations(store):
            late = saving(seen, hidden)
    del hidden
    assert stored(store) == SIZE
    late.backward()
    assert_same(seen[0], values() * 2)
    with pytest.raises(RuntimeError, match=EDITED):
        early.backward()


class Subclass(torch.Tensor):
    pass


STAYING = {
    "small": lambda store: values(127),
    "empty": lambda store: values()[:0],
    "parameter": lambda store: nn.Parameter(values()),
    "frozen parameter's view": lambda store: nn.Parameter(values(), False).t()[1:],
    "leaf's view": lambda store: leaf().t(),
    "paged": lambda store: swapstore.offload(nn.Linear(256, 256), store).weight,
    "paged view": lambda store: swapstore.offload(nn.Linear(256, 256), store).weight.detach().t(),
    "subclass": lambda store: values().as_subclass(Subclass),
    "sparse": lambda store: values().to_sparse(),
    "meta": lambda store: values().to("meta"),
    "misaligned memory": lambda store: torch.from_numpy(values().numpy().ravel()[1:]),
}


@pytest.mark.parametrize("name", STAYING)
def test_what_stays_put_is_still_checked_for_edits(store, traffic, name):
    tensor, seen = STAYING[name](store), []
    with offload_activations(store):
        loss = saving(seen, tensor)
    loss.backward(retain_graph=True)
    assert not traffic["put"]
    assert seen[0].layout == tensor.layout and seen[0].shape == tensor.shape
    with torch.no_grad():
        tensor.mul_(2)
    with pytest.raises(RuntimeError, match=EDITED):
        loss.backward()


def test_paged_casts_stay_put(store, traffic):
    layer = swapstore.offload(nn.Linear(256, 256), store)
    with offload_activations(store), torch.autocast("cpu"):
        loss = layer(torch.ones(2, 256, requires_grad=True)).sum()
    loss.backward()
    assert not traffic["put"]


@pytest.mark.parametrize("edit", [lambda h: h.add_(1), lambda h: h.detach()[3].zero_()])
@pytest.mark.parametrize("offloading", [False, True])
def test_an_edit_is_rejected_after_its_tensor_is_gone(store, edit, offloading):
    with offload_activations(store) if offloading else contextlib.nullcontext():
        hidden = shifted(leaf())
        loss = hidden.sin().sum()
    memory = weakref.ref(hidden.untyped_storage())
    edit(hidden)
    del hidden
    assert (memory() is None) == offloading
    with pytest.raises(RuntimeError, match=EDITED + r".*\[256, 128\].* 1; expected version 0"):
        loss.backward()


@pytest.mark.parametrize("failing", [False, True])
def test_an_abandoned_graph_frees_its_blocks(store, failing):
    with contextlib.suppress(KeyError), offload_activations(store):
        small = leaf(1).exp()  # saves its own output
        result = chain(leaf() * small).exp()
        if failing:
            raise KeyError
    assert final_stats(store).disk_bytes >= 2 * MIB
    memories = [weakref.ref(tensor.untyped_storage()) for tensor in (small, result)]
    del small, result
    assert (final_stats(store).disk_bytes, stored(store)) == (0, 0)
    assert [memory() for memory in memories] == [None, None]
    assert id(store) not in offloading._ledgers


def test_a_retained_graph_stays_in_the_store(store, monkeypatch):
    restored, get = [], saves.get_bytes

    def watching(*args):
        flat = get(*args)
        restored.append(weakref.ref(flat.untyped_storage()))
        return flat

    def loss_of(x):
        for _ in range(16):
            x = x.tanh()
            x = x * x + 0.5
        return x.sum()

    monkeypatch.setattr(saves, "get_bytes", watching)
    ours, theirs = leaf(), leaf()
    with offload_activations(store):
        loss = loss_of(ours)
    for _ in range(3):
        loss.backward(retain_graph=True)
        loss_of(theirs).backward()
        assert_same(ours.grad, theirs.grad)
        assert stored(store) == 16 * SIZE
        assert sum(memory() is not None for memory in restored) <= 2
    assert_went_to_disk(store, MIB)


def test_double_backward(store):
    def penalty(x):
        (gradient,) = torch.autograd.grad(chain(x, 8).sum(), x, create_graph=True)
        return gradient.square()

    assert compare(store, penalty) > 8 * SIZE


def test_double_backward_rejects_an_edit(store):
    x = leaf()
    with offload_activations(store):
        hidden = shifted(x)
        loss = hidden.sin().sum()
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match=EDITED):
        gradient.sum().backward()


def test_threads(store):
    def forward(x):
        with offload_activations(store):
            return chain(x).sum()

    plain, inputs = leaf(), [leaf() for _ in range(6)]
    chain(plain).sum().backward()
    with ThreadPoolExecutor(2) as forwards, ThreadPoolExecutor(2) as backwards:
        list(backwards.map(torch.Tensor.backward, forwards.map(forward, inputs)))
    for x in inputs:
        assert_same(x.grad, plain.grad)
    assert_went_to_disk(store, 6 * MIB)
    assert stored(store) == 0


def test_an_activation_larger_than_the_pool(store):
    assert compare(store, lambda x: chain(x, 2), rows=6001) == 2 * 6001 * 512


def test_a_store_with_no_drive(open_store):
    store, ours, theirs = open_store("2MiB", None), leaf(), leaf()
    full = pytest.raises(swapstore.BudgetError, match=r"activation .*nvme_path")
    with full, offload_activations(store):
        chain(ours)
    del full  # its traceback holds the graph
    with offload_activations(store):
        loss = chain(ours, 8).sum()
    assert stored(store) == 8 * SIZE
    loss.backward()
    chain(theirs, 8).sum().backward()
    assert_same(ours.grad, theirs.grad)


def test_a_closed_store(store):
    with offload_activations(store):
        loss = chain(leaf()).sum()
    store.close()
    with pytest.raises(swapstore.StorageError, match="closed"):
        loss.backward()
    with pytest.raises(swapstore.StorageError, match="closed"), offload_activations(store):
        pass
    chain(leaf()).sum().backward()  # no hooks were left behind


def test_something_that_is_not_a_store():
    with pytest.raises(swapstore.ConfigError, match="not str"):
        offload_activations("/mnt/nvme")


def test_the_innermost_context_applies(store, open_store):
    other, ours, theirs = open_store(), leaf(), leaf()
    context = offload_activations(store)
    with context:
        x = chain(ours, 10)
        with offload_activations(other):
            x = chain(x, 12)
            with context:
                x = chain(x, 3)
        loss = chain(x, 1).sum()
    assert (stored(store), stored(other)) == (14 * SIZE, 12 * SIZE)
    loss.backward()
    chain(theirs, 26).sum().backward()
    assert_same(ours.grad, theirs.grad)


def test_activations_leave_while_many_others_stay_in_use(store):
    with offload_activations(store):
        used = [shifted(leaf()) for _ in range(40)]
        results = [hidden.sin() for hidden in used]
        results.append(chain(leaf(), 8))
        assert stored(store) == 7 * SIZE
        used.clear()
        results.append(chain(leaf(), 4))
        assert stored(store) == 51 * SIZE


@pytest.mark.parametrize("where", ["around", "within"])
def test_compiled(store, where):
    def products(x):  # which the compiler saves; it would recompute `chain`
        for _ in range(12):
            x = (x @ weight).sin()
        return x

    def forward(x):
        with offload_activations(store):
            return products(x)

    weight, ours, theirs = nn.Parameter(values(128) / 8), leaf(), leaf()
    if where == "around":
        with offload_activations(store):
            result = torch.compile(products, backend="aot_eager")(ours)
    else:
        result = torch.compile(forward, backend="aot_eager")(ours)
    result.sum().backward()
    products(theirs).sum().backward()
    assert_same(ours.grad, theirs.grad)
    assert_went_to_disk(store)


@pytest.mark.parametrize("contexts", [1, 48])
def test_backward_finds_activations_prefetched(open_store, contexts):
    store, x = open_store("2MiB"), leaf()
    for _ in range(contexts):
        with offload_activations(store):
            for _ in range(48 // contexts):
                x = chain(x, 1)
                x.register_hook(lambda _: final_stats(store) and None)  # as if the drive kept up
    x.sum().backward()
    stats = store.stats()
    assert stats.prefetch_hits >= 32
    assert stats.prefetch_misses <= 1
    assert stats.read_bytes <= 48 * SIZE


def test_memory_stays_bounded(tmp_path):
    setup = """
        store = swapstore.Store(folder, "128MiB")
        x = torch.randn(1024, 1024, requires_grad=True)
        def loss():
            hidden = x
            for _ in range(384):
                hidden = (hidden + 1).relu()
            return hidden.sum()
        """
    measured = """
        for _ in range(2):
            with swapstore.offload_activations(store):
                result = loss()
            assert store.stats().stored_bytes == 1536 << 20
            result.backward()
        assert store.stats().read_bytes >= 2 * (1536 - 128) << 20
        assert torch.equal(x.grad, 2.0 * (x + 1 > 0))
        """
    assert growth_mib(tmp_path, setup, measured) < 400
