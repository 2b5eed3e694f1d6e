"""`grad_accum_dtype: "fp32"`, against plain PyTorch with fp32 sums and fp32 masters."""

import copy

import pytest
import torch
from configs import ADAMW, nvme_config
from oracle import (
    assert_same,
    assert_same_gradients,
    assert_same_weights,
    assert_went_to_disk,
    loss_of,
    mlp,
)
from torch import nn, optim

import swapstore
from swapstore.optim.compact import master_of
from swapstore.paging import is_paged

BF16, FP16 = torch.bfloat16, torch.float16
SCALE = 256
PRECISIONS = {
    BF16: {"bf16": {"enabled": True}},
    FP16: {"fp16": {"enabled": True, "loss_scale": SCALE}},
}


def start(folder, model, micro_batches, dtype=BF16, sums="fp32", pool="256KiB", **more):
    more |= PRECISIONS[dtype] | {"data_types": {"grad_accum_dtype": sums}}
    more |= {"gradient_accumulation_steps": micro_batches, "swapstore": {"host_memory": pool}}
    return swapstore.initialize(model=model, config=nvme_config(folder / "swap", **more))[0]


def train(engine, steps, dtype=BF16):
    for step in steps:
        engine.backward(loss_of(engine, step, dtype=dtype))
        engine.step()
    return engine


def sums_of(model, losses):
    """Each loss's own 16-bit gradients, added up in fp32."""
    parameters = list(model.parameters())
    sums = [torch.zeros_like(p, dtype=torch.float32) for p in parameters]
    for loss in losses:
        for total, gradient in zip(sums, torch.autograd.grad(loss, parameters), strict=True):
            total += gradient
    return sums


def with_fp32_gradients(model):
    for parameter in model.parameters():
        parameter.grad_dtype = torch.float32
    return model


def test_256_micro_batches_add_up_exactly(tmp_path):
    def losses(model):
        return (loss_of(model, step, dtype=BF16) / 256 for step in range(256))

    def small():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(3))).to(BF16)

    engine, plain, narrow = start(tmp_path, small(), 1), small(), small()
    engine.set_train_batch_size(256 * engine.train_batch_size())
    train(engine, range(255))
    engine.backward(loss_of(engine, 255, dtype=BF16))
    sums = sums_of(plain, losses(plain))
    for parameter, total in zip(engine.parameters(), sums, strict=True):
        assert is_paged(parameter.grad)
        assert_same(parameter.grad, total)
    assert_went_to_disk(engine.store, at_least=256 * sums[0].nbytes)
    for loss in losses(narrow):
        loss.backward()
    assert (narrow[0].weight.grad - sums[0]).norm() > 0.01 * sums[0].norm()


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(
    ("kind", "params"), [("AdamW", ADAMW), ("SGD", {"lr": 1, "momentum": 0.9})]
)
def test_a_clipped_update_of_the_masters(tmp_path, anywhere, dtype, kind, params):
    options = {"gradient_clipping": 0.01, "optimizer": {"type": kind, "params": params}}
    engine = start(tmp_path, mlp(depth=12), 4, dtype, pool="1MiB", **options)
    train(engine, range(4), dtype)
    plain, scale = mlp(depth=12).to(dtype), SCALE if dtype == FP16 else 1
    masters = [p.detach().float() for p in plain.parameters()]
    losses = (loss_of(plain, step, dtype=dtype) / 4 * scale for step in range(4))
    for master, total in zip(masters, sums_of(plain, losses), strict=True):
        master.grad = total / scale
    norm = nn.utils.clip_grad_norm_(masters, 0.01).item()
    getattr(optim, kind)(masters, **params).step()
    assert engine.get_global_grad_norm() == pytest.approx(norm, rel=1e-6) and norm > 0.01
    for parameter, master in zip(engine.parameters(), masters, strict=True):
        state = engine.optimizer.state[parameter]
        ours = state["fp32_weight"] if kind == "SGD" else master_of(parameter.detach(), state, ())
        assert_same(ours, master, rtol=1e-6, atol=1e-8)
    assert_went_to_disk(engine.store)


def test_interleaved_micro_batches_add_up_in_fp32(tmp_path):
    engine, plain = start(tmp_path, mlp(depth=4), 1), mlp(depth=4).to(BF16)
    model = engine.module
    swapstore.interleave(model, lambda step: loss_of(model, step, dtype=BF16).backward(), range(4))
    sums = sums_of(plain, (loss_of(plain, step, dtype=BF16) for step in range(4)))
    for parameter, total in zip(model.parameters(), sums, strict=True):
        assert_same(parameter.grad, total)
    assert_went_to_disk(engine.store)


def test_an_overflow_in_one_micro_batch_skips_the_step(tmp_path):
    engine = start(tmp_path, mlp(depth=3), 2, FP16)
    engine.backward(loss_of(engine, 0, dtype=FP16) * 1e9)
    engine.step()
    with pytest.warns(RuntimeWarning, match="Skipping"):
        train(engine, [1], FP16)
    assert_same_weights(engine.module, mlp(depth=3).half())


class Tied(nn.Module):
    def __init__(self, rows, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(rows, 64, sparse=sparse)
        self.head = nn.Linear(64, rows, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, step):
        ids = torch.arange(4) * 7 + step
        return self.head(self.embedding(ids) / 8).float().square().mean()


# The pool holds the weight and its gradient; only the weight; neither.
@pytest.mark.parametrize(("rows", "sparse"), [(512, 0), (5000, 0), (12_000, 0), (12_000, 1)])
def test_tied_weights_of_any_size(tmp_path, anywhere, rows, sparse):
    engine = start(tmp_path, Tied(rows, bool(sparse)), 1, pool="1MiB")
    plain = with_fp32_gradients(Tied(rows, bool(sparse)).to(BF16))
    for step in range(3):
        engine.backward(engine(step))
        plain(step).backward()
    weight = engine.module.head.weight
    assert is_paged(weight.grad)
    assert_same_gradients(engine.module, plain)
    master = plain.head.weight.detach().float()
    master.grad = plain.head.weight.grad
    optim.AdamW([master], **ADAMW).step()
    engine.step()
    ours = master_of(weight.detach().clone(), copy.deepcopy(engine.optimizer.state[weight]), ())
    assert_same(ours, master, rtol=1e-6, atol=1e-8)
    if rows > 512:
        assert_went_to_disk(engine.store)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_resume_in_the_middle_of_a_batch_is_exact(tmp_path, dtype):
    whole = train(start(tmp_path, mlp(depth=3), 4, dtype), range(6), dtype)
    whole.save_checkpoint(tmp_path)
    resumed = start(tmp_path, mlp(depth=3, seed=1), 4, dtype)
    resumed.load_checkpoint(tmp_path)
    for engine in (whole, resumed):
        train(engine, [6], dtype).backward(loss_of(engine, 7, dtype=dtype))
    assert_same_gradients(resumed.module, whole.module)
    for engine in (whole, resumed):
        engine.step()
    assert_same_weights(resumed.module, whole.module)
    assert_went_to_disk(resumed.store)
    with pytest.raises(swapstore.SwapError, match=r"gradient of .* saved as torch.float32"):
        start(tmp_path, mlp(depth=3), 4, dtype, sums=None).load_checkpoint(tmp_path)


def test_a_saved_16_bit_sum_goes_on_in_fp32(tmp_path):
    train(start(tmp_path, mlp(depth=3), 2, sums=None), [0]).save_checkpoint(tmp_path)
    resumed, plain = start(tmp_path, mlp(depth=3), 2), mlp(depth=3).to(BF16)
    resumed.load_checkpoint(tmp_path)
    resumed.backward(loss_of(resumed, 1, dtype=BF16))
    sums = sums_of(plain, (loss_of(plain, step, dtype=BF16) / 2 for step in range(2)))
    for parameter, total in zip(resumed.parameters(), sums, strict=True):
        assert_same(parameter.grad, total)


def test_earlier_gradients_frozen_weights_and_outsiders(tmp_path):
    model, outsider = mlp(depth=3).to(BF16), nn.Parameter(torch.ones((), dtype=BF16))
    model[0].requires_grad_(False)
    loss_of(model, 0, dtype=BF16).backward()
    earlier = model[3].weight.grad.float()
    config = nvme_config(tmp_path, data_types={"grad_accum_dtype": "fp32"}, **PRECISIONS[BF16])
    parameters = [*model.parameters(), outsider]
    engine = swapstore.initialize(model=model, model_parameters=parameters, config=config)[0]
    assert_same(model[3].weight.grad, earlier)
    model.to("cpu").requires_grad_()
    engine.backward(loss_of(engine, 1, dtype=BF16) * outsider)
    assert {p.grad.dtype for p in parameters} == {torch.float32}


@pytest.mark.parametrize(("precision", "sums"), [({}, "bf16"), (PRECISIONS[BF16], "fp16")])
def test_other_dtypes_are_refused(tmp_path, precision, sums):
    more = {"data_types": {"grad_accum_dtype": sums}, "gradient_accumulation_steps": 2}
    with pytest.raises(swapstore.ConfigError, match=f"grad_accum_dtype is {sums}"):
        swapstore.initialize(model=mlp(depth=1), config=nvme_config(tmp_path, **more | precision))
