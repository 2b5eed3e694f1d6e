"""The patches that a paged model needs. To add one, declare it and name it here."""

from swapstore.paging.patches import (
    composites,
    dtensors,
    exporting,
    fsdp,
    functions,
    grouped,
    guards,
    heap,
    optimizers,
    quantized,
    tracers,
)
from swapstore.patching import Patch

FOR_MODELS = (
    heap.MALLOC,
    *composites.PATCHES,
    functions.FUNCTIONS,
    grouped.GROUPED_MM,
    *quantized.PATCHES,
    *guards.PATCHES,
    *optimizers.PATCHES,
    fsdp.FSDP2,
    dtensors.SHARDS,
    *exporting.PATCHES,
    *tracers.PATCHES,
)

# Changes that use public interfaces, and so are made unchecked by the code that needs them.
LISTED = (
    Patch(
        "DeepSpeed's module names",
        "A finder at the end of `sys.meta_path`; under `swapstore run`, another at its start",
        "They make `swapstore.zero` and the like, and `deepspeed` with its package metadata.",
        "From the import of swapstore",
    ),
    Patch(
        "forks",
        "Handlers that run in the child",
        "It must not use its parent's stores, locks, pending signals or OpenMP threads.",
        "From the import of the store",
    ),
    Patch(
        "new modules",
        "Global hooks on the registration of parameters and submodules; a default dtype",
        "They page or cast the parameters that the calling thread makes.",
        "Inside `building`, `zero.Init` and `hf.from_pretrained`",
    ),
    Patch(
        "CUDA's allocator",
        "An out-of-memory observer, where the allocator takes one",
        "The weights that are kept on the GPU make room.",
        "From the first weights on a GPU",
    ),
    Patch(
        "ranks",
        "torchrun's environment variables, the current GPU, and at most a rank's share of threads",
        "mpirun and srun do not set them.",
        "From `init_distributed`, `initialize` or `hf.TrainingArguments`",
    ),
)
