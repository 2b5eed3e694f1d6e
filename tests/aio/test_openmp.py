"""Our copies run on torch's threads, whichever runtime has them."""

import os
import sys
from pathlib import Path

from aio.disks import compile_library
from programs import run

PROGRAM = """
import ctypes, sys, torch
from swapstore.aio import copy_and_checksum
regions = ctypes.c_int.in_dll(ctypes.CDLL(sys.argv[1]), "regions")
torch.set_num_threads(2)
source = torch.ones(1 << 20)
by_torch = regions.value
copy_and_checksum(source.data_ptr(), source.nbytes)
assert by_torch and regions.value == by_torch + 1, (by_torch, regions)
"""


def test_a_preloaded_runtime_serves_us_as_it_does_torch(tmp_path):
    library = compile_library(Path(__file__).with_name("other_openmp.c"), tmp_path)
    preload = f"{os.environ.get('LD_PRELOAD', '')} {library}"
    run(sys.executable, "-c", PROGRAM, library, env=os.environ | {"LD_PRELOAD": preload})
