"""Makes an environment with each dependency at the lowest version that pyproject.toml allows.

The exception is torch, of which another version would be a download of several GB. It and the
built swapstore are linked in from the environment that runs this script.
"""

import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

LINKED = ("*swapstore*", "torch*", "functorch", "triton*", "nvidia*", "cuda*")
# Not trl, which needs a later accelerate than we do.
FOR_TESTS = ("hypothesis", "peft", "pytest", "pytest-timeout", "pytest-xdist", "pyyaml")
FOR_TESTS += ("bitsandbytes",)

folder = Path(sys.argv[1])
project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
floors = [r.split(">=") for r in project["dependencies"] + project["optional-dependencies"]["hf"]]
pins = [f"{name}=={version}" for name, version in floors if name != "torch"]

venv.create(folder, clear=True, symlinks=True)
packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
for pattern in LINKED:
    for path in Path(sysconfig.get_path("purelib")).glob(pattern):
        (packages / path.name).symlink_to(path)
pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
subprocess.run([*pip, "install", "--no-compile", *pins, *FOR_TESTS], check=True)
