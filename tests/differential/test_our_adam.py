"""swapstore's AdamW beside torch's, wherever a loop or a parameter is unusual."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from oracle import assert_same, assert_same_weights, assert_went_to_disk, drawn
from torch import nn
from torch.optim import lr_scheduler as lr

import swapstore
from swapstore.paging import is_paged

ROUNDING = {"rtol": 1e-5, "atol": 1e-6}


def weights():
    torch.manual_seed(0)
    return nn.ParameterList(torch.randn(128, 96) for _ in range(8))


def linear_loss(parameters, step):
    """Its gradients do not depend on the weights, so that only the optimizers can differ."""
    generator = torch.Generator().manual_seed(step)
    return sum((p * drawn(p.shape, generator)).sum() for p in parameters)


def train(model, optimizer, steps):
    for step in steps:
        model.zero_grad()
        linear_loss(model, step).backward()
        optimizer.step()


@pytest.fixture
def compare(open_store):
    """Runs `scenario(model, AdamW)` with ours and torch's. It may return another model."""

    def run(scenario, build=weights, page=swapstore.offload):
        store = open_store("256KiB")
        model, plain = build(), build()
        page(model, store)
        ours = scenario(model, swapstore.AdamW) or model
        # The CPU's default. A GPU's steps all at once, which differs where tensors share memory.
        one_by_one = functools.partial(torch.optim.AdamW, foreach=False)
        assert_same_weights(ours, scenario(plain, one_by_one) or plain, **ROUNDING)
        assert_went_to_disk(store)

    return run


def three_steps(model, kind):
    train(model, kind(model.parameters(), lr=0.1), range(3))


SCHEDULERS = {
    lr.LambdaLR: lambda o: [lambda step: 0.5**step],
    lr.MultiplicativeLR: lambda o: [lambda step: 0.5],
    lr.StepLR: lambda o: [1],
    lr.MultiStepLR: lambda o: [[1, 2]],
    lr.ConstantLR: lambda o: [0.5, 2],
    lr.LinearLR: lambda o: [],
    lr.ExponentialLR: lambda o: [0.5],
    lr.PolynomialLR: lambda o: [],
    lr.CosineAnnealingLR: lambda o: [4],
    lr.CosineAnnealingWarmRestarts: lambda o: [2],
    lr.CyclicLR: lambda o: [0.01, 0.1, 2],
    lr.OneCycleLR: lambda o: [0.1, 8],
    lr.ReduceLROnPlateau: lambda o: ["min", 0.5, 0],
    lr.SequentialLR: lambda o: [[lr.LinearLR(o), lr.StepLR(o, 1)], [1]],
    lr.ChainedScheduler: lambda o: [[lr.LinearLR(o), lr.StepLR(o, 1)]],
}
EVERY_SCHEDULER = [getattr(lr, name) for name in lr.__all__ if name != "LRScheduler"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler", EVERY_SCHEDULER)
def test_schedulers(compare, scheduler):
    def scenario(model, kind):
        optimizer = kind(model.parameters(), lr=0.1)
        names = inspect.signature(scheduler).parameters.keys() - {"optimizer"}
        arguments = SCHEDULERS[scheduler](optimizer)
        if scheduler is lr.ChainedScheduler:
            schedule = scheduler(*arguments)
        else:
            schedule = scheduler(optimizer, *arguments)
        for step in range(3):
            train(model, optimizer, [step])
            schedule.step(*[1.0] * ("patience" in names))

    compare(scenario)


def test_a_learning_rate_that_is_a_tensor_changed_in_place(compare):
    def scenario(model, kind):
        optimizer = kind(model.parameters(), lr=torch.tensor(0.1))
        for step in range(3):
            train(model, optimizer, [step])
            optimizer.param_groups[0]["lr"].mul_(0.1)

    compare(scenario)


def test_add_param_group(compare):
    def scenario(model, kind):
        optimizer = kind(list(model)[:4], lr=0.1)
        train(model, optimizer, range(2))
        optimizer.add_param_group({"params": list(model)[4:], "amsgrad": True, "maximize": True})
        train(model, optimizer, range(2, 4))

    compare(scenario)


def test_closures(compare):
    def scenario(model, kind):
        optimizer = kind(model.parameters(), lr=0.1)
        for step in range(3):

            def closure(step=step):
                optimizer.zero_grad()
                linear_loss(model, step).backward()
                return step

            with torch.no_grad():
                assert optimizer.step(closure) == step

    compare(scenario)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_its_own_way(compare, anywhere, duplicate):
    if duplicate is not copy.deepcopy and anywhere.type != "cpu":
        pytest.skip("paged tensors are pickled as CPU tensors")

    def scenario(model, kind):
        optimizer = kind(model.parameters(), lr=0.1)
        train(model, optimizer, range(2))
        twin, twin_optimizer = duplicate((model, optimizer))
        train(model, optimizer, [9])
        train(twin, twin_optimizer, range(2, 4))
        return nn.ModuleList([model, twin])

    compare(scenario)


def test_paged_and_unpaged_parameters_in_two_stores(compare, open_store):
    other = open_store("64KiB")

    def page(model, store):
        swapstore.offload(nn.ParameterList(list(model)[:4]), store)
        swapstore.offload(nn.ParameterList(list(model)[4:6]), other)

    compare(three_steps, page=page)
    assert_went_to_disk(other)


def test_training_goes_on_after_materialize(compare):
    def scenario(model, kind):
        optimizer = kind(model.parameters(), lr=0.1)
        train(model, optimizer, range(2))
        swapstore.materialize(model)
        train(model, optimizer, range(2, 4))
        assert not any(is_paged(v) for state in optimizer.state.values() for v in state.values())

    compare(scenario)


def test_unusual_parameters(compare):
    def build():
        model, flat = weights(), torch.randn(300)
        odd = [
            torch.randn(40, 30).t(),
            torch.randn(9, 20)[:, ::3],
            torch.randn(()),
            torch.randn(0, 3),
        ]
        images = torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)
        return model.extend([*odd, images, flat[:100], flat[50:200], flat[200:], flat[200:]])

    compare(three_steps, build)


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
def test_a_parameter_listed_twice(compare):
    compare(lambda model, kind: train(model, kind([*model, model[0]], lr=0.1), range(3)))


def test_gradients_that_the_user_assigns(compare):
    def scenario(model, kind):
        optimizer = kind(model.parameters(), lr=0.1)
        torch.manual_seed(1)
        flat = torch.randn(2, 128, 96)
        model[0].grad, model[1].grad = flat
        model[2].grad = torch.randn(96, 128).t()
        model[3].grad = torch.randn(96).expand(128, 96)
        model[4].grad = model[7].detach()
        model[5].grad = model[6].grad = torch.randn(128, 96)
        model[7].grad = model[4].detach()
        for _ in range(3):
            optimizer.step()
            flat.add_(1)
        assert_same(model[1].grad, flat[1])

    compare(scenario)


@pytest.mark.not_on("mock", reason="it has no sparse tensors")
def test_sparse_gradients_are_refused_by_name(open_store):
    model = swapstore.offload(nn.Embedding(100, 8, sparse=True), open_store())
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match=r"sparse gradients.*SparseAdam"):
        swapstore.AdamW(model.parameters()).step()
