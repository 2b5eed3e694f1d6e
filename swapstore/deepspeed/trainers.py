"""What accelerate, transformers and TRL need changed to train on our engine within the budget."""

import contextlib
import importlib
import os
import sys
from typing import Any

from swapstore.errors import ConfigError
from swapstore.log import warn_once
from swapstore.patching import Function, Patch
from swapstore.running import USE_DEEPSPEED, accelerate_wants_deepspeed

_IF_AVAILABLE = (
    *("DeepSpeedEngineWrapper", "DeepSpeedOptimizerWrapper", "DeepSpeedSchedulerWrapper"),
    *("DummyOptim", "DummyScheduler", "HfDeepSpeedConfig"),
    *("get_active_deepspeed_plugin", "map_pytorch_optim_to_deepspeed"),
)
_WHEN = "Under `swapstore run` or `deepspeed.install`"


def forget_that_it_was_missing() -> None:
    """accelerate and transformers decide as they are imported whether to define what needs it."""
    if "accelerate.utils" in sys.modules:
        theirs = vars(importlib.import_module("accelerate.utils.deepspeed"))
        for name in ("accelerate.utils", "accelerate.accelerator", "transformers.trainer"):
            if module := sys.modules.get(name):
                vars(module).update({key: theirs[key] for key in _IF_AVAILABLE if key in theirs})
    if module := sys.modules.get("transformers.integrations.deepspeed"):
        importlib.reload(module)
        vars(sys.modules["transformers.integrations"]).pop("HfDeepSpeedConfig", None)


def _has_gpu() -> bool:
    return bool(sys.modules["torch"].accelerator.is_available())


def _on_cpus_too(their_init: Function) -> Function:
    def init(state: Any, cpu: bool = False, **options: Any) -> None:
        if accelerate_wants_deepspeed() and not state._shared_state:
            from swapstore.distributed import launching

            if cpu and _has_gpu():
                raise ConfigError(
                    "A DeepSpeed config trains on the GPU if there is one. To use the CPU, set "
                    "CUDA_VISIBLE_DEVICES to nothing."
                )
            launching.export_any_place()
            if not _has_gpu():
                cpu, options["backend"] = False, "gloo"
        their_init(state, cpu, **options)

    return init


def _with_a_group(their_init: Function) -> Function:
    def init(state: Any, mixed_precision: Any = None, cpu: bool = False, **options: Any) -> None:
        partial = sys.modules["accelerate.state"].PartialState
        if accelerate_wants_deepspeed() and not state._shared_state and not _has_gpu():
            os.environ.pop("ACCELERATE_USE_CPU", None)
            cpu = False
        if accelerate_wants_deepspeed() and partial._shared_state.get("backend", "") is None:
            partial._reset_state()  # it was made before the plugin, and saw no other rank
        their_init(state, mixed_precision, cpu, **options)

    return init


def _without_empty_groups(their_prepare: Function) -> Function:
    """DeepSpeed drops them, and so the schedulers that its runs saved do not count them."""

    def prepare(accelerator: Any, *objects: Any) -> Any:
        for groups in (vars(o).get("param_groups", ()) for o in objects if hasattr(o, "step")):
            if groups and not any("initial_lr" in group for group in groups):
                groups[:] = [group for group in groups if group["params"]]
        return their_prepare(accelerator, *objects)

    return prepare


def _at_any_stage(their_get: Function) -> Function:
    def get_state_dict(accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if consolidate := getattr(type(model), "_zero3_consolidated_16bit_state_dict", None):
            return consolidate(model)
        return their_get(accelerator, model, *args, **kwargs)

    return get_state_dict


def _keeping_deepspeed(their_post_init: Function) -> Function:
    def post_init(args: Any) -> None:
        with contextlib.ExitStack() as stack:
            if (args.deepspeed or accelerate_wants_deepspeed()) and not _has_gpu():
                args.use_cpu = True  # or else bf16 is refused
            if args.deepspeed and args.use_cpu and USE_DEEPSPEED not in os.environ:
                os.environ[USE_DEEPSPEED] = "true"
                stack.callback(os.environ.pop, USE_DEEPSPEED, None)
            their_post_init(args)

    return post_init


def _interleaving(their_get: Function) -> Function:
    def get_batch_samples(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from swapstore.hf.interleaving import interleave_training_steps

        batches, items = their_get(trainer, *args, **kwargs)
        if trainer.deepspeed is not None and trainer.deepspeed._config.swapstore.interleave:
            interleave_training_steps(trainer, batches)
        return batches, items

    return get_batch_samples


def _training(their_train: Function) -> Function:
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from swapstore.hf.interleaving import stop_interleaving

        if not (trainer.is_deepspeed_enabled or getattr(trainer, "store", None)):
            warn_once(
                "swapstore is not training this model: the Trainer has no DeepSpeed config. "
                "Pass --deepspeed config.json, or a DeepSpeed yaml to accelerate launch."
            )
        if trainer.deepspeed is not None:  # an engine of an earlier call, which is to be replaced
            trainer.model_wrapped = trainer.model
        try:
            return their_train(trainer, *args, **kwargs)
        finally:
            stop_interleaving(trainer)

    return train


def _keeping_the_optimizer(their_init: Function) -> Function:
    def deepspeed_init(trainer: Any, num_training_steps: int, inference: bool = False) -> Any:
        config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
        set_aside = vars(config).setdefault("_for_training", {})
        if not inference:
            config.config.update(set_aside)
            set_aside.clear()
            return their_init(trainer, num_training_steps)
        # Theirs would refuse stage 2, and delete the sections that a later `train` needs.
        for section in {"optimizer", "scheduler"} & config.config.keys():
            set_aside[section] = config.config.pop(section)
        config.trainer_config_finalize(trainer.args, trainer.model, num_training_steps)
        return None, None

    return deepspeed_init


def _streaming(their_load: Function) -> Function:
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        from swapstore.hf.streaming import load_into_configs_store

        return load_into_configs_store(their_load, *args, **kwargs)

    return from_pretrained


def _building(their_build: Function) -> Function:
    def from_config(*args: Any, **kwargs: Any) -> Any:
        from swapstore.hf.streaming import building_in_configs_store

        with building_in_configs_store():
            return their_build(*args, **kwargs)

    return from_config


def _on_the_main_rank(their_save: Function) -> Function:
    """`get_state_dict` gives the others None, for which they would start to gather alone."""

    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        is_idle = not kwargs.get("is_main_process", True) and kwargs.get("state_dict", {}) is None
        return None if is_idle else their_save(model, *args, **kwargs)

    return save_pretrained


def _without_gathering(their_unwrap: Function) -> Function:
    def unwrap(model: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("gather_deepspeed3_params", None)
        return their_unwrap(model, accelerator, False, *args[1:], **kwargs)

    return unwrap


def _add_attributes() -> None:
    importlib.import_module("swapstore.deepspeed.parameters").add_attributes()


PATCHES = (
    Patch(
        "`ds_id`, `ds_shape` and the like",
        "Attributes of `Tensor`, which only parameters show",
        "Scripts ask them whether a parameter has to be gathered.",
        _WHEN,
        action=_add_attributes,
    ),
    Patch(
        "accelerate's DeepSpeed plugin",
        "Wrappers on its two states, `prepare` and `get_state_dict`; optimizers are not replaced",
        "It would see one rank on CPUs, turn any optimizer into Adam, and copy weights to RAM.",
        _WHEN,
        module="accelerate.accelerator",
        wraps={
            "PartialState.__init__": _on_cpus_too,
            "AcceleratorState.__init__": _with_a_group,
            "Accelerator._prepare_deepspeed": _without_empty_groups,
            "Accelerator.get_state_dict": _at_any_stage,
            "map_pytorch_optim_to_deepspeed": lambda their_map: lambda optimizer: optimizer,
        },
    ),
    Patch(
        "`TrainingArguments(deepspeed=...)`",
        "A wrapper on `__post_init__`",
        "On CPUs it would turn DeepSpeed off.",
        _WHEN,
        module="transformers.training_args",
        wraps={"TrainingArguments.__post_init__": _keeping_deepspeed},
    ),
    Patch(
        "transformers' own Trainer",
        "Wrappers on `train`, `get_batch_samples` and `deepspeed_init`",
        "They interleave, and let it evaluate before it trains.",
        _WHEN,
        module="transformers.trainer",
        wraps={
            "Trainer.train": _training,
            "Trainer.get_batch_samples": _interleaving,
            "deepspeed_init": _keeping_the_optimizer,
        },
    ),
    Patch(
        "models made while transformers has a DeepSpeed config",
        "Wrappers on `from_pretrained`, `_from_config` and `save_pretrained`",
        "They would pass through RAM whole, and a rank with nothing to save would hang.",
        _WHEN,
        module="transformers.modeling_utils",
        wraps={
            "PreTrainedModel.from_pretrained": _streaming,
            "PreTrainedModel._from_config": _building,
            "PreTrainedModel.save_pretrained": _on_the_main_rank,
        },
    ),
    Patch(
        "saving an adapter on ranks",
        "A wrapper on PEFT's `save_pretrained`",
        "A rank with nothing to save would hang.",
        _WHEN,
        module="peft.peft_model",
        wraps={"PeftModel.save_pretrained": _on_the_main_rank},
    ),
    Patch(
        "generating in TRL",
        "A wrapper that turns `ds3_gather_for_generation` off",
        "Ranks would gather the whole model in RAM.",
        _WHEN,
        module="trl.models.utils",
        wraps={"_unwrap_model_for_generation": _without_gathering},
        optional=True,
    ),
)
