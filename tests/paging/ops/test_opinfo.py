"""Every sample of torch's own operator tests gives the same bits on paged operands.

Each runs forward, in inference mode, in place, into `out=`, backward and backward twice.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.repeat, pytest.mark.timeout(1800)]

PARTS = 4
ROUNDING, LAYOUT, REFUSED = "other rounding", "another layout", "SwapError"
VALUES = ("forward", "inference", "into_out")
GRADIENTS = ("backward", "backward_twice")

# The operators, the ways of calling them, and what may differ.
EXCEPTIONS = [
    # They resize the operand, which is refused.
    ("resize_ addbmm", ["in_place"], REFUSED),
    # For a subclass torch also computes the vectors, in case a gradient is wanted, and LAPACK
    # then takes another route to the values.
    ("linalg.svdvals linalg.eigvalsh", VALUES, ROUNDING),
    ("linalg.cond linalg.matrix_norm linalg.norm norm.nuc", VALUES, ROUNDING),
    # For the same reason it folds a batch of one matrix into a single product.
    ("matmul __rmatmul__", VALUES, ROUNDING),
    # For a subclass torch uses formulas that do not branch on the values.
    ("prod masked.prod cumprod masked_fill", GRADIENTS, ROUNDING),
    ("linalg.vander linalg.det", ["backward_twice"], ROUNDING),
    # Those formulas, and one that does not work in place, give other strides.
    ("linalg.det ormqr", ["backward_twice"], LAYOUT),
    # By them the product of one element has a constant gradient, so the second derivative is
    # None where a plain tensor's is a rounding error.
    ("prod masked.prod", ["backward_twice"], LAYOUT),
    ("prod masked.prod", ["backward_twice"], "other values"),
    # With the driver gelsy, two runs of plain torch differ too.
    ("linalg.lstsq linalg.lstsq.grad_oriented", VALUES + GRADIENTS, ROUNDING),
]
ALLOWED = {
    (name, way, kind) for names, ways, kind in EXCEPTIONS for name in names.split() for way in ways
}


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_all_samples(tmp_path, dtype, part):
    # A process of its own, since importing the samples changes torch's global settings.
    script = Path(__file__).with_name("opinfo.py")
    command = [sys.executable, script, tmp_path, dtype, str(part), str(PARTS)]
    run = subprocess.run(command, capture_output=True, text=True)
    assert not run.returncode, run.stderr[-3000:]
    report = json.loads((tmp_path / "report.json").read_text())
    assert [found for found in report["differences"] if tuple(found[:3]) not in ALLOWED] == []
    assert report["calls"] > 2000 and report["read_bytes"] > 4096 * report["calls"] // 2
