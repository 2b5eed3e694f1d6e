"""Stands in for DeepSpeed, for scripts and libraries whose imports cannot be changed.

    names       DeepSpeed's modules, and what each of their names is here
    importing   makes those modules, as `deepspeed.X` and as `swapstore.X`
    trainers    what is patched in accelerate, transformers and TRL
    launcher    the `deepspeed` command
    path/       what `swapstore run` puts on the command's paths

Importing it and `install` import neither torch nor any of those libraries.
"""

import sys

from swapstore import running
from swapstore.errors import ConfigError

__all__ = ["install"]


def install() -> None:
    """Makes `import deepspeed` give swapstore in this process, as `swapstore run` does."""
    from swapstore import patching
    from swapstore.deepspeed import importing, trainers

    if running.is_standing_in:
        return
    if sys.modules.get("deepspeed"):
        raise ConfigError(
            "DeepSpeed itself has been imported already. Restart Python, and call "
            "swapstore.deepspeed.install() first."
        )
    running.is_standing_in = True
    sys.modules.pop("deepspeed", None)
    sys.meta_path.insert(0, importing.StandIn())
    trainers.forget_that_it_was_missing()
    patching.install(*trainers.PATCHES)
