"""Hugging Face support. It needs the `hf` extra, but only once it is used."""

import importlib
from typing import TYPE_CHECKING, Any

from swapstore.hf.pretrained import from_pretrained, require_transformers

if TYPE_CHECKING:
    from swapstore.hf.arguments import ArgumentsMixin, TrainingArguments
    from swapstore.hf.trainer import Trainer, TrainerMixin

__all__ = ["ArgumentsMixin", "Trainer", "TrainerMixin", "TrainingArguments", "from_pretrained"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'swapstore.hf' has no attribute {name!r}")
    require_transformers()
    module = "arguments" if "Arguments" in name else "trainer"
    return getattr(importlib.import_module(f"swapstore.hf.{module}"), name)
