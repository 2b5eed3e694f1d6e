"""Reached only if `sitecustomize` has not run. An installed DeepSpeed would else train unseen."""

import importlib
import sys

del sys.modules[__name__]
importlib.import_module("swapstore.deepspeed").install()
importlib.import_module(__name__)
