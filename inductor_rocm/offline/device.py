"""Enter the virtual device, once it is clear that this machine can build for the target."""

from __future__ import annotations

import contextlib
import functools
import subprocess
import sys

from inductor_rocm.compat import seams
from inductor_rocm.compat.triton_build import KernelSpec, build
from inductor_rocm.errors import UnknownArch
from inductor_rocm.heuristics.chips import CHIPS
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.processes import python_environment

_PROBE = """
import sys
from inductor_rocm.offline.device import build_probe
build_probe(sys.argv[1], int(sys.argv[2]))
"""


def virtual_device(target: Target) -> contextlib.AbstractContextManager[None]:
    from inductor_rocm.compat import virtual

    return virtual.virtual_device(target, loader="inductor_rocm.offline.runtime")


def require_compiler(target: Target) -> None:
    """Raise a clear error unless Triton is here and knows the chip."""
    seams.require()
    if target.arch not in CHIPS and not _compiler_knows(target.arch, target.chip.wave_size):
        raise UnknownArch(
            f"the installed Triton cannot build for {target.arch}. Check the name, or upgrade it."
        )


@functools.cache
def _compiler_knows(arch: str, wave_size: int) -> bool:
    # In a process of its own, since LLVM aborts on a processor that it does not know.
    command = [sys.executable, "-c", _PROBE, arch, str(wave_size)]
    probe = subprocess.run(command, capture_output=True, env=python_environment(), check=False)
    return probe.returncode == 0 and b"not a recognized processor" not in probe.stderr


def build_probe(arch: str, wave_size: int) -> None:
    source = "import triton\n@triton.jit\ndef kernel(out):\n    triton.language.store(out, 1)\n"
    build(KernelSpec(source, {"out": "*i32"}, [], [], {}, "hip", arch, wave_size))
