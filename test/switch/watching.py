"""`watching.py OUT NAME SCRIPT ARGUMENT...` runs a script twice: eagerly, and then as it is.

It saves the expression NAME after each run, and the kernels that were launched on the emulator.
It imports nothing of the backend, so that only the script's environment can switch that on.
"""

import contextlib
import runpy
import sys
from unittest import mock

import torch

from inductor_rocm import emulator


@contextlib.contextmanager
def emulated_kernels():
    """Yield a list with the name and the matrix instructions of each launch."""
    launches, launch = [], emulator.launch

    def noted(program, **arguments):
        stats = launch(program, **arguments)
        launches.append((program.name, stats.matrix_instructions))
        return stats

    with mock.patch.object(emulator, "launch", noted):
        yield launches


def main():
    out, name, *sys.argv[:] = sys.argv[1:]
    assert "inductor_rocm.backend" not in sys.modules
    found = {}
    for stance in ("force_eager", "default"):
        with torch.compiler.set_stance(stance), emulated_kernels() as launches:
            value = eval(name, runpy.run_path(sys.argv[0], run_name="__main__"))
        found[stance] = value, launches
    torch.save(found, out)


if __name__ == "__main__":
    main()
