"""Operations that a paged tensor could get wrong without anyone noticing."""

import contextlib

import pytest
import torch
from scenarios import both_ways, dense, stack

import swapstore

MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]

OPERATIONS = {
    "reshape of a transpose": lambda w: w.t().reshape(-1),
    "unsafe view": lambda w: torch.ops.aten._unsafe_view(w, [-1]),
    "another dtype": lambda w: w.view(torch.int16),
    "unsafe chunks": lambda w: w.unsafe_chunk(4),
    "split": lambda w: w.split([10, 54]),
    "as_strided": lambda w: w[8:].as_strided((3, 3), (2, 70), 5),
    "transpose in place": lambda w: w.detach().t_(),
    "complex view": lambda w: torch.view_as_complex(w.view(-1, 2)).conj().imag,
    "conjugation inside an operator": lambda w: torch.fft.hfftn(w),
    "sparse on its values": lambda w: torch.sparse_coo_tensor(
        torch.arange(64)[None], w.detach()[0], check_invariants=True
    ),
    "lists": lambda w: torch.cat([w, w[:2] * 2, w]),
    "itself twice": lambda w: w @ w.t(),
    "several results": lambda w: tuple(w.sort()),
    "a number": lambda w: w[3, 4].item(),
    "factories": lambda w: (torch.ones_like(w.t()), w.new_full((2,), 3), torch.randn_like(w)),
    "into an ordinary tensor": lambda w: torch.add(w.detach(), 1, out=torch.empty(0)),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", OPERATIONS)
def test_results_outlive_the_lease(open_store, anywhere, name, mode):
    if "sparse" in name and anywhere.type == "mock":
        pytest.skip("it has no sparse tensors")

    def scenario(model):
        with mode():
            result = OPERATIONS[name](model[0][0].weight)
            model(torch.ones(64))  # pushes the weight out of the pool, and poisons its place
        return result

    both_ways(open_store, lambda: stack(dense), scenario, budget="80KiB")


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_joining_more_than_the_pool_holds(open_store, join, dim):
    def scenario(model):
        joined = join([torch.ones(64, 64).double(), *(b[0].weight.t() for b in model)], dim)
        (joined * torch.randn(joined.shape)).sum().backward()
        return joined, joined.stride()

    both_ways(open_store, lambda: stack(dense), scenario)


@pytest.mark.parametrize(
    "resize",
    [
        lambda w: w.resize_(3),
        lambda w: torch.ones(9, out=w[0, :0]),
        lambda w: torch.add(torch.ones(5000), 1, out=w[0, :0]),
        lambda w: torch.matmul(w[0], w, out=w[0, :0]),
        lambda w: torch.empty(0).set_(w),
    ],
)
def test_resizing_in_place_is_refused_by_name(open_store, resize):
    layer = swapstore.offload(torch.nn.Linear(8, 8), open_store())
    with pytest.raises(swapstore.SwapError, match=r"weight, which is paged.*\.data"):
        resize(layer.weight.data)


@pytest.mark.parametrize(
    "edit",
    [
        lambda weights: torch._foreach_add_(weights, 1.0),
        lambda weights: torch._foreach_mul_(weights, torch.tensor(2.0)),
        torch._foreach_zero_,
    ],
)
def test_a_foreach_edit_invalidates_an_older_graph(open_store, edit):
    def scenario(model):
        loss = model(torch.ones(1, 64)).sum()
        with torch.no_grad():
            edit(list(model.parameters()))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    both_ways(open_store, lambda: stack(dense), scenario)


def test_gradients_that_the_user_holds_stay_the_real_ones(open_store):
    def build():
        model = stack(dense)
        model.held = [torch.zeros(64)]
        model[0][0].weight.register_post_accumulate_grad_hook(lambda p: model.held.append(p.grad))
        return model

    def scenario(model):
        model[0][0].bias._grad = model.held[0]
        for _ in range(2):
            model(torch.ones(1, 64)).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        return model.held

    both_ways(open_store, build, scenario)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_view_is_refused_by_name(open_store):
    layer = swapstore.offload(torch.nn.Linear(8, 8), open_store())
    with pytest.raises(swapstore.SwapError, match=r"view of weight.*clone"):
        torch.nested.as_nested_tensor(layer.weight)


def test_function_transforms_of_a_layer_larger_than_the_pool_are_refused_by_name(open_store):
    layer = swapstore.offload(torch.nn.Linear(512, 512), open_store("256KiB"))
    with pytest.raises(swapstore.BudgetError, match="weight"):
        torch.vmap(layer)(torch.ones(2, 512))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("reduction", ["amax", "amin"])
@pytest.mark.not_on("mock", "cuda", reason="torch has this kernel only for the CPU")
def test_a_sparse_product_that_selects_has_a_gradient(open_store, reduction):
    def scenario(model):
        edges = torch.randn(9, 64).relu().to_sparse_csr()
        torch.sparse.mm(edges, model[0][0].weight, reduction).square().sum().backward()
        return model(torch.ones(64)), edges.requires_grad

    both_ways(open_store, lambda: stack(dense), scenario)


INTO_OUT = {
    "rank": lambda w, out: torch.linalg.matrix_rank(w[:, :5], out=out[0]),
    "rank with tol": lambda w, out: torch.linalg.matrix_rank(w, 0.5, out=out[0]),
    "rank with a tensor tol": lambda w, out: torch.linalg.matrix_rank(w, w[0, 0].abs(), out=out[0]),
    "rank with a tensor atol": lambda w, out: torch.linalg.matrix_rank(
        w, atol=w[0, 0].abs(), out=out[0]
    ),
    "vector times matrix": lambda w, out: torch.matmul(w[0], w, out=out),
}


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("name", INTO_OUT)
def test_a_composite_writes_to_out(open_store, name, mode):
    def scenario(model):
        ordinary, weight = torch.zeros(64), model[0][0].weight
        with mode():
            INTO_OUT[name](weight, ordinary)
            INTO_OUT[name](weight, model[1][0].bias)
            INTO_OUT[name](weight.clone(), model[2][0].bias)
            return ordinary, model(torch.ones(64))

    both_ways(open_store, lambda: stack(dense), scenario)


def test_splitting_at_paged_indices(open_store):
    def scenario(model):
        indices = model[1][0].bias.data.view(torch.int64)[:2].copy_(torch.tensor([3, 9]))
        parts = model[0][0].weight.tensor_split(indices.cpu())
        model(parts[1]).sum().backward()
        return parts

    both_ways(open_store, lambda: stack(dense), scenario)


def test_other_subclasses_keep_their_composites(open_store):
    swapstore.offload(torch.nn.Linear(8, 8), open_store())
    with torch._subclasses.FakeTensorMode():
        out = torch.empty(2, 4)
        assert torch.matmul(torch.ones(2, 3), torch.ones(3, 4), out=out) is out


@pytest.mark.not_on("mock", reason="it has no solvers")
def test_a_solver_that_conjugates_its_out(open_store):
    def scenario(model):
        matrix, right = torch.randn(2, 4, 4, dtype=torch.complex64)
        outs = [block[0].bias.data.view(torch.complex64)[:16].view(4, 4) for block in model]
        for out in outs[0], outs[1].mT:
            torch.linalg.lu_solve(*torch.linalg.lu_factor(matrix), right, left=False, out=out)
            yield out.resolve_conj().clone()
            model[0][0].bias.data.zero_()  # torch leaves the conjugates in memory
            model[1][0].bias.data.zero_()
        yield model(torch.ones(64))

    both_ways(open_store, lambda: stack(dense), lambda model: list(scenario(model)))
