"""The ops that can be tuned."""

from __future__ import annotations

from typing import Any

from inductor_rocm.autotune.attention.problem import AttentionProblem
from inductor_rocm.autotune.attention.subject import AttentionSubject
from inductor_rocm.autotune.conv.problem import ConvProblem
from inductor_rocm.autotune.conv.subject import ConvSubject
from inductor_rocm.autotune.gemm.problem import GemmProblem
from inductor_rocm.autotune.gemm.subject import GemmSubject
from inductor_rocm.autotune.plan import Problem
from inductor_rocm.autotune.subject import Subject
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.options import Options

_SUBJECTS: dict[type, type[Subject[Any, Any]]] = {
    GemmProblem: GemmSubject,
    ConvProblem: ConvSubject,
    AttentionProblem: AttentionSubject,
}


def subject_of(
    problem: Problem, target: Target, options: Options, *, emulated: bool = False
) -> Subject[Any, Any]:
    return _SUBJECTS[type(problem)](problem, target, options, emulated)
