"""What makes two timings the same timing."""

from __future__ import annotations

import functools
import importlib.metadata

import torch

from inductor_rocm.autotune.libraries import requested
from inductor_rocm.autotune.problem import GemmProblem
from inductor_rocm.cache.entry import Key
from inductor_rocm.compat import settings, triton_build
from inductor_rocm.fingerprint import codegen_environment, digest
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.options import Options
from inductor_rocm.templates import gemm, hip_gemm, hip_source, triton_source


def cache_key(problem: GemmProblem, target: Target, options: Options) -> Key:
    switches = {"blas_library": "none"} if options.blas == "none" else settings.blas_switches()
    if request := requested(options):
        switches["blas_only"] = request[0]
    if options.kernels != "auto":  # other candidates compete
        switches["kernels"] = options.kernels
    is_amd = target.chip.backend == "hip"
    return Key(
        problem=str(problem),
        arch=target.arch,
        cus=target.cus,
        runtime=f"rocm {torch.version.hip}" if is_amd else f"cuda {torch.version.cuda}",
        torch=_torch_version(),
        triton=triton_build.version(),
        template=digest(triton_source(gemm.NAME), *map(hip_source, hip_gemm.SOURCES)),
        settings=tuple(sorted((codegen_environment() | switches).items())),
    )


@functools.cache
def _torch_version() -> str:
    """As `inductor-rocm cache prune` reads it, which does not import torch."""
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return str(torch.__version__)
