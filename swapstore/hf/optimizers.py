"""The Trainer's names for bitsandbytes' optimizers, which choose ours. It need not be installed."""

import contextlib
from typing import Any

from torch.optim import Optimizer

from swapstore.engine.config import Config
from swapstore.errors import ConfigError
from swapstore.log import announce, logger
from swapstore.optim import AdamW, Lion
from swapstore.optim.base import RuleOptimizer
from swapstore.training.fast_path import is_from_bitsandbytes

_OURS: dict[str, tuple[type[RuleOptimizer], int]] = {
    "adamw_bnb_8bit": (AdamW, 8),
    "adamw_8bit": (AdamW, 8),
    "paged_adamw_8bit": (AdamW, 8),
    "paged_adamw_32bit": (AdamW, 32),
    "lion_8bit": (Lion, 8),
    "paged_lion_8bit": (Lion, 8),
    "lion_32bit": (Lion, 32),
    "paged_lion_32bit": (Lion, 32),
}
# For these the Trainer takes the embeddings' addresses, which paged weights do not have.
_REFUSED = ("ademamix_8bit", "paged_ademamix_8bit", "rmsprop_bnb_8bit")
_WAY_OUT = 'Use optim="adamw_8bit" or "lion_8bit", which choose swapstore\'s own.'
_WRAPPED = "__bnb_optimizer_quant_state__"


def replacement_for(args: Any, config: Config) -> tuple[type[Optimizer], dict[str, Any]] | None:
    """Our class, with the arguments that the plain Trainer would give to bitsandbytes'."""
    name = str(getattr(args.optim, "value", args.optim))
    if name in _REFUSED:
        raise ConfigError(f"bitsandbytes' optim={name!r} does not support paging. {_WAY_OUT}")
    if name not in _OURS:
        return None
    cls, bits = _OURS[name]
    if (choice := config.state_choice(config.precision)) and choice.bits != bits:
        raise ConfigError(
            f"The config's {choice.key} asks for {choice.bits}-bit state, but optim={name!r} "
            f"for {bits} bits. Remove one of the two."
        )
    if args.optim_args:
        logger.warning(f"Ignoring optim_args, as the plain Trainer does with optim={name!r}.")
    announce(f"swapstore: optim={name!r} chooses swapstore.{cls.__name__} with state_bits={bits}")
    options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2)}
    return cls, options | {"state_bits": bits} | (
        {"eps": args.adam_epsilon} if cls is AdamW else {}
    )


def check_class(cls: Any, options: dict[str, Any]) -> None:
    """Checks the Trainer's `optimizer_cls_and_kwargs`."""
    if isinstance(cls, type) and is_from_bitsandbytes(cls) and options.get("optim_bits") == 8:
        raise ConfigError(
            f"The Trainer cannot make bitsandbytes' {cls.__name__} with optim_bits=8 for a paged "
            f"model. {_WAY_OUT}"
        )


def reading_their_state(optimizer: Optimizer) -> contextlib.AbstractContextManager[Any]:
    """Inside it, one of ours that loads bitsandbytes' state converts it, or else refuses it."""
    if not isinstance(optimizer, RuleOptimizer):
        return contextlib.nullcontext()
    return optimizer.register_load_state_dict_pre_hook(_converted)


def _converted(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    states = {index: own | own.get(_WRAPPED, {}) for index, own in saved["state"].items()}
    if not any("state1" in state for state in states.values()):
        return saved
    if any("qmap1" in state for state in states.values()):
        raise ConfigError(
            "The checkpoint's optimizer.pt holds bitsandbytes' 8-bit state, which swapstore cannot "
            "read. Load the checkpoint's weights with from_pretrained, and start a new run."
        )
    names = {"step": "step", "state1": "exp_avg", "state2": "exp_avg_sq"}
    return {
        "state": {
            index: {ours: state[theirs] for theirs, ours in names.items() if theirs in state}
            for index, state in states.items()
        },
        "param_groups": [optimizer.defaults | group for group in saved["param_groups"]],
    }
