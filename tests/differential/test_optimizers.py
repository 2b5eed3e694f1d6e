"""Other people's optimizers and clipping, unchanged, on paged models."""

import copy
import io
from functools import partial

import pytest
import torch
import transformers
from memory import growth_mib
from oracle import assert_same, assert_same_gradients, assert_went_to_disk, loss_of, mlp
from scenarios import both_ways
from torch import optim

import swapstore
from swapstore.paging import is_paged

OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True, weight_decay=0.1),
    "SGD foreach": partial(optim.SGD, momentum=0.9, weight_decay=0.1, foreach=True),
    "SGD fused": partial(optim.SGD, momentum=0.9, fused=True),
    "AdamW": partial(optim.AdamW, amsgrad=True),
    "AdamW foreach": partial(optim.AdamW, amsgrad=True, maximize=True, foreach=True),
    "AdamW fused": partial(optim.AdamW, fused=True),
    "Adafactor": optim.Adafactor,
    "Adafactor foreach": partial(optim.Adafactor, foreach=True),
    "Adagrad": partial(optim.Adagrad, initial_accumulator_value=0.1),
    "Adamax foreach": partial(optim.Adamax, foreach=True),
    "RAdam foreach": partial(optim.RAdam, foreach=True),
    "RMSprop": partial(optim.RMSprop, lr=1e-3, momentum=0.5, centered=True),
    "RMSprop foreach": partial(optim.RMSprop, lr=1e-3, momentum=0.5, foreach=True),
    "Rprop": optim.Rprop,
    "Muon": lambda parameters: optim.Muon([p for p in parameters if p.dim() == 2]),
    "transformers Adafactor": partial(transformers.Adafactor, beta1=0.9, weight_decay=0.1),
}
IN_BF16 = ["AdamW foreach", "AdamW fused", "Muon", "transformers Adafactor"]


def small_model(dtype=torch.float32):
    return mlp(depth=5).to(dtype)


def train(model, optimizer, steps, clip=lambda parameters: None):
    results = []
    for step in steps:
        model.zero_grad()
        loss = loss_of(model, step, dtype=model[0].weight.dtype)
        loss.backward()
        results += [loss.detach(), clip(list(model.parameters()))]
        optimizer.step()
    return results


def assert_state_is_paged_like_its_parameter(optimizer):
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if torch.is_tensor(value) and value.shape == parameter.shape:
                assert is_paged(value) == is_paged(parameter), name


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float32) for name in OPTIMIZERS] + [(name, torch.bfloat16) for name in IN_BF16],
    ids=str,
)
def test_training_and_resuming(open_store, name, dtype):
    def scenario(model):
        optimizer = OPTIMIZERS[name](model.parameters())
        losses = train(model, optimizer, range(2))
        assert_state_is_paged_like_its_parameter(optimizer)
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
        optimizer = OPTIMIZERS[name](model.parameters())
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        losses += train(model, optimizer, [2])
        assert_state_is_paged_like_its_parameter(optimizer)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        losses += train(model, optimizer, [3])
        assert_state_is_paged_like_its_parameter(optimizer)
        return losses, optimizer.state_dict()

    both_ways(open_store, partial(small_model, dtype), scenario)


def test_state_from_before_the_model_was_paged(open_store):
    store = open_store("256KiB")
    results = []
    for paged in (False, True):
        model = small_model()
        optimizer = optim.AdamW(model.parameters())
        train(model, optimizer, [0])
        held = optimizer.state[model[0].weight]["exp_avg"]
        viewed = optimizer.state[model[3].weight]["exp_avg"][0]
        if paged:
            swapstore.offload(model, store)
        train(model, optimizer, [1, 2])
        assert is_paged(held) == paged
        results.append((held, viewed, model[0].weight))
    for theirs, ours in zip(*results, strict=True):
        assert_same(ours, theirs)
    assert_went_to_disk(store)


def test_an_optimizer_that_calls_its_closure_many_times(open_store):
    def scenario(model):
        optimizer = optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, 0)
            loss.backward()
            return loss

        return [optimizer.step(closure) for _ in range(2)]

    both_ways(open_store, small_model, scenario)


CLIPS = {
    "2-norm": partial(torch.nn.utils.clip_grad_norm_, max_norm=0.1),
    "2-norm foreach": partial(torch.nn.utils.clip_grad_norm_, max_norm=0.1, foreach=True),
    "1-norm foreach": partial(
        torch.nn.utils.clip_grad_norm_, max_norm=1, norm_type=1, foreach=True
    ),
    "not reached": partial(torch.nn.utils.clip_grad_norm_, max_norm=1e9),
    "our inf-norm": partial(swapstore.clip_grad_norm_, max_norm=1e-3, norm_type="inf"),
    "our 2-norm": partial(swapstore.clip_grad_norm_, max_norm=0.1),
    "value": partial(torch.nn.utils.clip_grad_value_, clip_value=1e-3),
    "value foreach": partial(torch.nn.utils.clip_grad_value_, clip_value=1e-3, foreach=True),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CLIPS)
def test_clipping(open_store, name, dtype):
    def scenario(model):
        return train(model, optim.SGD(model.parameters(), lr=0.1), range(2), CLIPS[name])

    both_ways(open_store, partial(small_model, dtype), scenario)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_our_clipping_treats_non_finite_gradients_as_torch_does(open_store, bad):
    store = open_store("256KiB")
    model, plain = swapstore.offload(small_model(), store), small_model()
    norms = []
    for network, utils in (model, swapstore), (plain, torch.nn.utils):
        loss_of(network, 0).backward()
        network[0].weight.grad[0, 0] = bad
        with pytest.raises(RuntimeError, match="non-finite"):
            utils.clip_grad_norm_(network.parameters(), 1.0, error_if_nonfinite=True)
        norms.append(utils.clip_grad_norm_(network.parameters(), 1.0))
    assert_same(*norms)
    assert_same_gradients(model, plain)
    assert_went_to_disk(store)


def test_a_foreach_operator_whose_first_argument_is_no_list(open_store):
    both_ways(open_store, small_model, lambda m: torch._foreach_pow(2.0, list(m.parameters())))


@pytest.mark.not_on("twin", "service", "mock", "cuda", reason="it runs in a process of its own")
def test_foreach_optimizers_stay_inside_the_budget(tmp_path):
    setup = """
        store = swapstore.Store(folder, "32MiB")
        with swapstore.building(store):
            model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(48)))  # 192 MiB
        torch.optim.SGD(model.parameters())  # the first optimizer imports a lot
    """
    measured = """
        model(torch.ones(2, 1024)).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        torch.optim.AdamW(model.parameters(), foreach=True, maximize=True).step()
        torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=0.1, foreach=True).step()
        torch.optim.Adafactor(model.parameters(), foreach=True).step()
    """
    assert growth_mib(tmp_path, setup, measured) < 120
