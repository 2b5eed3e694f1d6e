"""Each kind of training loop gives exactly what it gives unpaged."""

import gc
import threading

import pytest
import torch
import transformers as hf
from daemons import engine_of
from memory import growth_mib
from oracle import assert_same_weights, assert_went_to_disk
from scenarios import both_ways, dense, stack, training
from torch import nn
from torch.utils.checkpoint import checkpoint

import swapstore
from swapstore.paging import is_paged


def network():
    return stack(dense, 16)


def inputs(**options):
    return torch.randn(4, 64, **options)


def plain_loss(model, step):
    return model(inputs()).square().mean()


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 128}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=3, num_attention_heads=4))


def test_modules_repeated_skipped_and_reordered(open_store):
    def loss_of(model, step):
        x = inputs()
        for index in torch.randint(len(model), (8 + 3 * step,)):
            x = model[index](x)
        return x.square().mean()

    both_ways(open_store, network, training(loss_of, steps=5))


def gan_steps(model, kind):
    generator, critic = model[:8], model[8:]
    for_generator, for_critic = kind(generator.parameters()), kind(critic.parameters())
    for _ in range(3):
        critic.zero_grad()
        critic(inputs()).mean().backward()
        fake = generator(inputs())
        (-critic(fake.detach())).mean().backward()
        for_critic.step()
        generator.zero_grad()
        critic(fake).mean().backward()
        for_generator.step()


@pytest.mark.parametrize("kind", [torch.optim.Adam, swapstore.Adam])
def test_two_optimizers_taking_turns(open_store, kind):
    both_ways(open_store, network, lambda model: gan_steps(model, kind))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulation(open_store, set_to_none):
    def scenario(model):
        optimizer = swapstore.AdamW(model.parameters(), max_grad_norm=0.01)
        for step in range(3):
            optimizer.zero_grad(set_to_none)
            for _ in range(step + 2):
                plain_loss(model, step).backward()
            optimizer.step()

    both_ways(open_store, network, scenario)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_one_encoder_applied_twice(open_store, reentrant, frozen):
    def build():
        model = network().append(nn.Dropout(0.2))
        model[2:12].requires_grad_(not frozen)
        return model

    def encode(model):
        x = inputs(requires_grad=True)
        for first in range(0, len(model), 6):
            x = checkpoint(model[first : first + 6], x, use_reentrant=reentrant)
        return x

    both_ways(open_store, build, training(lambda m, step: (encode(m) * encode(m)).sum()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_checkpointing(open_store, reentrant):
    def loss_of(model, step):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        ids = torch.randint(128, (2, 6))
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    both_ways(open_store, llama, training(loss_of))


def test_two_backward_passes_over_a_retained_graph(open_store):
    def loss_of(model, step):
        output = model(inputs())
        output.sum().backward(retain_graph=True)
        return output.square().mean()

    both_ways(open_store, network, training(loss_of))


def test_gradient_penalty(open_store):
    def loss_of(model, step):
        x = inputs(requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    both_ways(open_store, network, training(loss_of))


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_autograd_grad_and_hessian_products(open_store):
    def scenario(model):
        parameters = list(model.parameters())
        first = torch.autograd.grad(plain_loss(model, 0), parameters, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), parameters)
        assert all(p.grad is None for p in parameters)
        plain_loss(model, 0).backward()
        plain_loss(model, 0).backward(create_graph=True)
        third = torch.autograd.grad(parameters[0].grad.square().sum(), parameters)
        model[0].zero_grad()
        plain_loss(model, 0).backward(inputs=parameters[:1])
        return first, second, third

    both_ways(open_store, network, scenario)


@pytest.mark.not_on("mock", reason="it has no lazy zeros, which forward mode needs")
def test_function_transforms(open_store):
    def scenario(model):
        def loss(parameters, x):
            return torch.func.functional_call(model, parameters, x).sum()

        parameters = {name: p.detach() for name, p in model.named_parameters()}
        per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(parameters, inputs())
        return per_sample, torch.func.jvp(model, (inputs(),), (inputs(),))

    both_ways(open_store, network, scenario)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, swapstore.AdamW])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_grad_scaler(open_store, anywhere, dtype, kind):
    where = "cuda" if anywhere.type == "cuda" else "cpu"
    clip = swapstore.clip_grad_norm_ if kind is swapstore.AdamW else nn.utils.clip_grad_norm_

    def scenario(model):
        model[3].requires_grad_(False)
        optimizer, scaler = kind(model.parameters()), torch.amp.GradScaler(where, 2.0**10)
        scales = []
        for step in range(4):
            optimizer.zero_grad()
            with torch.autocast(where, dtype):
                loss = model(model(inputs())).float().square().mean()
            scaler.scale(loss * (float("inf") if step == 1 else 1)).backward()
            scaler.unscale_(optimizer)
            clip(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [1024, 512, 512, 512]

    both_ways(open_store, network, scenario)


@pytest.mark.not_on("twin", "service", "mock", "cuda", reason="it runs in a process of its own")
def test_autocast_keeps_no_copy_of_the_model(tmp_path):
    growth = growth_mib(
        tmp_path,
        setup="""
        with swapstore.building(swapstore.Store(folder, "32MiB")):
            model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(100)))
        model[50:].requires_grad_(False)
        """,
        measured="""
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.ones(1, 1024)).sum()
        loss.backward()
        """,
    )
    assert growth < 70  # the trainable and the frozen half each have 100 MiB of casts


def test_evaluation_and_generation_between_steps(open_store):
    def scenario(model):
        optimizer, outputs = swapstore.AdamW(model.parameters()), []
        for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
            ids = torch.randint(128, (1, 6))
            model.train()(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            with mode():
                outputs.append(model.eval()(ids).logits)
                outputs.append(model.generate(ids, max_new_tokens=3, num_beams=2, do_sample=True))
        return outputs

    both_ways(open_store, llama, scenario)


def test_bookkeeping_stays_bounded(open_store):
    store = open_store("200KiB")
    model = swapstore.offload(network(), store)
    optimizer = swapstore.AdamW(model.parameters())

    def work(rounds):
        for _ in range(rounds):
            plain_loss(model, 0).backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.inference_mode(), torch.autocast("cpu"):
                for _ in range(4):
                    model(inputs())
        gc.collect()
        return len(gc.get_objects()), store.stats().disk_bytes

    objects, disk = work(5)
    later_objects, later_disk = work(70)
    assert later_objects - objects < 500
    assert later_disk <= 1.2 * disk
    forecast = engine_of(store)._scheduler.tenants[0].forecast
    assert len(forecast._segments) < forecast.now
    assert_went_to_disk(store)


class Failure(Exception):
    pass


def fail(*_):
    raise Failure


@pytest.mark.parametrize("error", ["forward", "backward", "shapes", "fill", "optimizer"])
def test_an_exception_in_the_middle_of_a_step(open_store, error):
    def go_wrong(model, optimizer):
        middle = model[8][0]
        if error == "shapes":
            middle(torch.ones(3))
        if error == "fill":
            middle.weight.data.normal_(std=-1)
        hook = {
            "forward": lambda: middle.register_forward_hook(fail),
            "backward": lambda: middle.weight.register_hook(fail),
            "optimizer": lambda: optimizer.register_step_pre_hook(fail),
        }
        with hook[error]():
            plain_loss(model, 0).backward()
            optimizer.step()

    def scenario(model):
        optimizer = swapstore.AdamW(model.parameters())
        for step in range(3):
            with pytest.raises((Failure, RuntimeError)):
                go_wrong(model, optimizer)
            plain_loss(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            assert not is_paged(model[0][0].weight.clone())

    both_ways(open_store, network, scenario)


def test_freezing_and_unfreezing(open_store):
    def scenario(model):
        optimizer = swapstore.AdamW(model.parameters())
        for step in range(4):
            optimizer.zero_grad()
            for index, block in enumerate(model):
                for parameter in block.parameters():
                    parameter.requires_grad = (index + step) % 3 != 0
            plain_loss(model, step).backward()
            optimizer.step()

    model = both_ways(open_store, lambda: network().requires_grad_(False), scenario)
    assert is_paged(model[1][0].weight.grad)


def test_stepping_inside_backward(open_store):
    def scenario(model):
        optimizers = {p: swapstore.AdamW([p]) for p in model.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(step)
        for index in range(3):
            plain_loss(model, index).backward()

    both_ways(open_store, network, scenario)


def test_evaluation_on_several_threads(open_store):
    def scenario(model):
        batches, outputs = [inputs() for _ in range(4)], {}

        def evaluate(index):
            with torch.no_grad():
                outputs[index] = [model(batches[index]) for _ in range(3)]

        threads = [threading.Thread(target=evaluate, args=(index,)) for index in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [outputs[index] for index in range(4)]

    both_ways(open_store, network, scenario)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_torch_compile(open_store, backend):
    def train(model, prepare):
        torch.manual_seed(1)
        optimizer = swapstore.AdamW(model.parameters(), eps=1e-3)
        forward, step = prepare(model), prepare(optimizer.step)
        for index in range(3):
            plain_loss(forward, index).backward()
            step()
            optimizer.zero_grad()
        return model

    torch.compiler.reset()
    torch.manual_seed(0)
    plain = train(network(), lambda function: function)
    torch.manual_seed(0)
    store = open_store("160KiB")
    model = swapstore.offload(network(), store)
    train(model, lambda function: torch.compile(function, backend=backend))
    assert_same_weights(model, plain)
    assert_went_to_disk(store)


@pytest.mark.not_on("mock", reason="it has no collectives")
def test_a_collective_writes_to_paged_gradients(open_store, tmp_path):
    def scenario(model):
        plain_loss(model, 0).backward()
        for parameter in model.parameters():
            torch.distributed.all_gather_into_tensor(parameter.grad, parameter.detach() * 2)
            torch.distributed.all_reduce(parameter.grad, async_op=True).wait()
        return swapstore.clip_grad_norm_(model.parameters(), 1e9)

    rendezvous = f"file://{tmp_path}/rendezvous"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", rendezvous, rank=0, world_size=1)
    try:
        both_ways(open_store, network, scenario)
    finally:
        torch.distributed.destroy_process_group()
