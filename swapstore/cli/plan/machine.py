"""What `plan` is told about the machine, and whether a job's memory fits it."""

from dataclasses import dataclass

from swapstore.cli.plan import sizing
from swapstore.sizes import GIB, MIB, format_size, round_up
from swapstore.store.budget import with_staging

_TORCH = 400 * MIB  # with Python
_CUDA = GIB  # its context and libraries, in RAM and on the GPU alike


@dataclass(frozen=True)
class Machine:
    memory: int  # available, for all ranks
    bandwidth: int  # of a drive
    endurance: int
    gpu_memory: int | None = None  # of each rank's
    free_disk: int | None = None
    has_drives: bool = True

    def beside_pool(self, job: sizing.Job) -> int:
        """All of a rank's other RAM."""
        computing = _CUDA if self.gpu_memory else sizing.working_bytes(job)
        return _TORCH + sizing.outside_pool(job) + computing

    def on_gpu(self, job: sizing.Job) -> int | None:
        """The least: the activations, and two of the largest weights with their gradients."""
        weights = sizing.outside_pool(job) - sizing.bookkeeping(job)
        weights += 4 * job.model.largest * job.width
        return _CUDA + sizing.working_bytes(job) + weights if self.gpu_memory else None

    def largest_budget(self, job: sizing.Job) -> int:
        """The largest pool that is of use, and that leaves a tenth of the spare RAM free."""
        everything = with_staging(sizing.state_bytes(job) // job.ranks) + sizing.LEAST_BUDGET
        return min(round_up(everything, MIB), self._spare(job) * 9 // 10 // MIB * MIB)

    def recommended_budget(self, job: sizing.Job) -> int:
        """Half of the spare RAM, or more if there is no drive or no room to fetch ahead.
        It is more than the machine has only if even the smallest pool is."""
        ahead = 8 * job.model.largest * job.width // job.ranks
        wanted = round_up(max(ahead, self._spare(job) // (1 + self.has_drives)), MIB)
        return max(sizing.smallest_budget(job), min(wanted, self.largest_budget(job)))

    def memory_problems(self, job: sizing.Job, budget: int) -> list[str]:
        problems = ["The pool is below the smallest."] * (budget < sizing.smallest_budget(job))
        working = f"{format_size(sizing.working_bytes(job))} of "
        working += "key-value cache" if job.is_inference else "activations"
        remedy = "Shorten the sequences or the batch"
        remedy += ", or add --checkpointing" * (not (job.is_inference or job.checkpointing))
        if (needed := job.ranks * (budget + self.beside_pool(job))) > self.memory:
            text = f"It needs {format_size(needed)} of RAM, and {format_size(self.memory)} is free."
            if not self.gpu_memory and 4 * job.ranks * sizing.working_bytes(job) > needed:
                text += f" Each rank has {working}. {remedy}; or on a GPU, give --gpu-memory."
            problems.append(text)
        if self.gpu_memory and (needed := self.on_gpu(job) or 0) > self.gpu_memory:
            can_help = needed - sizing.working_bytes(job) < self.gpu_memory
            text = f"It needs {format_size(needed)} on the GPU"
            problems.append(text + (f", with {working}. {remedy}." if can_help else "."))
        return problems

    def drive_problems(self, job: sizing.Job) -> list[str]:
        """For a job that does not fit in its pool."""
        if not self.has_drives:
            return ['The state is larger than the pool, and the config has no "nvme" device.']
        needed = sizing.state_bytes(job) + sizing.waiting_bytes(job) - job.in_place_bytes
        if self.free_disk is None or needed <= self.free_disk:
            return []
        free = format_size(self.free_disk)
        return [f"It needs {format_size(needed)} of swap space, and the drives have {free} free."]

    def _spare(self, job: sizing.Job) -> int:
        return self.memory // job.ranks - self.beside_pool(job)
