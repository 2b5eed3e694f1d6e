"""DeepSpeed's names, by module. Each stands for "module:attribute", which is imported when used."""

VERSION = "0.20.3"  # whose behaviour is followed, and which libraries check

_HERE, _ENGINE = "swapstore.deepspeed", "swapstore.engine"


def _from(module: str, names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names.split()}


_ZERO = _from(f"{_ENGINE}.zero", "Init GatheredParameters") | _from(
    f"{_HERE}.parameters",
    "ZeroParamStatus register_external_parameter unregister_external_parameter",
)
_ADAM = _from(f"{_HERE}.optimizers", "DeepSpeedCPUAdam FusedAdam")
_LION = _from(f"{_HERE}.optimizers", "DeepSpeedCPULion FusedLion")
_LOGGING = _from(f"{_HERE}.utils", "logger log_dist")
_ACCESSORS = _from(
    f"{_HERE}.accessors",
    " ".join(
        f"safe_{verb}_{extent}_{what}"
        for verb in ("get", "set")
        for extent in ("full", "local")
        for what in ("fp32_param", "grad", "optimizer_state")
    ),
)
_LEAVES = _from(
    f"{_HERE}.utils", "set_z3_leaf_modules unset_z3_leaf_modules get_z3_leaf_modules z3_leaf_module"
)
_CHECKPOINTING = _from(
    f"{_ENGINE}.checkpointing", "checkpoint configure is_configured non_reentrant_checkpoint reset"
)
_COMM = _from(f"{_HERE}.comm", "get_rank get_world_size get_local_rank get_world_group") | _from(
    "torch.distributed",
    "ReduceOp all_gather all_gather_into_tensor all_gather_object all_reduce all_to_all "
    "all_to_all_single barrier broadcast broadcast_object_list destroy_process_group gather "
    "get_global_rank irecv is_available is_initialized isend monitored_barrier new_group recv "
    "reduce reduce_scatter reduce_scatter_tensor scatter send",
)
_INIT_DISTRIBUTED = _from(_ENGINE, "init_distributed")
_ACCELERATOR = _from(f"{_HERE}.accelerator", "get_accelerator")

MODULES: dict[str, dict[str, str]] = {
    "": _from(_ENGINE, "initialize init_inference add_config_arguments DeepSpeedEngine")
    | _from(f"{_HERE}.utils", "logger log_dist")
    | _INIT_DISTRIBUTED
    | _ACCELERATOR
    | {"__version__": f"{_HERE}.names:VERSION"},
    "accelerator": _ACCELERATOR,
    "checkpoint": {},
    "checkpoint.utils": _from(f"{_HERE}.utils", "clone_tensors_for_torch_save"),
    "checkpointing": _CHECKPOINTING,
    "comm": _COMM | _INIT_DISTRIBUTED,
    "launcher": {},
    "launcher.runner": _from(f"{_HERE}.launcher", "DEEPSPEED_ENVIRONMENT_NAME main"),
    "ops": {},
    "ops.adagrad": _from(f"{_HERE}.optimizers", "DeepSpeedCPUAdagrad"),
    "ops.adam": _ADAM,
    "ops.adam.cpu_adam": _ADAM,
    "ops.adam.fused_adam": _ADAM,
    "ops.lion": _LION,
    "runtime": {},
    "runtime.activation_checkpointing": {},
    "runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "runtime.engine": _from(_ENGINE, "DeepSpeedEngine"),
    "runtime.lr_schedules": _from(f"{_HERE}.utils", "VALID_LR_SCHEDULES")
    | _from(f"{_ENGINE}.schedules", "LRRangeTest OneCycle WarmupLR WarmupDecayLR WarmupCosineLR"),
    "runtime.utils": _from(f"{_HERE}.utils", "see_memory_usage"),
    "runtime.zero": _ZERO,
    "runtime.zero.partition_parameters": _ZERO,
    "utils": _LOGGING | _ACCESSORS | _LEAVES,
    "utils.groups": _from(
        f"{_HERE}.comm",
        "_get_data_parallel_group _get_data_parallel_rank _get_data_parallel_world_size "
        "_get_model_parallel_rank _get_model_parallel_world_size "
        "_get_sequence_parallel_rank _get_sequence_parallel_world_size",
    ),
    "utils.logging": _LOGGING,
    "utils.tensor_fragment": _ACCESSORS,
    "utils.zero_to_fp32": _from(
        f"{_HERE}.to_fp32",
        "get_fp32_state_dict_from_zero_checkpoint load_state_dict_from_zero_checkpoint "
        "convert_zero_checkpoint_to_fp32_state_dict",
    ),
    "zero": _ZERO,
    "zero.partition_parameters": _ZERO,
}

_DATA_PARALLEL = "Use `initialize` on the whole model: it is paged, and so need not be split"
# What to use for a name that is not here, by any part of it.
INSTEAD = {
    "moe": "Use a mixture of experts of ordinary modules, such as transformers has",
    "pipe": _DATA_PARALLEL,
    "PipelineModule": _DATA_PARALLEL,
    "PipelineEngine": _DATA_PARALLEL,
    "tp_model_init": _DATA_PARALLEL,
    "module_inject": _DATA_PARALLEL,
    "sequence": "Use swapstore.offload_activations for long sequences",
    "sequence_parallel": "Use swapstore.offload_activations for long sequences",
    "profiling": "Use torch.profiler, or torch.utils.flop_counter",
    "monitor": "Use swapstore.start_metrics_server, or log from the script",
    "inference": "Use init_inference",
    "op_builder": "There is nothing to build",
    "stage3": "To size a job, use `swapstore plan`",
    "stage_1_and_2": "To size a job, use `swapstore plan`",
    "OnDevice": "Use torch.device as a context, or zero.Init",
    "comm": "Use torch.distributed",
    "ops": "Use swapstore.AdamW, or one of torch.optim",
}
