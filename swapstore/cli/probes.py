"""The trials of `swapstore doctor`. Each does the thing itself, and says how to fix a failure."""

import contextlib
import ctypes
import os
import re
import resource
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from swapstore import kernels
from swapstore.aio import SwapFile
from swapstore.aio.files import file_system_of
from swapstore.errors import SwapError
from swapstore.kernels.rules import AdamRule
from swapstore.service import connect
from swapstore.sizes import GIB, MIB, format_size
from swapstore.store import BlockStore, Store, cgroups
from swapstore.store.arena import Arena
from swapstore.store.budget import choose_budget
from swapstore.store.launchers import local_ranks
from swapstore.store.machine import cgroup_room, memory_per_rank

if TYPE_CHECKING:
    from swapstore.engine.config import Config

_REMOTE = ("nfs", "cifs", "smb", "fuse", "ceph", "lustre", "9p", "virtiofs")
_TRIAL_BYTES = 8 * MIB


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "error"]  # an error means that training cannot work
    finding: str
    fix: str | None = None


def graded(check: str, finding: str, fix: str | None) -> Finding:
    return Finding(check, "warning" if fix else "ok", finding, fix)


def of_drive(folder: str) -> Iterator[Finding]:
    try:
        with contextlib.closing(SwapFile(folder)) as file:
            direct, free, path = file.direct, file.free_bytes(), file.folder
        _swap_and_compare(folder, "auto")
    except SwapError as error:
        yield Finding("swapping", "error", str(error), "Choose a writable folder on a sound drive.")
        return
    yield Finding("swapping", "ok", f"{format_size(_TRIAL_BYTES)} went to {folder!r} and back")
    try:
        _swap_and_compare(folder, "libaio")
        yield Finding("libaio", "ok", "works")
    except SwapError as error:
        fix = "Install libaio, or raise fs.aio-max-nr. Threads do the I/O meanwhile, more slowly."
        yield Finding("libaio", "warning", str(error), fix)

    local = "Use a folder on a local NVMe drive with ext4 or XFS."
    yield graded("direct I/O", "works" if direct else "refused", None if direct else local)
    kind = file_system_of(path)
    if kind in ("tmpfs", "ramfs"):
        yield Finding("file system", "warning", f"{kind}, which is RAM and saves none", local)
    else:
        slow = kind.startswith((*_REMOTE, "zfs", "overlay"))
        yield graded("file system", kind or "unknown", local if slow else None)
    drive, is_fast = _drive_under(path)
    measure = "`swapstore bench` measures it. NVMe is several times as fast as other drives."
    yield graded("drive", drive, None if is_fast else measure)
    room = "Free some space: training takes about 16 bytes a parameter."
    yield graded("free space", format_size(free), room if free < 16 * GIB else None)


def of_machine(host_memory: int | None, has_drives: bool) -> Iterator[Finding]:
    budget = choose_budget(host_memory, has_drives)
    yield _huge_pages()
    available, room, ranks = memory_per_rank(), cgroup_room(), local_ranks()
    each = f" to each of {ranks} ranks" * (ranks > 1)
    limit = "no cgroup limit" if room is None else f"the cgroup leaves {format_size(room)}"
    yield graded(
        "memory",
        f"{format_size(available)} available{each} ({limit}), for a pool of {format_size(budget)}",
        "Lower host_memory, or raise the limit." if budget > available else None,
    )
    yield _locking(budget)
    yield _simd()
    yield _gpu()


def of_config(path: Path, ranks: int) -> "tuple[list[Finding], Config | None]":
    """The findings, and the config if it can be used."""
    from swapstore.engine.config.loading import load_for, remarks_on

    try:
        config = load_for(path, ranks)
    except SwapError as error:
        return [Finding("config", "error", str(error), "Correct the config.")], None
    findings = [Finding("config", "ok", line) for line in _explain(config, ranks)]
    for text, matters in remarks_on(path):
        fix = "Correct or remove it." if matters else None
        findings.append(Finding("config", "warning" if matters else "ok", text, fix))
    if server := config.swapstore.server:
        findings.append(_service(server))
    return findings, config


def _explain(config: "Config", ranks: int) -> Iterator[str]:
    pool = config.swapstore.host_memory
    where = (
        f"RAM and {', '.join(map(repr, config.nvme_paths))}" if config.nvme_paths else "RAM only"
    )
    if config.swapstore.server:
        yield f"State lives in the service at {config.swapstore.server!r}."
    else:
        yield f"State lives in {where}, with {format_size(pool) if pool else 'the default'} pool."
    total, micro, steps = config.batches(ranks)
    yield f"A batch of {total} is {steps} micro-batches of {micro} on each of {ranks} ranks."
    precision = "the model's precision" if config.precision_is_auto else config.precision
    clipping = (
        f"clipping at {config.gradient_clipping}" if config.gradient_clipping else "no clipping"
    )
    optimizer = config.optimizer.type if config.optimizer else "the script's optimizer"
    scheduler = f" and {config.scheduler.type}" if config.scheduler else ""
    yield f"It trains in {precision}, by {optimizer}{scheduler}, with {clipping}."
    if config.auto:
        yield f'Filled by a Trainer, and else by default ("auto"): {", ".join(config.auto)}'


def _service(socket: str) -> Finding:
    try:
        with connect(socket) as store:
            return Finding("service", "ok", f"connected to {store!r}")
    except SwapError as error:
        return Finding("service", "error", str(error), "Start `swapstore serve` as this user.")


def _swap_and_compare(folder: str, backend: str) -> None:
    sent = np.frombuffer(bytearray(os.urandom(_TRIAL_BYTES)), np.uint8)
    received = np.empty_like(sent)
    with contextlib.closing(BlockStore([folder], 4 * MIB, 1, backend)) as store:
        block = store.allocate(sent.nbytes, "test data")
        store.write(block, 0, sent.nbytes, sent.ctypes.data, sent)
        store.read(block, 0, sent.nbytes, received.ctypes.data, received)
    if not np.array_equal(sent, received):
        raise SwapError(f"The test data came back changed from {folder!r}.")


def _drive_under(folder: Path) -> tuple[str, bool]:
    number = folder.stat().st_dev
    device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    while lower := next((device / "slaves").glob("*"), None):  # under LVM, RAID or encryption
        device = lower.resolve()
    device = device.parent if (device / "partition").exists() else device
    if not (rotational := device / "queue/rotational").exists():
        return "not a block device that Linux shows here", False
    if device.name.startswith("nvme"):
        return f"{device.name}, NVMe", True
    if device.name.startswith(("vd", "xvd")):
        return f"{device.name}, a virtual disk", False
    return f"{device.name}, {'spinning' if '1' in rotational.read_text() else 'not NVMe'}", False


def _huge_pages() -> Finding:
    def in_use() -> int:
        match = re.search(r"AnonHugePages: *(\d+)", cgroups.read(Path("/proc/self/smaps_rollup")))
        return int(match[1]) if match else 0

    arena, before = Arena(_TRIAL_BYTES), in_use()
    ctypes.memset(arena.address, 1, arena.size)
    granted = in_use() > before
    arena.release()
    fix = (
        "echo madvise > /sys/kernel/mm/transparent_hugepage/enabled; they can double the bandwidth."
    )
    return graded("huge pages", "granted" if granted else "not granted", None if granted else fix)


def _locking(budget: int) -> Finding:
    try:
        arena = Arena(budget // MIB * MIB or MIB)  # whose memory is never touched
    except SwapError as error:
        return Finding("locking", "error", str(error), "Lower host_memory, or raise `ulimit -v`.")
    arena.release()
    if arena.locked:
        return Finding("locking", "ok", "the pool can be locked in RAM")
    limit = format_size(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0])
    fix = (
        "If the system has swap space, set `ulimit -l unlimited` (systemd: LimitMEMLOCK=infinity)."
    )
    return Finding("locking", "warning", f"the limit of {limit} is below the pool's size", fix)


def _simd() -> Finding:
    operands = [array("f", [value] * 64) for value in (1, 1, 0, 0)]
    rule = AdamRule("float32", lr=0.5, beta1=0.5, beta2=0.75, eps=0)
    rule.run([operand.buffer_info()[0] for operand in operands], 64)
    level = kernels.LEVELS[kernels.level]
    if set(operands[0]) != {0.5}:
        return Finding("SIMD", "error", f"the {level} Adam is wrong", "Reinstall swapstore.")
    slow = level == "portable" and os.uname().machine == "x86_64"
    return graded("SIMD", f"Adam runs as {level}", "Have the VM pass AVX2 on." if slow else None)


def _gpu() -> Finding:
    try:
        import torch
    except (ImportError, OSError) as error:
        return Finding("CUDA", "error", f"torch cannot be imported: {error}", "pip install torch")
    if not torch.cuda.is_available():
        cause = "sees no GPU" if torch.version.cuda else "was built without CUDA"
        fix = "Training will use the CPU. For a GPU, install a CUDA build of torch and its driver."
        return Finding("CUDA", "warning", f"torch {torch.__version__} {cause}", fix)
    from swapstore.paging import offload

    try:
        with Store(None, "16MiB") as store:
            layer = torch.nn.Linear(64, 64)
            expected = layer.weight.sum().item()
            actual = offload(layer, store, "cuda").weight.sum().item()
        if abs(actual - expected) > 1e-3:
            raise SwapError("a paged weight came out changed")
    except RuntimeError as error:
        return Finding("CUDA", "error", str(error), "Check `nvidia-smi`, and torch's CUDA version.")
    return Finding("CUDA", "ok", f"a paged layer ran on {torch.cuda.get_device_name()}")
