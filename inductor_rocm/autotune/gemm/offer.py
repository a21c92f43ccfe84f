"""Which of our kernels are offered for a problem: Triton's, HIP's, or both."""

from __future__ import annotations

from inductor_rocm.autotune.gemm.problem import GemmProblem
from inductor_rocm.autotune.offer import Offer
from inductor_rocm.compat import settings
from inductor_rocm.errors import MissingDependency
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.hip import rank_hip_gemm
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.hip.kernel import find_compiler
from inductor_rocm.templates import hip_gemm


def offer(
    problem: GemmProblem, target: Target, kernels: str, *, emulated: bool
) -> Offer[GemmConfig]:
    hip = [] if kernels == "triton" else hip_configs(problem, target, emulated=emulated)
    if kernels == "hip" and hip:
        return Offer(hip, [])
    return Offer(problem.ranked(target), hip)


def hip_configs(problem: GemmProblem, target: Target, *, emulated: bool) -> list[GemmConfig]:
    """There are none for other dtypes, nor without a compiler."""
    if not hip_gemm.takes(problem) or not settings.can_launch_hip():
        return []
    ranked = rank_hip_gemm(
        target,
        m=problem.m.value,
        n=problem.n.value,
        k=problem.k.value,
        dtype=problem.dtype,
        batch=problem.batch_count,
        layout=problem.layout,
        fixed_m=not problem.m.dynamic,
    )
    try:
        if ranked:
            find_compiler(target.arch, emulated=emulated)
    except MissingDependency:
        return []
    return [config for config in ranked if problem.can_launch(config, target.chip)]
