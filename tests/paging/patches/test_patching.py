"""Patches are documented, applied on demand, and refuse by name when a target is missing."""

import importlib
import re
import sys
from pathlib import Path

from programs import run

from swapstore import patching
from swapstore.deepspeed import trainers
from swapstore.hf.internals import LOADER
from swapstore.hf.streaming import BY_NAME
from swapstore.optim import clipping, passes
from swapstore.paging.patches import catalog
from swapstore.store import signals
from swapstore.training.interleaving.planning import BACKWARD

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CHECKED = (signals.WRAPPING, *catalog.FOR_MODELS, LOADER, BACKWARD, passes.PATCH, clipping.PATCH)


def row_of(patch):
    waits = patch in catalog.FOR_MODELS and patch.module not in ("torch", "torch.optim.optimizer")
    when = patch.when + f", once `{patch.module}` is imported" * waits
    return f"| {patch.feature} | {patch.what} | {when} | {patch.why} |"


def test_the_manual_lists_every_patch():
    patches = (*CHECKED, BY_NAME, *trainers.PATCHES, *catalog.LISTED)
    sources = "".join(path.read_text() for path in (ROOT / "swapstore").rglob("*.py"))
    assert len(re.findall(r"\bPatch\(", sources)) == len(patches)
    lines = (ROOT / "docs/process-effects.md").read_text().splitlines()
    rows = list(map(row_of, patches))
    assert [line for line in lines if line.startswith("| ")][1:] == rows, "\n".join(rows)


def test_the_installed_packages_have_every_target():
    patching.install(*CHECKED)
    for patch in CHECKED:
        importlib.import_module(patch.module)
    assert [patch.feature for patch in CHECKED if not patch.is_checked] == []
    assert [name for patch in CHECKED for name in patch.missing] == []


def test_missing_targets(tmp_path):
    assert "all refused" in run(sys.executable, HERE / "without_targets.py", tmp_path)


def test_without_step_hooks_a_model_runs_and_optimizers_are_refused():
    script = """if True:
        import sys, torch, swapstore
        del sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook
        with swapstore.Store(None, "1MiB") as store:
            layer = swapstore.offload(torch.nn.Linear(2, 2), store)
            layer(torch.ones(2)).sum().backward()
            assert layer.bias.grad.tolist() == [1, 1]
            torch.optim.SGD(torch.nn.Linear(2, 2).parameters()).step()
            try:
                torch.optim.SGD(layer.parameters())
            except swapstore.ConfigError as error:
                print(error)
    """
    assert re.search("optimizer steps .* no .*step_post_hook", run(sys.executable, "-c", script))
