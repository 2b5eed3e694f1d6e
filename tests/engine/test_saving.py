import copy
import zipfile

import pytest
import safetensors.torch
import torch
from configs import nvme_config
from memory import growth_mib
from oracle import batch
from runs import Net, assert_same_state, flattened

import swapstore
from swapstore.checkpoint.saving import save

SETTINGS = {
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "scheduler": {
        "type": "WarmupCosineLR",
        "params": {"total_num_steps": 9, "warmup_num_steps": 2},
    },
}
CASES = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 12, "loss_scale_window": 1}},
    "bf16 RMSprop": {"bf16": {"enabled": True}, "optimizer": {"type": "RMSprop"}},
}


def start(folder, seed=0, **config):
    torch.manual_seed(seed)
    config = nvme_config(folder / "swap", **SETTINGS | config)
    return swapstore.initialize(model=Net(depth=6), config=config)[0]


def train(engine, steps):
    for _ in range(steps):
        inputs = batch(engine.micro_steps, dtype=engine.module.gain.dtype)
        engine.backward(engine(inputs).float().square().mean())
        engine.step()
    return engine


def state_of(engine):
    counters = engine.global_steps, engine.skipped_steps, engine.optimizer.cur_scale
    return flattened([engine.module.state_dict(), engine.optimizer.state_dict(), counters])


@pytest.mark.parametrize("case", CASES)
def test_a_resume_in_the_middle_of_a_batch_is_exact(tmp_path, case):
    engine = train(start(tmp_path, **CASES[case]), 5)
    assert engine.save_checkpoint(tmp_path / "run", client_state={"epoch": (1, 2)})
    expected = state_of(train(engine, 7))
    resumed = start(tmp_path, seed=1, swapstore={"host_memory": "2MiB"}, **CASES[case])
    path, client_state = resumed.load_checkpoint(tmp_path / "run")
    assert (path, client_state) == (str(tmp_path / "run/global_step2"), {"epoch": (1, 2)})
    assert_same_state(state_of(train(resumed, 7)), expected)


def test_tags_and_latest(tmp_path, caplog):
    engine = start(tmp_path)
    assert engine.load_checkpoint(tmp_path / "run") == (None, None)
    assert "Nothing was loaded" in caplog.text
    train(engine, 2).save_checkpoint(tmp_path / "run", 7)
    train(engine, 2).save_checkpoint(tmp_path / "run", "best", save_latest=False)
    assert (tmp_path / "run/latest").read_text() == "7"
    for tag, steps in [(None, 1), ("best", 2), (7, 1)]:
        engine.load_checkpoint(tmp_path / "run", tag)
        assert engine.global_steps == steps
    with pytest.raises(swapstore.ConfigError, match="no such folder"):
        engine.load_checkpoint(tmp_path / "run", "worst")
    for tag in ("../out", "/out", "", "latest"):
        with pytest.raises(swapstore.ConfigError, match="tag"):
            engine.save_checkpoint(tmp_path / "run", tag)
    (tmp_path / "run/latest").write_text("../run/7")
    with pytest.raises(swapstore.ConfigError, match="tag"):
        engine.load_checkpoint(tmp_path / "run")


def test_parts_of_a_checkpoint(tmp_path):
    trained = train(start(tmp_path), 6)
    trained.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=True)
    engine = start(tmp_path, seed=1)
    frozen = engine.frozen.clone()
    with pytest.raises(swapstore.ConfigError, match="only the model has frozen"):
        engine.load_checkpoint(tmp_path / "run")
    engine.load_checkpoint(tmp_path / "run", load_module_strict=False, load_module_only=True)
    assert torch.equal(engine.turned, trained.turned) and torch.equal(engine.frozen, frozen)
    assert (engine.global_steps, len(engine.optimizer.state)) == (0, 0)


def test_what_is_not_this_engines_is_refused_before_anything_changes(tmp_path):
    other = train(start(tmp_path, seed=1, scheduler=None), 2)
    other.save_checkpoint(tmp_path, "unscheduled")
    swapstore.save_checkpoint(tmp_path / "bare", other.module, other.optimizer)
    (tmp_path / "theirs").mkdir()
    torch.save({}, tmp_path / "theirs/mp_rank_00_model_states.pt")
    engine = start(tmp_path)
    before = state_of(engine)
    for tag, words in {
        "unscheduled": "scheduler",
        "bare": "no engine",
        "theirs": "fp32.py",
    }.items():
        with pytest.raises(swapstore.ConfigError, match=words):
            engine.load_checkpoint(tmp_path, tag)
    assert_same_state(state_of(engine), before)


def damaged_copies(value):
    """With each item, at any depth, replaced or removed."""
    for key in value if isinstance(value, dict) else range(len(value)):
        inner = damaged_copies(value[key]) if isinstance(value[key], dict | list) else ()
        for replacement in (None, "text", [0.5] * 3, float("nan"), *inner):
            changed = copy.copy(value)
            changed[key] = replacement
            yield changed
        changed = copy.copy(value)
        del changed[key]
        yield changed


@pytest.mark.parametrize(
    "scheduler",
    [
        SETTINGS["scheduler"],
        pytest.param({"type": "StepLR", "params": {"step_size": 1}}, marks=pytest.mark.repeat),
    ],
)
def test_a_damaged_extra_is_refused_before_anything_changes(tmp_path, scheduler):
    def trained(steps):
        settings = SETTINGS | CASES["fp16"] | {"scheduler": scheduler}
        config = nvme_config(tmp_path, **settings | {"gradient_accumulation_steps": 1})
        engine = swapstore.initialize(model=torch.nn.Linear(2, 2), config=config)[0]
        for _ in range(steps):
            engine.backward(engine(torch.ones(2, dtype=torch.float16)).sum())
            engine.step()
        return engine

    source, engine = trained(2), trained(1)
    source.save_checkpoint(tmp_path, "run")
    extra = swapstore.load_checkpoint(tmp_path / "run", source.module)
    for damaged in damaged_copies(extra):
        save(tmp_path / "run", source.module, source.optimizer, damaged)
        before = copy.deepcopy([state_of(engine), engine.lr_scheduler.state_dict()])
        try:
            engine.load_checkpoint(tmp_path)
        except (swapstore.ConfigError, swapstore.CorruptionError):
            assert_same_state(state_of(engine), before[0])
            assert engine.lr_scheduler.state_dict() == before[1]
        else:  # torch's schedulers take any number, and keep their own for a key that is missing
            assert scheduler["type"] == "StepLR"
            assert damaged["engine"]["scheduler"] != extra["engine"]["scheduler"]
            engine.lr_scheduler.step()
            engine = trained(1)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"])
def test_the_16_bit_model_opens_with_plain_tools(tmp_path, name):
    engine = train(start(tmp_path, **CASES["bf16"]), 6)
    assert engine.save_16bit_model(tmp_path / "out", name)
    read = torch.load if name.endswith("bin") else safetensors.torch.load_file
    assert_same_state(read(tmp_path / "out" / name), engine.module_state_dict())
    assert [path.name for path in (tmp_path / "out").iterdir()] == [name]


def test_the_16_bit_model_is_a_sound_zip_file(tmp_path):
    engine = start(tmp_path, **CASES["bf16"])
    engine.module.register_buffer("no_elements", torch.empty(0))
    engine.module.register_buffer("several_tiles", torch.rand(5 << 20))
    engine.save_16bit_model(tmp_path)
    torch.save(torch.load(tmp_path / "pytorch_model.bin"), tmp_path / "plain")

    def crcs(name):
        """Of each tensor, in the directory and in the descriptor that follows its bytes."""
        data = (tmp_path / name).read_bytes()
        with zipfile.ZipFile(tmp_path / name) as archive:
            assert archive.testzip() is None
            found = [r.CRC for r in archive.infolist() if "/data/" in r.filename]
        return [(crc, b"PK\x07\x08" + crc.to_bytes(4, "little") in data) for crc in found]

    assert crcs("pytorch_model.bin") == crcs("plain")


def test_the_16_bit_model_is_never_whole_in_ram(tmp_path):
    setup = """
        offload = {"offload_param": {"device": "nvme", "nvme_path": folder}}
        config = {"zero_optimization": offload, "swapstore": {"host_memory": "32MiB"}}
        with swapstore.zero.Init(config=config):
            model = nn.ParameterList(torch.ones(1 << 22) for _ in range(20))
        engine = swapstore.initialize(model=model, config=config)[0]
    """
    assert growth_mib(tmp_path, setup, "engine.save_16bit_model(folder)") < 80
    assert all(t.eq(1).all() for t in torch.load(tmp_path / "pytorch_model.bin").values())
