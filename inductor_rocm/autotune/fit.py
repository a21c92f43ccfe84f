"""Ask the compiler whether a config fits the chip. The ranking only estimates that."""

from __future__ import annotations

import warnings
from collections.abc import Container

from inductor_rocm.autotune.candidate import Candidate, gemm_candidate
from inductor_rocm.autotune.hip_candidate import hip_candidate
from inductor_rocm.autotune.hip_spec import HipSpec
from inductor_rocm.autotune.offer import offer
from inductor_rocm.autotune.problem import GemmProblem
from inductor_rocm.compat import settings, triton_build
from inductor_rocm.compat.triton_build import KernelSpec, Resources
from inductor_rocm.errors import BuildFailed, HipFallbackWarning, KernelDoesNotFit
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.chips import Chip
from inductor_rocm.heuristics.hip import HipGemmConfig
from inductor_rocm.heuristics.targets import Target

_MAX_ATTEMPTS = 12


def misfit(resources: Resources, chip: Chip) -> str | None:
    """Say why a built kernel is not worth launching, if that is so."""
    if resources.lds_bytes > chip.lds_per_workgroup:
        return f"it needs {resources.lds_bytes} bytes of LDS, of {chip.lds_per_workgroup}"
    return f"it spills {resources.spills} registers" if resources.spills else None


def any_candidate(
    problem: GemmProblem,
    config: GemmConfig,
    chip: Chip,
    *,
    emulated: bool,
    stands_for: GemmProblem | None = None,
) -> Candidate:
    """Render a config in its own language."""
    if isinstance(config, HipGemmConfig):
        return hip_candidate(problem, config, chip, emulated=emulated, stands_for=stands_for)
    ranges = settings.marks_small_tensors()
    return gemm_candidate(problem, config, chip, pointer_ranges=ranges, stands_for=stands_for)


def built_resources(spec: KernelSpec | HipSpec) -> Resources:
    """Build a kernel in this process."""
    if isinstance(spec, HipSpec):
        return spec.resources()
    return triton_build.resources(triton_build.build(spec))


def first_that_fits(
    problem: GemmProblem,
    target: Target,
    kernels: str = "auto",
    *,
    emulated: bool = False,
    skip: Container[GemmConfig | None] = (),
) -> GemmConfig:
    """Choose without timing: the best-ranked config that fits, or else the least spilling."""
    spills = {}
    ranked = offer(problem, target, kernels, emulated=emulated).first
    for config in [c for c in ranked if c not in skip][:_MAX_ATTEMPTS]:
        try:
            resources = built_resources(
                any_candidate(problem, config, target.chip, emulated=emulated).spec
            )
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
