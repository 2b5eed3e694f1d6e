"""Python imports this as it starts, since `swapstore run` puts its folder first on the path."""

import importlib.machinery
import importlib.util
import os
import sys

# The command may start another environment's Python, which is left alone.
if importlib.util.find_spec("swapstore"):
    importlib.import_module("swapstore.deepspeed").install()

# The one that this hides still has to run.
_others = [entry for entry in sys.path if os.path.abspath(entry) != os.path.dirname(__file__)]
if (_spec := importlib.machinery.PathFinder.find_spec(__name__, _others)) and _spec.loader:
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
