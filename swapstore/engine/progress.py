"""The line that `steps_per_print` and `wall_clock_breakdown` print."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator

import torch

from swapstore.distributed.launching import global_rank
from swapstore.engine.config import Config
from swapstore.sizes import format_size
from swapstore.store import Store
from swapstore.training.interleaving.group import current_call
from swapstore.training.updater import Updater


class Progress:
    def __init__(self, config: Config, store: Store) -> None:
        self._breaks_down = config.wall_clock_breakdown
        self._interval = config.steps_per_print or int(self._breaks_down)
        self._store = store
        self._steps = 0
        self._latest_step = -1
        self._start()

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        clock = call.clock if (call := current_call()) else time.perf_counter
        started = clock()
        yield
        if self._breaks_down:
            if torch.cuda.is_initialized():
                torch.cuda.current_stream().synchronize()
            self._phases[phase] += int(1e6 * (clock() - started))

    def note_step(self, step: int, updater: Updater, loss: torch.Tensor | None = None) -> None:
        if step == self._latest_step:
            return
        self._steps, self._latest_step = self._steps + 1, step
        if self._interval and step % self._interval == 0 and global_rank() == 0:
            print(f"swapstore: step {step}: {self._describe(updater, loss)}", flush=True)
            self._start()

    def _start(self) -> None:
        self._steps = 0
        self._phases: Counter[str] = Counter()  # microseconds
        self._since = time.perf_counter()
        self._before = self._store.stats()

    def _describe(self, updater: Updater, loss: torch.Tensor | None) -> str:
        now, before, steps = self._store.stats(), self._before, self._steps
        seconds = time.perf_counter() - self._since
        values = {
            "loss": None if loss is None else float(loss),
            "lr": float(updater.optimizer.param_groups[0]["lr"]),
            "gradient norm": updater.norm,
            "loss scale": updater.scaler.scale if updater.scaler.is_dynamic else None,
        }
        times = [f"{phase} {spent / 1e6 / steps:.3g} s" for phase, spent in self._phases.items()]
        times.append(f"{min(1, (now.stall_seconds - before.stall_seconds) / seconds):.0%} stalled")
        return (
            ", ".join(f"{name} {value:.5g}" for name, value in values.items() if value is not None)
            + f"; {seconds / steps:.3g} s a step ({', '.join(times)})"
            f"; {format_size((now.read_bytes - before.read_bytes) / steps)} read and "
            f"{format_size((now.written_bytes - before.written_bytes) / steps)} written a step"
            f"; {format_size(now.resident_bytes)} in RAM, {format_size(now.disk_bytes)} on disk"
        )
