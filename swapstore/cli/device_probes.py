"""The trials of `swapstore doctor --device`: pinning, bandwidth, and training against torch."""

import copy
from collections.abc import Iterator

import torch
from torch import nn

from swapstore.cli.probes import Finding, graded
from swapstore.optim import AdamW
from swapstore.paging import offload, time_copies
from swapstore.sizes import MIB
from swapstore.store import Store

_COPIED_BYTES = 128 * MIB
_SLOW = 5e9  # bytes a second: under half of what 16 lanes of PCIe 3 carry
_WIDTH, _DEPTH, _STEPS = 512, 16, 3
_REPORT = "Run scripts/gpu_check.py from swapstore's sources, and report what it prints."


def of_device(name: str, folder: str | None) -> Iterator[Finding]:
    try:
        with Store(None, 2 * _COPIED_BYTES) as store:
            is_pinned, *seconds = time_copies(store, name, _COPIED_BYTES)
    except (RuntimeError, ValueError) as error:
        yield Finding(
            "device", "error", str(error), "Check `nvidia-smi`, and torch's CUDA version."
        )
        return
    fix = None if is_pinned else "Raise `ulimit -l`. WSL and some containers limit pinning too."
    yield graded("pinning", "works" if is_pinned else "refused, so copies are slower", fix)
    for direction, taken in zip(("to", "from"), seconds, strict=True):
        rate, fix = _COPIED_BYTES / taken, "Check the link's width and speed in `nvidia-smi -q`."
        finding = f"{rate / 1e9:.1f} GB/s"
        yield graded(f"copies {direction} the device", finding, fix if rate < _SLOW else None)
    try:
        _train_and_compare(name, folder)
    except (RuntimeError, AssertionError) as error:
        yield Finding("training", "error", str(error), _REPORT)
    else:
        yield Finding("training", "ok", f"{_STEPS} steps on {name} agree with plain PyTorch")


def _train_and_compare(device: str, folder: str | None) -> None:
    """The model is four times as large as its share of the device, and its state as the pool."""
    torch.manual_seed(0)
    layers = (nn.Linear(_WIDTH, _WIDTH) for _ in range(_DEPTH))
    plain = nn.Sequential(
        *(m for layer in layers for m in (layer, nn.LayerNorm(_WIDTH), nn.Tanh()))
    )
    with Store(folder, "16MiB" if folder else "128MiB") as store:
        paged = offload(copy.deepcopy(plain), store, device, "4MiB")
        ours = AdamW(paged.parameters(), eps=1e-4)
        theirs = torch.optim.AdamW(plain.to(device).parameters(), eps=1e-4)
        for _ in range(_STEPS):
            inputs, targets = torch.randn(2, 32, _WIDTH).to(device)
            for model, optimizer in ((paged, ours), (plain, theirs)):
                nn.functional.mse_loss(model(inputs), targets).backward()
                optimizer.step()
                optimizer.zero_grad()
        for actual, expected in zip(paged.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(
                actual.detach().clone(), expected.detach(), rtol=0, atol=2e-5
            )
