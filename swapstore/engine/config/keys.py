"""Sorts a config's keys: honoured, renamed, not needed, ignored, refused or unknown."""

import contextlib
import difflib
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from swapstore.engine.config.sections import Config, Section
from swapstore.errors import ConfigError

_BUFFERS = "buffer_count buffer_size max_in_cpu pin_memory fast_init pipeline_read pipeline_write"
_STAGE3 = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold
    max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save allgather_sequential
    gather_fp16_weights_on_model_save module_granularity_threshold
    use_all_reduce_for_fetch_params"""

# By section. They tune how DeepSpeed moves or checks things, and change no result.
NOT_NEEDED = {
    "": """communication_data_type compile disable_allgather disable_python_gc
        dump_state fp32_allreduce gradient_predivide_factor graph_harvesting log_level
        memory_breakdown nebula prescale_gradients seq_parallel_communication_data_type
        sparse_gradients timers use_data_before_expert_parallelism vocabulary_size
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer""",
    "zero_optimization.": f"""allgather_bucket_size allgather_partitions compute_grad_norm
        contiguous_gradients cpu_offload_use_pin_memory elastic_checkpoint enable_sanity_checks
        ignore_unused_parameters leaf_module legacy_stage1 load_from_fp32_weights
        log_trace_cache_warnings memory_efficient_linear mics_hierarchical_params_gather
        mics_shard_size overlap_comm override_module_apply parameter_alignment
        pipeline_loading_checkpoint reduce_bucket_size reduce_scatter reflow
        retain_gpu_grad_partition_until_step round_robin_gradients
        save_muon_momentum_buffer_in_memory sub_group_size use_multi_rank_bucket_allreduce
        zero_hpz_partition_size {_STAGE3} {" ".join(f"stage3_{k}" for k in _STAGE3.split())}""",
    "zero_optimization.offload_param.": _BUFFERS,
    "zero_optimization.offload_optimizer.": f"""{_BUFFERS} cpuadam_cores_perc pipeline ratio
        super_offload""",
    "optimizer.": "legacy_fusion",
    "bf16.": """auto_cast bf16_master_weights_and_grads check_grad_overflow check_overflow
        hysteresis immediate_grad_update initial_scale_power loss_scale loss_scale_window
        min_loss_scale""",
    "activation_checkpointing.": """contiguous_memory_optimization number_checkpoints
        partition_activations profile synchronize_checkpoint_boundary""",
    "checkpoint.": "checkpoint_serialization load_universal parallel_write tag_validation writer",
    "aio.": "intra_op_parallelism overlap_events single_submit thread_count use_gds",
}

# Reports that swapstore does not make.
IGNORED = ("comet", "comms_logger", "csv_monitor", "flops_profiler", "tensorboard", "wandb")


def _is_on(value: Any) -> bool:
    """Whether a switch is on, or any of a section's, at any depth."""
    if not isinstance(value, dict):
        return value is True or value == 1
    if "enabled" in value:
        return _is_on(value["enabled"])
    return any(_is_on(inner) for inner in value.values() if isinstance(inner, dict))


def _is_asked_for(value: Any) -> bool:
    """Whether a section that counts by being there is there, and not disabled."""
    return bool(value) and not (isinstance(value, dict) and value.get("enabled") is False)


def _above_one(*keys: str) -> Callable[[Any], bool]:
    def applies(value: Any) -> bool:
        sizes = [value.get(key) for key in keys] if isinstance(value, dict) else [value]
        return any(isinstance(size, int | float) and size > 1 for size in sizes)

    return applies


_SWITCHES = """amp autotuning compression_training curriculum_learning data_efficiency eigenvalue
    elasticity hybrid_engine progressive_layer_drop quantize_training torch_autocast
    fp16.fp16_master_weights_and_grads zero_optimization.zero_quantized_gradients
    zero_optimization.zero_quantized_nontrainable_weights
    zero_optimization.zero_quantized_weights"""

# What would change the mathematics, with the test of whether a value asks for it.
REFUSED: dict[str, Callable[[Any], bool]] = dict.fromkeys(_SWITCHES.split(), _is_on) | {
    "expert_parallel": lambda value: _is_on(value) or _above_one("autoep_size")(value),
    "gradient_allreduce_op": lambda value: str(value).lower() != "mean",
    "pipeline": _above_one("stages"),
    "sequence_parallel_size": _above_one(),
    "sparse_attention": _is_asked_for,
    "tensor_parallel": _above_one("autotp_size", "tp_size"),
    "weight_quantization": _is_asked_for,
    "zero_optimization.zenflow": lambda value: value == {} or _is_asked_for(value),
}

_BETAS = (0.9, 0.999)
_TEXTS = ("nvme_path", "server")  # which may look like numbers, or be called "auto"


@dataclass
class Sorted:
    settings: dict[str, Any] = field(default_factory=dict)  # for `Config`
    auto: list[str] = field(default_factory=list)
    not_needed: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)


def sort_keys(given: dict[str, Any]) -> Sorted:
    found = Sorted()
    found.settings = _sort(_modernized(_typed(given)), Config, "", found)
    return found


def suggestion_for(unknown: str) -> str | None:
    """The nearest right key: the same name in another section, or else a similar one."""
    section, _, name = unknown.rpartition(".")
    known = [*_honoured(Config, ""), *REFUSED, *IGNORED]
    known += [prefix + key for prefix, keys in NOT_NEEDED.items() for key in keys.split()]
    known += [f"optimizer.params.{key}" for key in ("lr", "betas", "eps", "weight_decay")]

    def likeness(key: str) -> float:
        parent, _, last = key.rpartition(".")
        names = difflib.SequenceMatcher(None, name.lower()[:100], last).ratio()
        return names + 0.1 * (parent == section) + 0.01 * parent.startswith(section)

    best = max(known, key=likeness)
    return best if likeness(best) > 0.7 else None


def _is_not_needed(dotted: str) -> bool:
    """TRL writes some such keys at the top level, with their dots."""
    section, dot, key = dotted.rpartition(".")
    return key in NOT_NEEDED.get(section + dot, "").split()


def _sort(given: dict[str, Any], model: type[Section], prefix: str, found: Sorted) -> Any:
    kept = {}
    for key, value in given.items():
        dotted = prefix + key
        if key in model.model_fields and dotted != "auto":
            section = _section_in(model, key)
            if value == "auto" and key in ("fp16", "bf16"):
                value = {"enabled": "auto"}
            if _is_auto(value):
                found.auto.append(dotted)
            elif section and isinstance(value, dict):
                kept[key] = _sort(value, section, f"{dotted}.", found)
            elif key == "params" and isinstance(value, dict):
                found.auto += [f"{dotted}.{name}" for name in value if _is_auto(value[name])]
                kept[key] = {name: item for name, item in value.items() if not _is_auto(item)}
                if isinstance(betas := kept[key].get("betas"), list):
                    betas[:2] = [
                        d if b == "auto" else b for b, d in zip(betas, _BETAS, strict=False)
                    ]
            else:
                kept[key] = value
        elif dotted in REFUSED:
            if value != "auto" and REFUSED[dotted](value):
                switch = isinstance(value, dict) and "enabled" in value
                found.refused.append(dotted + ".enabled" * switch)
        elif dotted in IGNORED:
            found.ignored += [dotted] * _is_on(value)
        elif _is_not_needed(dotted):
            found.not_needed.append(dotted)
        else:
            found.unknown.append(dotted)
    # As in DeepSpeed, an empty section names no optimizer, and one without a type no scheduler.
    if not prefix and given.get("optimizer") == {}:
        del kept["optimizer"]
    if not prefix and ("scheduler.type" in found.auto or kept.get("scheduler") == {}):
        del kept["scheduler"]
    return kept


def _is_auto(value: object) -> bool:
    return value == "auto" or (isinstance(value, list) and set(map(str, value)) == {"auto"})


def _section_in(model: type[Section], key: str) -> type[Section] | None:
    annotation = model.model_fields[key].annotation
    for kind in (annotation, *typing.get_args(annotation)):
        if isinstance(kind, type) and issubclass(kind, Section):
            return kind
    return None


def _honoured(model: type[Section], prefix: str) -> Iterator[str]:
    for key in model.model_fields:
        if prefix + key != "auto":
            yield prefix + key
        if section := _section_in(model, key):
            yield from _honoured(section, f"{prefix}{key}.")


def _typed(value: Any) -> Any:
    """Turns quoted numbers and truth values into real ones, and 8.0 into 8."""
    if isinstance(value, dict):
        typed = {key: item if key in _TEXTS else _typed(item) for key, item in value.items()}
        return {key: item for key, item in typed.items() if item is not None}
    if isinstance(value, list):
        return list(map(_typed, value))
    if isinstance(value, str):
        word = value.strip().removesuffix(",").lower()  # Hjson reads `True,` as text
        words = {"true": True, "false": False, "null": None, "auto": "auto"}
        if word in words:
            return words[word]
        with contextlib.suppress(ValueError):
            value = float(word)
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53
    return int(value) if whole else value


def _modernized(given: dict[str, Any]) -> dict[str, Any]:
    """Replaces old key names."""
    if "bfloat16" in given:
        old = given.pop("bfloat16")
        if _is_on(given.setdefault("bf16", old)) != _is_on(old):
            raise ConfigError("Bad config: bf16 and its old name bfloat16 contradict each other.")
    zero = given.get("zero_optimization")
    if isinstance(zero, bool):
        given["zero_optimization"] = {"stage": int(zero)}
    elif isinstance(zero, dict):
        for old, new in (
            ("cpu_offload", "offload_optimizer"),
            ("cpu_offload_param", "offload_param"),
            ("cpu_offload_params", "offload_param"),
        ):
            if _is_on(zero.pop(old, False)):
                zero.setdefault(new, {"device": "cpu"})
    return given
