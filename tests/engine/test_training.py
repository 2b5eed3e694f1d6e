import argparse
import copy
import re
import warnings

import pytest
import torch
from configs import ADAMW, REAL, nvme_config, redirected
from oracle import assert_same, assert_same_weights, assert_went_to_disk, batch, loss_of, mlp
from torch import nn, optim

import swapstore
from swapstore.paging import is_paged

ROUNDING = {"rtol": 1e-5, "atol": 1e-5}


def start(folder, model=None, **config):
    return swapstore.initialize(model=model or mlp(), config=nvme_config(folder, **config))[0]


def train(engine, steps, dtype=torch.float32):
    for step in steps:
        engine.backward(loss_of(engine, step, dtype=dtype))
        engine.step()


def train_plain(model, optimizer, steps, accumulation=1, max_norm=None, scheduler=None):
    for step in steps:
        (loss_of(model, step) / accumulation).backward()
        if (step + 1) % accumulation == 0:
            if max_norm:
                nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            optimizer.zero_grad()
            if scheduler:
                scheduler.step()


@pytest.mark.parametrize("through", ["engine.backward", "loss.backward", "engine.scale"])
def test_accumulation_and_clipping_match_plain_pytorch(tmp_path, anywhere, through):
    batches = {"train_batch_size": 24, "train_micro_batch_size_per_gpu": 8}
    engine, plain = start(tmp_path / "new" / "folder", gradient_clipping=0.1, **batches), mlp()
    backward = {
        "engine.backward": engine.backward,
        "loss.backward": torch.Tensor.backward,
        "engine.scale": lambda loss: engine.scale(loss).backward(),
    }[through]
    for step in range(6):
        engine.zero_grad()  # which must spare the earlier micro-batches
        backward(loss_of(engine, step))
        assert engine.is_gradient_accumulation_boundary() == (step % 3 == 2)
        engine.step()
        assert engine.was_step_applied() == (step % 3 == 2)
    train_plain(plain, optim.AdamW(plain.parameters(), **ADAMW), range(6), 3, 0.1)
    assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (2, 6, 48)
    assert engine.get_global_grad_norm() > 0.1
    assert_same_weights(engine.module, plain, **ROUNDING)
    assert_went_to_disk(engine.store)


@pytest.mark.parametrize(
    ("kind", "params", "reference"),
    [
        ("Adam", ADAMW, lambda p: optim.AdamW(p, **ADAMW)),
        ("Adam", ADAMW | {"adam_w_mode": False}, lambda p: optim.Adam(p, **ADAMW)),
        ("AdamW", {"eps": 1e-6}, lambda p: optim.AdamW(p, eps=1e-6, weight_decay=0)),
        ("sgd", {"lr": "0.1", "momentum": 0.9}, lambda p: optim.SGD(p, 0.1, 0.9)),
        (
            "NAdam",
            {"betas": [0, 0.9], "eps": 1e-4},
            lambda p: optim.NAdam(p, 2e-3, (0.0, 0.9), 1e-4),
        ),
    ],
)
def test_optimizers_by_name_clip_at_one_by_default(tmp_path, kind, params, reference):
    engine = start(tmp_path, optimizer={"type": kind, "params": params}, gradient_clipping=None)
    train(engine, range(2))
    train_plain(plain := mlp(), reference(plain.parameters()), range(2), max_norm=1)
    assert engine.get_global_grad_norm() > 1
    assert_same_weights(engine.module, plain, **ROUNDING)


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
def test_torchs_adam_moves_to_the_fast_path_with_its_state_and_scheduler(tmp_path, kind):
    runs = []
    for _ in range(2):
        model = mlp()
        first, *others = model.parameters()
        optimizer = kind([{"params": [first], "lr": 0.01}, {"params": others}], **ADAMW)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        train_plain(model, optimizer, range(1), scheduler=scheduler)
        runs.append((model, optimizer, scheduler))
    (model, optimizer, scheduler), (plain, reference, schedule) = runs
    config = nvme_config(tmp_path, scheduler={"type": "WarmupLR"})
    engine, *returned = swapstore.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
    )
    assert returned == [optimizer, None, scheduler] and isinstance(optimizer, swapstore.Adam)
    with warnings.catch_warnings(action="error"):
        train(engine, range(1, 3))
    train_plain(plain, reference, range(1, 3), scheduler=schedule)
    assert engine.get_lr() == schedule.get_last_lr()
    assert is_paged(optimizer.state[model[0].weight]["exp_avg"])
    assert_same_weights(model, plain, **ROUNDING)


def test_the_models_own_store_and_the_clients_makers_win(open_store, tmp_path):
    store = open_store()
    engine, optimizer, _, _ = swapstore.initialize(
        model=swapstore.offload(mlp(), store),
        optimizer=lambda parameters: optim.SGD(parameters, lr=1.0),
        lr_scheduler=lambda optimizer: optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        config_params=nvme_config(tmp_path / "unused"),
    )
    train(engine, [0])
    assert (engine.store, type(optimizer), engine.get_lr()) == (store, optim.SGD, [0.5])
    engine.close()
    assert store.stats().stored_bytes and not (tmp_path / "unused").exists()


@pytest.mark.parametrize("kind", ["AdamW", "SGD", "Adagrad"])
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_16_bits_equal_torch_on_fp32_masters(tmp_path, name, dtype, kind):
    """The gradients do not depend on the weights, and are too small for fp16 unless scaled."""
    params = {"lr": 1e4} if kind == "SGD" else {"lr": 1e-3, "eps": 1e-12, "weight_decay": 0}
    engine = start(
        tmp_path,
        optimizer={"type": kind, "params": params},
        gradient_clipping=1e-6,
        **{name: {"enabled": True}},
    )
    masters = [nn.Parameter(p.detach().to(dtype).float()) for p in mlp().parameters()]
    reference, scale = getattr(optim, kind)(masters, **params), engine.optimizer.cur_scale
    for step in range(6):
        torch.manual_seed(step)
        slopes = [
            (torch.randn(m.shape) * 2**-27 * scale).to(dtype).float() / scale for m in masters
        ]
        pairs = zip(engine.parameters(), slopes, strict=True)
        engine.backward(sum((p.float() * slope).sum() for p, slope in pairs))
        engine.step()
        for master, slope in zip(masters, slopes, strict=True):
            master.grad = slope
        assert nn.utils.clip_grad_norm_(masters, 1e-6) > 1e-6
        reference.step()
    for ours, master, initial in zip(engine.parameters(), masters, mlp().parameters(), strict=True):
        expected = master.detach().to(dtype)
        assert_same(ours, expected, rtol=torch.finfo(dtype).eps, atol=1e-7)
        assert (ours != expected).float().mean() < 0.02
        assert initial.dim() == 1 or (ours != initial.to(dtype)).float().mean() > 0.01
    assert_went_to_disk(engine.store)


def test_an_edit_to_a_16_bit_weight_wins_over_its_master(tmp_path):
    engine = start(tmp_path, optimizer={"type": "SGD", "params": {"lr": 0}}, bf16={"enabled": True})
    train(engine, [0], torch.bfloat16)
    engine.module[0].weight.data[0] = 3
    train(engine, [1], torch.bfloat16)
    assert engine.module[0].weight[0].eq(3).all()


def test_an_overflow_skips_the_step_and_the_scheduler(tmp_path):
    fp16 = {"enabled": True, "auto_cast": True, "initial_scale_power": 30, "hysteresis": 1}
    engine = start(tmp_path, mlp(depth=2), fp16=fp16, scheduler={"type": "LRRangeTest"})
    before = copy.deepcopy(engine.module.state_dict())
    while not engine.was_step_applied():
        assert all(map(torch.equal, before.values(), engine.parameters()))
        train(engine, [0])
    assert engine.optimizer.cur_scale == 2 ** (30 - engine.skipped_steps) < 2**30
    assert engine.global_steps == engine.skipped_steps + 1
    assert engine.lr_scheduler.last_batch_iteration == 0
    assert not torch.equal(before["0.weight"], engine.module[0].weight)


def test_casting_keeps_buffers_and_listed_modules_in_fp32(tmp_path):
    model = nn.Sequential(nn.Linear(128, 4), nn.BatchNorm1d(4), nn.Identity())
    model[2].register_buffer("table", torch.ones(2))
    model[2].gain = nn.Parameter(torch.ones(2))
    model._keep_in_fp32_modules_strict = ["gain"]
    engine = start(tmp_path, model, bf16={"enabled": True})
    assert engine(batch(0, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert model[2].table.dtype == model[2].gain.dtype == torch.float32


def test_one_engines_loss_can_train_anothers_model(tmp_path):
    engines = [start(tmp_path, mlp(depth=2, seed=s), gradient_accumulation_steps=2) for s in (0, 1)]
    for step in range(2):
        engines[0].backward(loss_of(nn.Sequential(*engines), step))
        for engine in engines:
            engine.step()
    plain = nn.Sequential(mlp(depth=2), mlp(depth=2, seed=1))
    sum(loss_of(plain, step) / 2 for step in range(2)).backward()
    norm = nn.utils.get_total_norm([p.grad for p in plain[1].parameters()])
    assert engines[1].get_global_grad_norm() == pytest.approx(norm.item(), rel=1e-5)


def test_engines_with_other_scales_and_other_habits_do_not_disturb_each_other(tmp_path):
    def gradient_norm(model):
        return nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()

    halves = [{"fp16": {"enabled": True, "loss_scale": scale}} for scale in (16, 256)]
    first, second = (start(tmp_path, mlp(depth=2), **config) for config in halves)
    apart, plain = start(tmp_path, mlp(depth=2), gradient_accumulation_steps=2), mlp(depth=2)
    loss_of(apart, 0).backward()
    first.backward(loss_of(first, 0, dtype=torch.float16))
    second.backward(loss_of(first, 0, dtype=torch.float16))
    loss_of(plain, 0).backward()
    assert gradient_norm(first) == pytest.approx(2 * gradient_norm(plain), rel=0.01)
    for engine in (first, apart, apart):
        engine.step()
    assert first.get_global_grad_norm() == pytest.approx(2 * gradient_norm(plain), rel=0.01)
    assert apart.get_global_grad_norm() == pytest.approx(gradient_norm(plain) / 2, rel=1e-5)


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_the_optimizers_own_step_unscales_and_clips_too(tmp_path, kind):
    config = {"optimizer": {"type": kind}, "gradient_clipping": 0.01}
    config["fp16"] = {"enabled": True, "loss_scale": 256}
    engines = [start(tmp_path, mlp(depth=2), **config) for _ in range(2)]
    for engine, stepper in zip(engines, (engines[0], engines[1].optimizer), strict=True):
        engine.backward(loss_of(engine, 0, dtype=torch.float16))
        stepper.step()
    assert engines[1].get_global_grad_norm() == engines[0].get_global_grad_norm() > 0.01
    assert_same_weights(engines[1].module, engines[0].module)


def test_engines_from_one_config_share_a_store_until_the_last_closes(tmp_path):
    with start(tmp_path) as first:
        second = start(tmp_path)
        assert second.store is first.store
        second.destroy()
        train(first, [0])
    with pytest.raises(swapstore.StorageError, match="closed"):
        train(first, [0])
    assert start(tmp_path).store is not first.store


def test_a_script_with_flags_data_and_a_model_built_in_the_store(tmp_path):
    (tmp_path / "config").write_text(str(nvme_config(tmp_path, train_batch_size=4)))
    parser = swapstore.add_config_arguments(argparse.ArgumentParser())
    parser.add_argument("--local_rank", type=int, default=-1)
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(tmp_path / "config")])
    with swapstore.zero.Init(config_dict_or_path=args.deepspeed_config):
        model = mlp()
    assert all(map(is_paged, model.parameters()))
    with swapstore.zero.GatheredParameters(model[0].weight, modifier_rank=0):
        model[0].weight.data.fill_(2)
    model.note = "the model's own"
    engine, _, loader, _ = swapstore.initialize(
        args, model, None, model.parameters(), range(10), collate_fn=tuple
    )
    order = list(torch.utils.data.DistributedSampler(range(10), 1, 0))
    assert list(loader) == [tuple(order[:4]), tuple(order[4:8]), tuple(order[8:])]
    assert (engine.note, args.local_rank, engine.get_batch_info()) == (model.note, 0, (4, 4, 1))
    assert model[0].weight.eq(2).all()
    engine.set_train_batch_size(12)
    assert engine.gradient_accumulation_steps() == 3
    with pytest.raises(swapstore.ConfigError, match="train_batch_size"):
        engine.set_train_batch_size(13)
    with pytest.raises(AttributeError, match="missing"):
        _ = engine.missing


class Tables(nn.Module):
    _keep_in_fp32_modules_strict = ("router",)

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(mlp(), nn.BatchNorm1d(128))
        self.router = nn.Linear(4, 4)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.edited = nn.Parameter(values := torch.rand(4))
        values.fill_(3)
        self.register_buffer("offsets", torch.zeros(128))
        self.register_buffer("exact", torch.ones(2, dtype=torch.float32))
        self.register_buffer("frequencies", 1e4 ** -(torch.arange(0, 64, 2) / 64))

    def forward(self, x):
        return self.body(x + self.offsets) * self.gain


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_zero_init_builds_in_the_configs_precision(tmp_path, name, dtype):
    config, plain = nvme_config(tmp_path, **{name: {"enabled": True}}), Tables()
    with swapstore.zero.Init(config=config):
        model = Tables()
    tensors = model.state_dict(keep_vars=True)
    wide = {"router.weight", "router.bias", "exact", "frequencies"}
    assert {key for key, t in tensors.items() if t.dtype == torch.float32} == wide | {"edited"}
    assert model(batch(0, dtype=dtype)).dtype == dtype and torch.ones(1).dtype == torch.float32
    assert_same(model.frequencies, plain.frequencies)
    model.router.load_state_dict(plain.router.state_dict())
    engine = swapstore.initialize(model=model, config=config)[0]
    assert engine.store.stats().stored_bytes < 0.6 * sum(p.nbytes for p in plain.parameters())
    assert_same(model.router.weight, plain.router.weight)
    assert_same(model.edited, torch.full([4], 3, dtype=dtype))
    assert all(map(is_paged, model.parameters()))

    torch.manual_seed(0)
    with swapstore.zero.Init(config=config):
        layer = nn.Linear(64, 64)
    torch.manual_seed(0)
    assert_same_weights(layer, nn.Linear(64, 64, dtype=dtype))
    with swapstore.zero.Init(config=config, dtype=torch.float32):
        assert nn.Linear(4, 4).weight.dtype == torch.float32


def test_auto_cast_halves_only_positional_arguments(tmp_path):
    class Echo(nn.Linear):
        def forward(self, inputs, target):
            return inputs["x"].dtype, inputs["ids"].dtype, target.dtype

    engine = start(tmp_path, Echo(2, 2), fp16={"enabled": True, "auto_cast": True})
    dtypes = engine({"x": torch.ones(1), "ids": torch.arange(2)}, target=torch.ones(1))
    assert dtypes == (torch.float16, torch.int64, torch.float32)


def test_a_scheduler_that_needs_an_argument_gets_the_batch_size(tmp_path):
    class BySamples:
        samples = 0

        def step(self, increment):
            self.samples += increment

    class Faulty:
        def step(self, epoch=None):
            if epoch is None:
                raise TypeError("its own fault")

    config = nvme_config(tmp_path, train_batch_size=6, gradient_accumulation_steps=2)
    engine = swapstore.initialize(model=mlp(depth=1), lr_scheduler=BySamples(), config=config)[0]
    train(engine, range(5))
    engine.step({"increment": 100})
    assert engine.lr_scheduler.samples == 112
    engine.lr_scheduler = Faulty()
    with pytest.raises(TypeError, match="its own fault"):
        train(engine, range(2))


def test_the_engines_config_keeps_what_the_user_wrote(tmp_path):
    config = nvme_config(tmp_path, project={"tags": ["a"]}, zero_allow_untested_optimizer=True)
    config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto"}}
    engines = []
    for size in (1, 2):
        config["zero_optimization"]["sub_group_size"] = size
        loaded = swapstore.load_config(config)
        engines.append(swapstore.initialize(model=mlp(depth=1), config=loaded)[0])
    assert [e.config["zero_optimization"]["sub_group_size"] for e in engines] == [1, 2]
    engines[0].config["project"]["tags"].clear()
    engines[0].set_train_batch_size(4)
    shown = engines[0].config
    assert shown["project"] == {"tags": ["a"]} and shown["zero_allow_untested_optimizer"]
    assert shown["optimizer"] == config["optimizer"]
    assert (shown["train_batch_size"], shown["fp16"]["enabled"]) == (4, False)


def test_empty_parameter_groups_are_kept(tmp_path):
    model, plain = mlp(depth=2), mlp(depth=2)
    groups = [{"params": []}, {"params": model.parameters()}]
    config = nvme_config(tmp_path)
    engine = swapstore.initialize(model=model, model_parameters=groups, config=config)[0]
    train(engine, range(2))
    train_plain(plain, optim.AdamW(plain.parameters(), **ADAMW), range(2))
    assert len(engine.get_lr()) == 2
    assert_same_weights(model, plain, **ROUNDING)


def test_a_model_that_deepspeed_has_partitioned_is_refused(tmp_path, open_store):
    model = mlp(depth=1)
    model[0].weight.ds_shape, model[0].weight.data = model[0].weight.shape, torch.empty(0)
    with pytest.raises(swapstore.ConfigError, match=r"0\.weight is empty.*HfDeepSpeedConfig"):
        start(tmp_path, model, bf16={"enabled": True})
    with pytest.raises(swapstore.ConfigError, match="HfDeepSpeedConfig"):
        swapstore.offload(model, open_store())
    assert model[0].bias.dtype == torch.float32 and not is_paged(model[0].bias)


def test_init_distributed_needs_no_launcher():
    swapstore.init_distributed("nccl")
    try:
        swapstore.init_distributed()
        assert torch.distributed.get_world_size() == 1
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"config": None}, "needs config="),
        ({"config_params": {"train_batch_size": 2}}, "different configs"),
        ({"mpu": object()}, "mpu="),
        ({"optimizer": "adam"}, "optimizer="),
        ({"training_data": iter([])}, "training_data"),
        ({"model_parameters": []}, "empty parameter list"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, words):
    with pytest.raises(swapstore.ConfigError, match=words):
        swapstore.initialize(model=mlp(depth=1), **{"config": nvme_config(tmp_path)} | arguments)


def test_progress_lines(tmp_path, capsys):
    train(start(tmp_path, steps_per_print=2, wall_clock_breakdown=True), range(5))
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[1] for line in lines] == [" step 2", " step 4"]
    pattern = r"loss .*lr 0.001.*forward .*backward .*step .*stalled.*MiB read.*MiB on disk"
    assert re.search(pattern, lines[1])


@pytest.mark.parametrize("offloads", [False, True])
def test_checkpointing_gives_the_same_gradients(tmp_path, offloads):
    engine = start(tmp_path, mlp(depth=4), activation_checkpointing={"cpu_checkpointing": offloads})
    before, plain = engine.store.stats().stored_bytes, mlp(depth=4)
    hidden = inputs = torch.randn(256, 128)
    for first in range(0, 12, 3):
        hidden = swapstore.checkpointing.checkpoint(engine.module[first : first + 3], hidden)
    assert engine.store.stats().stored_bytes - before == 4 * inputs.nbytes * offloads
    engine.backward(hidden.sum())
    plain(inputs).sum().backward()
    assert_same(engine.module[0].weight.grad, plain[0].weight.grad)


@pytest.mark.parametrize("path", REAL)
def test_real_configs_train(tmp_path, path):
    model, config = mlp(depth=12), redirected(path, tmp_path)
    optimizer = None if "optimizer" in config else optim.Adam(model.parameters())
    with swapstore.initialize(model=model, optimizer=optimizer, config=config)[0] as engine:
        dtype = model[0].weight.dtype
        before = loss_of(engine, 0, dtype=dtype).item()
        while engine.global_steps < engine.skipped_steps + 8:
            train(engine, [0], dtype)
        assert loss_of(engine, 0, dtype=dtype).item() < before
        assert (engine.store.stats().read_bytes > 0) == ("nvme" in path.name)
