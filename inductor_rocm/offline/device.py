"""Enter the virtual device, once it is clear that this machine can build for the target."""

from __future__ import annotations

import contextlib
import functools
import subprocess
import sys
from collections.abc import Iterator, Sequence

from inductor_rocm.compat import seams
from inductor_rocm.compat.triton_build import KernelSpec, build, version
from inductor_rocm.errors import UnknownArch
from inductor_rocm.heuristics.chips import CHIPS
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.processes import python_command, python_environment


def virtual_device(target: Target) -> contextlib.AbstractContextManager[None]:
    from inductor_rocm.compat import virtual

    return virtual.virtual_device(target, loader="inductor_rocm.offline.runtime")


def require_compiler(target: Target) -> None:
    """Raise a clear error unless Triton is here and knows the chip."""
    seams.require()
    if target.arch not in CHIPS and not compiler_knows(target.arch, target.chip.wave_size):
        raise UnknownArch(
            f"the installed Triton cannot build for {target.arch}. Check the name, or upgrade it."
        )


@contextlib.contextmanager
def naming_dropped_chips(targets: Sequence[Target]) -> Iterator[None]:
    """Explain a failed build if Triton no longer knows the chip. A graph may need no Triton."""
    try:
        yield
    except Exception as error:
        for chip in (target.chip for target in targets if "PassManager::run" in str(error)):
            if chip.backend == "hip" and not compiler_knows(chip.arch, chip.wave_size):
                raise UnknownArch(
                    f"Triton {version()} cannot build for {chip.arch}. Install a PyTorch whose "
                    "Triton can (3.8 is the last for RDNA2), or set kernels='hip', which leaves "
                    "Triton only the kernels that have no HIP form."
                ) from error
        raise


@functools.cache
def compiler_knows(arch: str, wave_size: int) -> bool:
    # In a process of its own, since LLVM aborts on a processor that it does not know.
    command = [*python_command(__name__), arch, str(wave_size)]
    probe = subprocess.run(command, capture_output=True, env=python_environment(), check=False)
    return probe.returncode == 0 and b"not a recognized processor" not in probe.stderr


def build_probe(arch: str, wave_size: int) -> None:
    source = "import triton\n@triton.jit\ndef kernel(out):\n    triton.language.store(out, 1)\n"
    build(KernelSpec(source, {"out": "*i32"}, [], [], {}, "hip", arch, wave_size))


if __name__ == "__main__":
    build_probe(sys.argv[1], int(sys.argv[2]))
