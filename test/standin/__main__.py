"""`python -m standin MODULE ARGUMENT...` runs a module with the stand-in installed."""

import contextlib
import runpy
import sys

from standin import pytorch

module = sys.argv.pop(1)
pytorch.install(compiles=not module.endswith("probe_worker"))
with pytorch.naming_cuda() if ".doctor." in module else contextlib.nullcontext():
    runpy.run_module(module, run_name="__main__", alter_sys=True)
