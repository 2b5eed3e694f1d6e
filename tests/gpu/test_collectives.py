"""FSDP2 and collectives with one rank: through NCCL on a GPU, and through gloo on the twin."""

import pytest
import torch
import torch.distributed as dist
from oracle import assert_same, assert_went_to_disk, loss_of, mlp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import swapstore


@pytest.fixture
def mesh(card):
    swapstore.init_distributed()
    assert dist.get_backend() == ("nccl" if card.type == "cuda" else "gloo")
    yield init_device_mesh(card.type, (1,))
    dist.destroy_process_group()


def sharded(mesh, store=None):
    model = mlp(depth=12).to(mesh.device_type)
    for module in (*model[::3], model):
        fully_shard(module, mesh=mesh)
    if store:
        swapstore.offload(model, store)
    return model, swapstore.AdamW(model.parameters(), max_grad_norm=0.1)


def train(model, optimizer, device):
    for step in range(4):
        with device:
            loss = loss_of(model, step)
        loss.backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return [parameter.full_tensor().detach().clone() for parameter in model.parameters()]


def test_a_sharded_model_trains_and_resumes(card, mesh, open_store, tmp_path):
    ours, plain = sharded(mesh, store := open_store("512KiB")), sharded(mesh)
    for pair in zip(train(*ours, card), train(*plain, card), strict=True):
        assert_same(*pair)
    assert_went_to_disk(store)
    swapstore.save_checkpoint(tmp_path / "saved", *ours)
    expected = train(*ours, card)
    swapstore.load_checkpoint(tmp_path / "saved", *ours)
    for pair in zip(train(*ours, card), expected, strict=True):
        assert_same(*pair)


def test_collectives_read_and_write_paged_tensors(card, mesh, open_store):
    model, plain = swapstore.offload(mlp(), open_store(), card, "256KiB"), mlp().to(card)
    for each in (model, plain):
        with torch.no_grad():
            for first, second in zip(each[:-3:3], each[3::3], strict=True):
                dist.all_reduce(first.weight)
                dist.all_gather_into_tensor(first.weight, second.weight)
    for pair in zip(model.parameters(), plain.parameters(), strict=True):
        assert_same(*pair)
