"""What makes two timings the same timing."""

from __future__ import annotations

import functools
import importlib.metadata

import torch

from inductor_rocm.autotune.plan import Problem
from inductor_rocm.autotune.subjects import subject_of
from inductor_rocm.cache.entry import Key
from inductor_rocm.compat import triton_build
from inductor_rocm.fingerprint import codegen_environment, digest
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.options import Options


def cache_key(problem: Problem, target: Target, options: Options) -> Key:
    subject = subject_of(problem, target, options)
    is_amd = target.chip.backend == "hip"
    return Key(
        problem=str(problem),
        arch=target.arch,
        cus=target.cus,
        runtime=f"rocm {torch.version.hip}" if is_amd else f"cuda {torch.version.cuda}",
        torch=_torch_version(),
        triton=triton_build.version(),
        template=digest(*subject.sources()),
        settings=tuple(sorted((codegen_environment() | subject.switches()).items())),
    )


@functools.cache
def _torch_version() -> str:
    """As `inductor-rocm cache prune` reads it, which does not import torch."""
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return str(torch.__version__)
