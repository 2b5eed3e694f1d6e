"""A read may move a tensor's bytes or apply a pending factor. Threads that only read must agree."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import assert_same, assert_same_weights, assert_went_to_disk, loss_of, mlp
from torch import nn

import swapstore

READERS = (
    lambda tensor: tensor.detach().clone(),
    lambda tensor: torch.tensor(tensor.detach().numpy()),
    lambda tensor: tensor.detach().t().mul(1).t(),
)


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def check_from_threads(tensors, expected, readers=READERS):
    start = threading.Barrier(len(readers))

    def check(read):
        for tensor, values in zip(tensors, expected, strict=True):
            start.wait(30)
            assert torch.equal(read(tensor), values)

    with ThreadPoolExecutor(len(readers)) as pool:
        list(pool.map(check, readers))
    assert all(map(torch.equal, tensors, expected))


def twins(store):
    return swapstore.offload(mlp(depth=8), store), mlp(depth=8)


def gradients_of(model):
    return [parameter.grad for parameter in model.parameters()]


def clipped_backward(model, step):
    model.zero_grad()
    loss_of(model, step).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=False) > 0.01


def test_a_clipped_gradient(open_store, anywhere):
    paged, plain = twins(store := open_store("384KiB"))
    for step in range(3):
        clipped_backward(paged, step)
        clipped_backward(plain, step)
        check_from_threads(gradients_of(paged), gradients_of(plain))
    assert_went_to_disk(store)


def test_memory_that_is_no_longer_shared(open_store):
    paged, plain = twins(store := open_store("384KiB"))
    for step in range(3):
        shared = [torch.randn_like(parameter) + step for parameter in plain.parameters()]
        expected = [tensor.clone() for tensor in shared]
        for parameter in paged.parameters():
            parameter.data = shared[0]
            shared.append(shared.pop(0))
        del shared
        check_from_threads(list(paged.parameters()), expected)
    assert_went_to_disk(store)


def test_resident_beside_readers(open_store):
    def read_resident(tensor):
        with swapstore.resident(tensor):
            return torch.from_dlpack(tensor.detach()).clone()

    paged, plain = twins(store := open_store("512KiB"))
    clipped_backward(paged, 0)
    clipped_backward(plain, 0)
    check_from_threads(gradients_of(paged), gradients_of(plain), (read_resident,) * 2 + READERS[:1])
    assert_went_to_disk(store)


def test_a_logger_that_reads_gradients_while_the_optimizer_steps(open_store):
    def train(model):
        optimizer = swapstore.AdamW(model.parameters(), eps=1)  # so that the gradients' size counts
        for step in range(4):
            clipped_backward(model, step)
            with ThreadPoolExecutor(1) as pool:
                norms = pool.submit(lambda: [g.norm() for g in gradients_of(model)[::-1]])
                optimizer.step()
            yield norms.result()

    paged, plain = twins(store := open_store("384KiB"))
    for ours, theirs in zip(train(paged), train(plain), strict=True):
        assert_same(torch.stack(ours), torch.stack(theirs), rtol=1e-5)
    assert_same_weights(paged, plain, atol=1e-7)
    assert_went_to_disk(store)
