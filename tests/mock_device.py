"""A mock accelerator, "mock:0", for catching device mistakes without a GPU.

Its tensors are plain tensors in host memory, and operators run the CPU kernels on aliases of
them. As on CUDA, operands must share a device, backward runs on a thread of its own, and
`data_ptr()` faults when the host follows it. Unlike CUDA, nothing is asynchronous.

Give it a process of its own: it becomes `torch.accelerator` for good, and it must be installed
before the first backward pass, when autograd counts the devices.
"""

import atexit
import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import re
import subprocess
import time
import types
from pathlib import Path

import torch

_TORCH = Path(torch.__file__).parent


@functools.cache
def install() -> torch.device:
    """Sets the device up, once per process, and returns it."""
    native = _native()
    torch.utils.rename_privateuse1_backend("mock")
    torch.utils.generate_methods_for_privateuse1_backend()
    torch._register_device_module("mock", _device_module())
    native.mock_install()

    # Autocast follows CUDA's lists of operators, which only this header spells out.
    header = (_TORCH / "include/ATen/autocast_mode.h").read_text().replace("\\\n", "")
    policies = {"LOWER_PRECISION_FP": 0, "FP32": 1, "FP32_SET_OPT_DTYPE": 1, "PROMOTE": 2}
    for macro, policy in policies.items():
        listed = re.search(rf"#define AT_FORALL_{macro}\(_\)(.*)", header)[1]
        for name in re.findall(r"\b_\((.*?)\)", listed):
            native.mock_autocast(name.replace(", ", ".").encode(), policy)

    torch.library.impl("aten::record_stream", "PrivateUse1", lambda tensor, stream: None)
    torch.library.impl("aten::histc", "PrivateUse1", _histogram)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        torch.library.impl("aten::_thnn_fused_lstm_cell", key, _lstm_cell)
        torch.library.impl("aten::_thnn_fused_gru_cell", key, _gru_cell)
    # The device thread aborts the process if it is still freeing a graph when Python ends.
    atexit.register(time.sleep, 0.05)
    return torch.device("mock:0")


def as_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU view of a mock tensor's memory, unknown to autograd and to the storage's use count."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.ops.mock.as_cpu(tensor)


def waits() -> int:
    """How many calls so far would have waited for a real device."""
    return _native().mock_waits()


@functools.cache
def _native() -> ctypes.CDLL:
    source = Path(__file__).resolve().with_suffix(".cpp")
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    built = source.parent.parent / "build" / "mock_device" / f"{digest}.so"
    built.parent.mkdir(parents=True, exist_ok=True)
    with built.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            partial = built.with_suffix(".partial")
            command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", source]
            command += ["-fvisibility-inlines-hidden", "-isystem", _TORCH / "include"]
            command += ["-L", _TORCH / "lib", "-lc10", "-ltorch_cpu", "-o", partial]
            subprocess.run(command, check=True)
            partial.rename(built)
    return ctypes.CDLL(str(built))


def _device_module() -> types.ModuleType:
    module = types.ModuleType("torch.mock")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: contextlib.nullcontext(),
        synchronize=lambda device=None: None,
        memory_allocated=torch.accelerator.memory_allocated,
        empty_cache=torch.accelerator.empty_cache,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # Random operators draw from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    return module


def _histogram(values, *bins):
    """Unlike the CPU's, it takes integers."""
    return torch.histc(values.cpu().double(), *bins).to(values.device, values.dtype)


# Recurrent layers expect an accelerator to have fused cells, which the CPU lacks.
def _lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    admit, forget, candidate, emit = (inputs + hidden).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    inputs, hidden = inputs.chunk(3, 1), hidden.chunk(3, 1)
    reset, keep = (inputs[0] + hidden[0]).sigmoid(), (inputs[1] + hidden[1]).sigmoid()
    candidate = (inputs[2] + reset * hidden[2]).tanh()
    return candidate + keep * (state - candidate), state.new_empty(0)
