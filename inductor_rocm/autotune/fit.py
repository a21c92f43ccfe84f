"""Ask the compiler whether a config fits the chip. The ranking only estimates that."""

from __future__ import annotations

from collections.abc import Container

from inductor_rocm.autotune.candidate import gemm_candidate
from inductor_rocm.autotune.problem import GemmProblem
from inductor_rocm.compat import settings, triton_build
from inductor_rocm.compat.triton_build import Resources
from inductor_rocm.errors import KernelDoesNotFit
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.targets import Target

_MAX_ATTEMPTS = 12


def misfit(resources: Resources, chip: Chip) -> str | None:
    """Say why a built kernel is not worth launching, if that is so."""
    if resources.lds_bytes > chip.lds_per_workgroup:
        return f"it needs {resources.lds_bytes} bytes of LDS, of {chip.lds_per_workgroup}"
    return f"it spills {resources.spills} registers" if resources.spills else None


def first_that_fits(
    problem: GemmProblem, target: Target, skip: Container[GemmConfig | None] = ()
) -> GemmConfig:
    """Choose without timing: the best-ranked config that fits, or else the least spilling."""
    spills = {}
    for config in [c for c in problem.ranked(target) if c not in skip][:_MAX_ATTEMPTS]:
        candidate = gemm_candidate(
            problem, config, target.chip, pointer_ranges=settings.marks_small_tensors()
        )
        resources = triton_build.resources(triton_build.build(candidate.spec))
        if not misfit(resources, target.chip):
            return config
        if resources.lds_bytes <= target.chip.lds_per_workgroup:
            spills[config] = resources.spills or 0
    if not spills:
        raise KernelDoesNotFit(f"no config for {problem} fits in LDS. Please report it.")
    return min(spills, key=spills.__getitem__)
