"""Ask the compiler whether a config fits the chip. The ranking only estimates that."""

from __future__ import annotations

import warnings
from collections.abc import Container
from typing import Any

from inductor_rocm.autotune.hip_spec import HipSpec
from inductor_rocm.autotune.plan import Problem
from inductor_rocm.autotune.subjects import subject_of
from inductor_rocm.cache.entry import Config
from inductor_rocm.compat import triton_build
from inductor_rocm.compat.triton_build import KernelSpec, Resources
from inductor_rocm.errors import BuildFailed, HipFallbackWarning, KernelDoesNotFit
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.options import Options

_MAX_ATTEMPTS = 12


def misfit(resources: Resources, chip: Chip) -> str | None:
    """Say why a built kernel is not worth launching, if that is so."""
    if resources.lds_bytes > chip.lds_per_workgroup:
        return f"it needs {resources.lds_bytes} bytes of LDS, of {chip.lds_per_workgroup}"
    return f"it spills {resources.spills} registers" if resources.spills else None


def built_resources(spec: KernelSpec | HipSpec) -> Resources:
    """Build a kernel in this process."""
    if isinstance(spec, HipSpec):
        return spec.resources()
    return triton_build.resources(triton_build.build(spec))


def first_that_fits(
    problem: Problem,
    target: Target,
    kernels: str = "auto",
    *,
    emulated: bool = False,
    skip: Container[Config | None] = (),
) -> Any:
    """Choose without timing: the best-ranked config that fits, or else the least spilling."""
    spills = {}
    subject = subject_of(problem, target, Options(kernels=kernels), emulated=emulated)
    for config in [c for c in subject.offer().first if c not in skip][:_MAX_ATTEMPTS]:
        try:
            resources = built_resources(subject.candidate(config).spec)
        except BuildFailed as error:
            message = f"kernels='hip' falls back to Triton, because {error}"
            warnings.warn(message, HipFallbackWarning, stacklevel=1)
            return first_that_fits(problem, target, "triton", skip=skip)
        if not misfit(resources, target.chip):
            return config
        if resources.lds_bytes <= target.chip.lds_per_workgroup:
            spills[config] = resources.spills or 0
    if not spills:
        raise KernelDoesNotFit(f"no config for {problem} fits in LDS. Please report it.")
    return min(spills, key=spills.__getitem__)
