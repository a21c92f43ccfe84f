"""What makes two timings the same timing."""

from __future__ import annotations

import functools
from typing import Any

import torch

from inductor_rocm.cache.entry import Key
from inductor_rocm.compat import triton_build
from inductor_rocm.support.dependencies import distribution_version
from inductor_rocm.support.fingerprint import codegen_environment
from inductor_rocm.tuning.task import Task


def cache_key(task: Task[Any, Any]) -> Key:
    target = task.target
    is_amd = target.chip.backend == "hip"
    return Key(
        problem=str(task.problem),
        arch=target.arch,
        cus=target.cus,
        runtime=f"rocm {torch.version.hip}" if is_amd else f"cuda {torch.version.cuda}",
        torch=_torch_version(),
        triton=triton_build.version(),
        template=task.template_digest,
        settings=tuple(sorted((codegen_environment() | task.switches()).items())),
    )


@functools.cache
def _torch_version() -> str:
    """As `inductor-rocm cache prune` reads it, which does not import torch."""
    return distribution_version("torch") or str(torch.__version__)
