"""A data set that reports on the worker that loads it. A spawned worker imports this."""

import os
from pathlib import Path

from faults.processes import swap_files

from swapstore import StorageError


class Inspector:
    def __init__(self, folder, weight=None):
        self.folder, self.weight = folder, weight

    def __len__(self):
        return 3

    def __getitem__(self, index):
        refusal = None
        try:
            if self.weight is not None:
                self.weight.sum()
        except StorageError as error:
            refusal = str(error)
        threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
        held = swap_files(self.folder) + [name for name in threads if "swapstore" in name]
        return os.getpid(), held, refusal
