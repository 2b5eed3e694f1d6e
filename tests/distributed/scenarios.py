"""Run under torchrun. Each scenario compares the ranks with one plain process, or raises."""

import copy
import os
import runpy
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from configs import ADAMW
from distributed.job import (
    CLOSE,
    MAX_NORM,
    Net,
    assert_matches,
    config_for,
    ids_of,
    share_of,
    start,
    train,
    trained_plainly,
    weights_of,
)
from faults.preemption import run_recipe
from oracle import assert_same, assert_went_to_disk, loss_of, mlp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from twins import language_model

import swapstore
from swapstore import hf
from swapstore.paging import is_paged, store_of
from swapstore.paging.shards import is_sharded, local_of

SCENARIOS = []
scenario = SCENARIOS.append


def on_rank_0(action):
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def assert_same_on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    assert values == [value] * len(values)


@scenario
def awkward_shards_start_from_rank_0_and_match(folder):
    for checkpointing in (False, True):
        model = Net(dist.get_rank(), checkpointing)
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW) if checkpointing else None
        engine = swapstore.initialize(model=model, optimizer=optimizer, config=config_for(folder))[
            0
        ]
        train(engine, range(6))
        assert_matches(model, trained_plainly(range(6)), **CLOSE)
        assert_same_on_all_ranks(engine.get_global_grad_norm())
        assert [name for name, p in model.named_parameters() if not is_sharded(p)] == ["gain"]
        states = [value for state in engine.optimizer.state.values() for value in state.values()]
        assert all(is_paged(local_of(t)) for t in (*model.parameters(), *states) if t.dim())
        assert engine.train_batch_size() == 2 * dist.get_world_size()
        assert_went_to_disk(engine.store)


@scenario
def every_update_is_deferred(folder):
    engine = start(folder, Net())
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("swapstore.optim.base.update_now")
        train(engine, range(4))
    assert engine.store.stats().prefetch_hits > 0


@scenario
def another_optimizer_with_state_from_before(folder):
    model, plain = Net(), Net()
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (model, plain)]
    trained_plainly(range(2), model, optimizers[0])
    engine = swapstore.initialize(model=model, optimizer=optimizers[0], config=config_for(folder))[
        0
    ]
    train(engine, range(2, 6))
    assert_matches(model, trained_plainly(range(6), plain, optimizers[1]), **CLOSE)


@scenario
def sixteen_bits_resume_exactly(folder):
    """Adam moves each weight by up to 0.003 here, and the reference is fp32."""
    cases = [{"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 10}}]
    cases.append(cases[0] | {"optimizer": {"type": "RAdam", "params": ADAMW}})
    for config in cases:
        engine = train(start(folder, Net(), **config), range(3))
        engine.save_checkpoint(folder)
        random = torch.rand(1)
        train(engine, range(3, 6))
        resumed = start(folder, Net(1), **config)
        resumed.load_checkpoint(folder)
        assert torch.rand(1) == random
        assert_matches(train(resumed, range(3, 6)).module, engine.module)
        if "optimizer" not in config:
            ours, theirs, initial = map(
                weights_of, (engine.module, trained_plainly(range(6)), Net())
            )
            error, moved = (
                (theirs["head.weight"] - w["head.weight"]).norm() for w in (ours, initial)
            )
            assert error < moved / 8


@scenario
def sixteen_bit_gradients_add_up_in_fp32(folder):
    config = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    config |= {"gradient_accumulation_steps": 4}
    engine, plain = start(folder, Net(), **config), Net().bfloat16()
    engine.module.to("cpu")  # which makes new shards
    train(engine, range(2)).save_checkpoint(folder)
    resumed = start(folder, Net(1), **config)
    resumed.load_checkpoint(folder)
    for each in (engine, resumed):
        train(each, [2]).backward(each(ids_of(3)))
    for block in plain.blocks:  # as under FSDP, a block adds up its input's gradients first
        block.register_forward_pre_hook(lambda module, inputs: inputs[0].clone())
    sums = [torch.zeros(p.shape) for p in plain.parameters()]
    for step in range(4):
        for ids in ids_of(step, whole=True).chunk(ranks := dist.get_world_size()):
            gradients = torch.autograd.grad(plain(ids) / 4, list(plain.parameters()))
            for total, gradient in zip(sums, gradients, strict=True):
                total += gradient.float() / ranks
    for parameter, total in zip(engine.parameters(), sums, strict=True):
        assert parameter.grad.dtype == torch.float32 and is_paged(local_of(parameter.grad))
        if is_sharded(parameter):
            assert_same(parameter.grad.full_tensor(), total, rtol=1e-5, atol=1e-7)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("swapstore.optim.base.update_now")
        engine.step()
        resumed.step()
    norm = nn.utils.get_total_norm(sums).item()
    assert engine.get_global_grad_norm() == pytest.approx(norm, rel=1e-5)
    assert_matches(resumed.module, engine.module)
    assert_went_to_disk(engine.store)


@scenario
def an_overflow_on_one_rank_skips_the_step_on_all(folder):
    engine = start(folder, Net(), fp16={"enabled": True, "initial_scale_power": 8, "hysteresis": 1})
    for step in range(4):
        engine.backward(engine(ids_of(step)) * (1e9 if (step, dist.get_rank()) == (0, 1) else 1))
        engine.step()
    assert (engine.skipped_steps, engine.optimizer.cur_scale) == (1, 128)


@scenario
def zero_init_writes_one_copy_and_weights_can_be_gathered(folder):
    config = config_for(folder)
    with swapstore.zero.Init(config=config):
        model = Net()
    drawn, plain = torch.rand(1), Net()
    assert drawn == torch.rand(1)
    if dist.get_rank():
        assert store_of(model.parameters()).stats().stored_bytes == 0
        for use in (
            model,
            copy.deepcopy(model),
            lambda _: plain.load_state_dict(model.state_dict()),
        ):
            with pytest.raises(RuntimeError, match="Only rank 0"):
                use(ids_of(0))
        plain = Net()
    engine, _, loader, _ = swapstore.initialize(model=model, training_data=range(12), config=config)
    assert len(loader) == 12 // dist.get_world_size()
    with torch.inference_mode():
        model(ids_of(0))
    model.load_state_dict(plain.state_dict())
    weight = model.head.weight
    with swapstore.zero.GatheredParameters([weight], modifier_rank=1):
        assert_same(model.embedding.weight, plain.head.weight)
        if dist.get_rank() == 1:
            model.head.weight.data[0] = 0.5
            weight.data[-1].copy_(torch.ones(weight.shape[1]))
            model.head.weight.data = model.head.weight.data * 2
        model.head.load_state_dict(model.head.state_dict())
    plain.head.weight.data[0], plain.head.weight.data[-1] = 0.5, 1
    plain.head.weight.data *= 2
    assert_matches(train(engine, range(2)).module, trained_plainly(range(2), plain), **CLOSE)

    engine.save_16bit_model(folder)
    swapstore.export_weights(folder, model)
    assert_matches(model, torch.load(folder / "pytorch_model.bin"))
    safetensors.torch.load_model(exported := Net(seed=7), folder / "model.safetensors")
    assert_matches(model, exported)


@scenario
def zero_init_in_sixteen_bits(folder):
    kept = {"keep_in_fp32_modules": ["gate"]}
    config = config_for(folder, bf16={"enabled": True}, data_types=kept)
    with swapstore.zero.Init(config=config):
        model = Net()
    before = None if dist.get_rank() else weights_of(model)
    swapstore.initialize(model=model, config=config)
    after = weights_of(model)
    for name, weight in after.items():
        assert weight.dtype == (torch.float32 if "gate" in name else torch.bfloat16), name
    if before:
        assert_matches(after, before)


def shardable(seed=0):
    model = Net(seed)
    model.turned.data, model.gain.data = model.turned.contiguous(), model.gain.data[None]
    for block in model.blocks:
        block.register_forward_hook(lambda module, inputs, output: output.clone())
    return model


def sharded(model, **options):
    for unit in (*model.blocks, model):
        fully_shard(unit, **options)
    return model


@scenario
def people_who_call_fully_shard_themselves(folder):
    ranks = dist.get_world_size()
    meshes = [
        init_device_mesh("cpu", s, mesh_dim_names=("a", "b")) for s in [(1, ranks), (ranks, 1)]
    ]
    mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    cases = [
        (swapstore.AdamW, {"mesh": meshes[0]}, True),
        (swapstore.AdamW, {"mesh": meshes[1]}, False),
        (torch.optim.AdamW, {}, True),
        (torch.optim.AdamW, {"mp_policy": mixed}, False),
    ]
    for number, (kind, options, pages_first) in enumerate(cases):
        with swapstore.Store(folder, "384KiB") as store:
            model = swapstore.offload(shardable(), store) if pages_first else shardable()
            swapstore.offload(sharded(model, **options), store)
            optimizer = kind(model.parameters(), **ADAMW)
            trained_plainly(range(4), model, optimizer, whole=False)
            plain = sharded(shardable(), **options) if "mp_policy" in options else shardable()
            trained_plainly(range(4), plain, whole="mp_policy" not in options)
            assert_matches(model, plain, **CLOSE)
            assert all(is_paged(local_of(state["exp_avg"])) for state in optimizer.state.values())
            assert_went_to_disk(store)

            swapstore.save_checkpoint(folder / str(number), model, optimizer, compress=True)
            swapstore.load_checkpoint(folder / str(number), whole := shardable(1))
            assert_matches(model, whole)


@scenario
def weights_that_replace_shards_are_never_dropped(folder):
    with swapstore.Store(folder, "384KiB") as store:
        paged, unpaged = sharded(swapstore.offload(shardable(), store)), sharded(shardable())
        other = shardable(1).blocks[0].state_dict()
        with pytest.raises(AttributeError, match="_local_tensor"):  # as FSDP does by itself
            unpaged.blocks[0].load_state_dict(other, assign=True)
        with pytest.raises(swapstore.ConfigError, match="would drop"):
            paged.blocks[0].up.load_state_dict({"bias": other["up.bias"]}, False, assign=True)
        assert_matches(paged, shardable())
        with swapstore.zero.GatheredParameters(paged.blocks[0].parameters(), modifier_rank=0):
            paged.blocks[0].load_state_dict(other, assign=True)
        assert_matches(paged.blocks[0], other)
        assert all(is_paged(local_of(p)) for p in paged.parameters())


@scenario
def torchs_distributed_checkpoint(folder):
    with swapstore.Store(folder, "384KiB") as store:
        models = [sharded(swapstore.offload(shardable(seed), store)) for seed in (0, 1)]
        runs = [(model, swapstore.AdamW(model.parameters(), **ADAMW)) for model in models]
        trained_plainly(range(2), *runs[0], whole=False)
        dcp.save(dict(zip("mo", get_state_dict(*runs[0]), strict=True)), checkpoint_id=folder / "d")
        state = dict(zip("mo", get_state_dict(*runs[1]), strict=True))
        dcp.load(state, checkpoint_id=folder / "d")
        set_state_dict(*runs[1], model_state_dict=state["m"], optim_state_dict=state["o"])
        for run in runs:
            trained_plainly(range(2, 4), *run, whole=False)
        assert_matches(*models)
        assert all(is_paged(local_of(p)) for p in models[1].parameters())

        with pytest.raises(swapstore.ConfigError, match=r"DistributedDataParallel.*fully_shard"):
            nn.parallel.DistributedDataParallel(swapstore.offload(Net(), store))
        with pytest.raises(swapstore.ConfigError, match="DistributedDataParallel"):
            swapstore.offload(nn.parallel.DistributedDataParallel(Net()), store)


@scenario
def one_ranks_trouble_is_every_ranks_error(folder):
    with pytest.raises(swapstore.ConfigError, match="models differ"):
        start(folder, nn.Linear(4, 4 + dist.get_rank()))
    engine = train(start(folder, Net()), range(2))
    engine.save_checkpoint(folder, "kept")
    before = weights_of(engine.module)
    train(engine, range(2, 4))
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr("os.pwrite", lambda *_: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
        with pytest.raises(swapstore.StorageError, match="No space"):
            engine.save_checkpoint(folder, "kept")
    assert dist.get_rank() or not list((folder / "kept").glob(".*"))
    engine.load_checkpoint(folder)
    assert_matches(engine.module, before)

    before = weights_of(train(engine, range(2, 4)).module)
    file = folder / "kept/optimizer-1.safetensors"
    on_rank_0(lambda: file.write_bytes(file.read_bytes()[:-4] + b"flip"))
    with pytest.raises(swapstore.CorruptionError, match="optimizer-1"):
        engine.load_checkpoint(folder)
    assert_matches(engine.module, before)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, task):
        values = self.heads[task](torch.ones(4))
        return (values * self.gain if task == 1 else values).square().sum()


@scenario
def ranks_that_use_different_parameters(folder):
    config, ranks = config_for(folder, gradient_accumulation_steps=1), dist.get_world_size()
    engine = swapstore.initialize(model=Heads(), config=config)[0]
    engine.backward(engine(dist.get_rank()))
    with pytest.raises(swapstore.SwapError, match="_no_split_modules"):
        engine.step()

    model, plain = Heads(), Heads()
    model._no_split_modules = ["Heads"]
    outside = [nn.Parameter(torch.tensor(1.0 + value)) for value in (dist.get_rank(), 0)]
    ours, theirs = (
        torch.optim.SGD([*m.parameters(), p], 0.1)
        for m, p in zip((model, plain), outside, strict=True)
    )
    engine = swapstore.initialize(
        model=model, optimizer=ours, config=config | {"gradient_clipping": 0}
    )[0]
    engine.backward(engine(dist.get_rank()) * outside[0])
    engine.step()
    (sum(map(plain, range(ranks))) * outside[1] / ranks).backward()
    theirs.step()
    assert_matches(model, plain, **CLOSE)
    assert_same(*outside, **CLOSE)

    hooked, tied = Heads(), Heads()
    hooked.gain.register_hook(torch.zeros_like)
    tied.heads[0].bias.data = tied.heads[1].bias.data
    refused = {"register_hook": hooked, "shares": tied, "max_norm": nn.Embedding(4, 4, max_norm=1)}
    for words, model in refused.items():
        with pytest.raises(swapstore.ConfigError, match=words):
            start(folder, model)


@scenario
def a_gan_on_two_engines(folder):
    """Batch norm would see other batches, so every rank gets the same images."""
    gan = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/gan.py")))
    plain = gan.make_networks()
    steppers = [
        SimpleNamespace(backward=torch.Tensor.backward, step=gan.make_adam(n).step) for n in plain
    ]
    expected = [gan.iterate(*plain, *steppers) for _ in range(3)]
    paged, config = gan.make_networks(), gan.make_config(str(folder))
    engines = [
        swapstore.initialize(model=n, optimizer=gan.make_adam(n), config=config)[0] for n in paged
    ]
    for losses in expected:
        assert gan.iterate(*paged, *engines) == pytest.approx(losses, rel=1e-4)
    for pair in zip(paged, plain, strict=True):
        assert_matches(*pair, **CLOSE)


def small_llama(**settings):
    return language_model(num_hidden_layers=2, vocab_size=101, **settings)


def train_llama(model, steps):
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, **ADAMW)
    for step in steps:
        model(input_ids=ids_of(step, True), labels=ids_of(step, True)).loss.backward()
        nn.utils.clip_grad_norm_(parameters, 0.2)
        optimizer.step()
        optimizer.zero_grad()
    return model


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


@scenario
def lora_on_a_pretrained_model_reads_only_each_ranks_rows(folder):
    on_rank_0(lambda: small_llama(tie_word_embeddings=True).save_pretrained(folder / "base"))
    plain = with_lora(small_llama(tie_word_embeddings=True))
    with swapstore.Store(folder, "128KiB") as store:
        model = with_lora(hf.from_pretrained(folder / "base", store))
        assert store.stats().stored_bytes == 0
        engine = start(folder, model, gradient_accumulation_steps=1)
        whole = sum(p.nbytes for p in plain.parameters())
        assert store.stats().written_bytes < 1.2 * whole / dist.get_world_size()
        for step in range(3):
            engine.backward(engine(input_ids=ids_of(step), labels=ids_of(step)).loss)
            engine.step()
        assert_matches(model, train_llama(plain, range(3)), **CLOSE)
        assert_same(*(m.generate(input_ids=ids_of(0), max_new_tokens=3) for m in (model, plain)))
        swapstore.export_weights(folder / "adapter", model)
    base = small_llama(tie_word_embeddings=True)
    assert_matches(peft.PeftModel.from_pretrained(base, folder / "adapter"), plain, **CLOSE)


@scenario
def collectives_that_run_on_do_not_read_evicted_memory(folder):
    from torch.distributed import _functional_collectives as functional

    ranks, world = dist.get_world_size(), dist.group.WORLD
    with swapstore.Store(folder, "96KiB") as store:
        parts = nn.ParameterList(torch.full((8192,), float(n)) for n in range(12))
        swapstore.offload(parts.requires_grad_(False), store)
        time.sleep(0.5 * bool(dist.get_rank()))  # so that rank 0's are still queued
        pending = [functional.all_gather_tensor(part, 0, world) for part in parts]
        assert [whole.unique().tolist() for whole in pending] == [[n] for n in range(12)]
        functional.all_reduce_inplace(parts[1], "sum", world)
        summed = torch.ops._c10d_functional.all_reduce_(parts[2], "sum", world.group_name)
        assert (parts[1][-1], summed[-1]) == (ranks, 2 * ranks) and summed is parts[2]


@scenario
def a_frozen_base_is_read_in_place_or_quantized(folder):
    on_rank_0(lambda: small_llama().save_pretrained(folder / "base"))
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    for options in {}, {"quantization_config": nf4}:
        load = transformers.LlamaForCausalLM.from_pretrained
        plain = with_lora(load(folder / "base", device_map="cpu", **options))
        with swapstore.Store(folder, "96KiB") as store:
            model = with_lora(hf.from_pretrained(folder / "base", store, in_place=True, **options))
            engine = start(folder, model.train(), gradient_accumulation_steps=1)
            for step in range(2):
                engine.backward(engine(input_ids=ids_of(step), labels=ids_of(step)).loss)
                engine.step()
            assert_matches(model, train_llama(plain.train(), range(2)), **CLOSE)
            assert store.stats().in_place_read_bytes
            if not options:
                share = sum(p.nbytes for p in plain.parameters()) / dist.get_world_size()
                assert store.stats().disk_bytes < share / 2


class InOrder(hf.Trainer):
    def _get_train_sampler(self, dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)


class ForTrainer(Net):
    def forward(self, ids):
        return {"loss": super().forward(ids)}


@scenario
def the_trainer_clips_whole_parameters_with_the_shards(folder):
    data = [{"ids": ids} for step in range(2) for ids in ids_of(step, True)]
    optimizer = torch.optim.SGD((plain := Net()).parameters(), 1.0)
    norms = []
    for step in range(2):
        plain(ids_of(step, True)).backward()
        norms.append(nn.utils.clip_grad_norm_(plain.parameters(), 0.2).item())
        optimizer.step()
        optimizer.zero_grad()
    for fp16, tolerance in ((False, 1e-4), (True, 5e-3)):
        config = {"gradient_accumulation_steps": 1, "fp16": {"initial_scale_power": 10}}
        args = hf.TrainingArguments(
            folder,
            deepspeed=config_for(folder, optimizer={"type": "SGD"}, **config),
            per_device_train_batch_size=len(ids_of(0)),
            num_train_epochs=1,
            max_grad_norm=0.2,
            lr_scheduler_type="constant",
            learning_rate=1.0,
            fp16=fp16,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        (run := InOrder(ForTrainer(), args, train_dataset=data)).train()
        logged = [log["grad_norm"] for log in run.state.log_history[:2]]
        assert logged == pytest.approx(norms, rel=tolerance)
        assert_matches(run.model, plain, rtol=tolerance, atol=tolerance)
        assert_same_on_all_ranks(run.model.gain.item())


@scenario
def checkpoints_on_each_node_are_refused_across_nodes(folder):
    config = config_for(folder, gradient_accumulation_steps=1, optimizer=None)
    args = hf.TrainingArguments(folder, deepspeed=config, max_grad_norm=0.2, save_on_each_node=True)
    makers = {
        "save_on_each_node": lambda: hf.Trainer(ForTrainer(), args).model,
        "use_node_local_storage": lambda: start(
            folder, Net(), checkpoint={"use_node_local_storage": True}
        ),
    }
    for setting, make in makers.items():
        if os.environ["GROUP_WORLD_SIZE"] == "1":
            assert is_sharded(make().head.weight)
        else:
            with pytest.raises(swapstore.ConfigError, match=setting):
                make()


@scenario
def the_trainer(folder):
    data = [{"input_ids": ids, "labels": ids} for step in range(4) for ids in ids_of(step, True)]

    def trainer():
        args = hf.TrainingArguments(
            folder,
            deepspeed=config_for(folder, gradient_accumulation_steps="auto", optimizer=None),
            per_device_train_batch_size=len(share_of(ids_of(0, True))),
            num_train_epochs=1,
            max_grad_norm=0.2,
            lr_scheduler_type="constant",
            learning_rate=1e-3,
            adam_epsilon=1e-6,
            weight_decay=0.1,
            eval_strategy="steps",
            eval_steps=2,
            save_steps=2,
            disable_tqdm=True,
            load_best_model_at_end=True,
        )
        run = InOrder(small_llama(), args, train_dataset=data, eval_dataset=data[:7])
        run.get_decay_parameter_names = lambda model: [n for n, _ in model.named_parameters()]
        return run

    whole, resumed = trainer(), trainer()
    whole.train()
    assert whole.state.best_global_step == 4
    assert_matches(whole.model, train_llama(small_llama(), range(4)), **CLOSE)
    resumed.train(str(folder / "checkpoint-2"))
    assert_matches(resumed.model, whole.model)
    resumed.save_model(folder / "final")
    assert_matches(whole.model, transformers.LlamaForCausalLM.from_pretrained(folder / "final"))


@scenario
def a_run_moves_from_three_ranks_to_two(folder):
    engine = start(folder, Net(dist.get_world_size() % 3))
    if dist.get_world_size() == 3:
        train(engine, range(3)).save_checkpoint(folder.parent.parent / "moving")
    else:
        engine.load_checkpoint(folder.parent.parent / "moving")
        assert_matches(train(engine, range(3, 6)).module, trained_plainly(range(6)), **CLOSE)


@scenario
def a_loops_own_backward_and_clip_see_the_sum(folder):
    engine = start(folder, Net(), gradient_clipping=0)
    for step in range(4):
        engine(ids_of(step)).backward()
        if step % 2:
            assert swapstore.clip_grad_norm_(engine.parameters(), MAX_NORM) > MAX_NORM
        engine.step()
    assert_matches(engine.module, trained_plainly(range(4)), **CLOSE)


@scenario
def a_signal_to_one_rank_stops_all_at_one_step(folder):
    def run(name, signal_at):
        model = fully_shard(swapstore.offload(mlp(depth=4), store))
        return model, run_recipe(folder / name, model, loss_of, 3, signal_at)

    with swapstore.Store(folder / "swap", "1MiB") as store:
        assert run("cut", 1 if dist.get_rank() == 1 else None)[1] == [0, 1]
        (resumed, steps), (whole, _) = run("cut", None), run("whole", None)
        assert steps == [2]
        assert_matches(resumed, whole)
        signal.signal(signal.SIGTERM, lambda *_: swapstore.save_checkpoint(folder / "no", whole))
        with pytest.raises(swapstore.SwapError, match="Set a flag"):
            signal.raise_signal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@scenario
def interleave_runs_in_sequence(folder):
    def micro_step(step):
        engine.backward(engine(ids_of(step)))
        engine.step()

    engine = start(folder, Net())
    swapstore.interleave(engine, micro_step, range(4))
    assert_matches(engine.module, trained_plainly(range(4)), **CLOSE)


@scenario
def the_update_in_backward_gives_the_deferred_numbers(folder):
    def run(early, checkpointing, accumulation):
        config = {"gradient_clipping": 0, "gradient_accumulation_steps": accumulation}
        own = {"swapstore": {"update_in_backward": early, "host_memory": "384KiB"}}
        engine = start(folder, Net(0, checkpointing), **config, **own)
        counts, state = [], engine.optimizer.state
        for step in range(3 * accumulation):
            engine.backward(engine(ids_of(step)))
            counts.append(int(state.get(engine.module.blocks[2].up.weight, {}).get("step", 0)))
            engine.step()
        assert counts[-1] == (3 if early else 2)
        assert_went_to_disk(engine.store)
        return engine

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("swapstore.optim.passes._BATCH_BYTES", 1)
        for options in (False, 1), (True, 2):
            ours, theirs = run(True, *options), run(False, *options)
            assert_matches(ours.module, theirs.module)
            assert ours.get_global_grad_norm() == theirs.get_global_grad_norm()


def main(root, *names):
    dist.init_process_group("gloo")  # as DeepSpeed's scripts may
    assert set(names) <= {run.__name__ for run in SCENARIOS}
    for run in SCENARIOS:
        if not names or run.__name__ in names:
            run(Path(root, str(dist.get_world_size()), run.__name__))
            on_rank_0(lambda: print("passed:", run.__name__, flush=True))  # noqa: B023
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
