"""Launch a few rows' matmuls as a projection, where that saves more than it costs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from inductor_rocm.cache.entry import TIE
from inductor_rocm.codegen.inductor.templates import offer_variants
from inductor_rocm.codegen.template import HipTemplate, Pairing
from inductor_rocm.compat import inputs, ir
from inductor_rocm.errors import BuildFailed
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.heuristics.gemm.projection import MOST_ROWS
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.packed.custom_op import PackedMatmul
from inductor_rocm.ops.gemm.projection import surroundings
from inductor_rocm.ops.gemm.projection.dense import as_packed
from inductor_rocm.ops.gemm.projection.problem import ProjectionProblem
from inductor_rocm.ops.gemm.projection.task import OnlyInHip, ProjectionTask
from inductor_rocm.ops.gemm.siblings import Group, input_of
from inductor_rocm.ops.launching import Blank, launch
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.launch import HipLaunch, ceiling_quotient
from inductor_rocm.tuning.selection import Selector
from inductor_rocm.tuning.untimed import misfit

_SMALL_KERNEL_SECONDS = 2.5e-6  # the gap before it, one wait for memory, and its stores
_MOST_BUILDS = 4


@dataclass(frozen=True)
class Projection:
    matmuls: Sequence[PackedMatmul]
    task: ProjectionTask
    sequel: surroundings.Sequel
    saved_seconds: float  # by the kernels that it takes over

    def launch(self, selector: Selector, usual: Callable[[], float]) -> list[ir.Node] | None:
        """Return each matmul's result, unless the `usual` launches take less by the clock."""
        task = self.task
        config, seconds = next(fastest(selector, task), (None, math.inf))
        if config is None:
            return None
        is_timed = selector.is_timed(task.runtime)
        # Estimates that are this near say nothing, and then fewer launches are the better guess.
        doubt = 0 if is_timed else TIE * seconds
        usual_seconds = usual() if is_timed else task.problem.estimated_seconds(task.target)
        if seconds - doubt >= self.saved_seconds + usual_seconds:
            return None

        def variants(pairing: Pairing, normalises: bool) -> Iterator[tuple[HipTemplate, Any]]:
            """Each takes over one kernel at least, so it may be slower by that much."""
            granule = pairing.granule
            narrower = task.about(replace(task.problem, granule=granule))
            found = fastest(selector, narrower if granule % config.block_n else task)
            problem = replace(task.problem, pairing=pairing, normalises=normalises)
            for own, slower in found if task.problem.normalises or not normalises else ():
                if slower - doubt < seconds + _SMALL_KERNEL_SECONDS and granule % own.block_n == 0:
                    yield variant(task.about(problem), own)

        result = launch(selector, task, config, self._tensors())["out"]
        offer_variants(result, variants)
        for node in self.sequel.joins:
            inputs.join_lazily(node)
        for node in self.sequel.tables:
            ir.store_result(node)
        return ir.cut_into_columns(result, [each.size[-1] for each in self.matmuls])

    def _tensors(self) -> dict[str, ir.Node | Blank]:
        tensors: dict[str, ir.Node | Blank] = {}
        for at, matmul in enumerate(self.matmuls):
            tensors |= matmul.tensors(str(at or ""))
        first = self.matmuls[0]
        return tensors | {"out": Blank([first.size[0], self.task.problem.columns], first.out_dtype)}


def find_projection(group: Group, selector: Selector, runtime: Runtime) -> Projection | None:
    """None if the kernel cannot compute the group, or would take over no other kernel."""
    first, problem = group.nodes[0], group.problem
    if not has_few_rows(group.matmuls[0]) or selector.options.kernels == "triton":
        return None
    matmuls = [*filter(None, map(_streamed, group.nodes, group.matmuls))]
    if len(matmuls) < len(group.nodes):
        return None
    plain = ProjectionProblem.of_siblings(*(each.problem() for each in matmuls))
    if any(dim.dynamic for x in plain.tensors().values() for dim in (*x.shape, *x.strides)):
        return None
    sequel = surroundings.read_sequel(group.nodes)
    saved = 0.0 if problem.gated else sequel.kernels * _SMALL_KERNEL_SECONDS
    if all(inputs.cast_behind(node.args[-1], is_only_use=True) for node in group.nodes):
        saved += plain.widening_seconds(runtime.target)
    choices = [(plain, saved)] * (saved > 0)
    if surroundings.is_normalised(input_of(first), plain.m.value) and _is_contiguous(plain):
        choices.insert(0, (replace(plain, normalises=True), saved + _SMALL_KERNEL_SECONDS))
    for each, seconds in choices:
        if (task := selector.task(each, runtime)).has_kernel:
            return Projection(matmuls, task, sequel, seconds)
    return None


def has_few_rows(matmul: Matmul) -> bool:
    *batch, rows, _ = matmul.size
    return not batch and ir.is_constant(rows) and ir.hint(rows) <= MOST_ROWS


def _is_contiguous(problem: ProjectionProblem) -> bool:
    down, across = (stride.value for stride in problem.a.strides)
    is_dense = across == 1 and (problem.m.value == 1 or down == problem.k.value)
    return is_dense and problem.a.aligned


def _streamed(node: Node, matmul: Matmul) -> PackedMatmul | None:
    """Under autocast the weights and the bias are read as they are stored, and never cast."""
    if (matmul.alpha, matmul.beta) != (1, 1) or matmul.out_dtype != matmul.a.get_dtype():
        return None
    is_packed = isinstance(matmul, PackedMatmul)
    bias = None if matmul.bias is None else node.args[3 if is_packed else 0]
    casts = (x for x in node.all_input_nodes if x is not input_of(node) and inputs.cast_behind(x))
    stored: dict[Any, Any] = {each: inputs.before_cast(each) for each in casts}
    if any(view is None for view in stored.values()) or (is_packed and stored.keys() - {bias}):
        return None
    matmul = replace(matmul, bias=stored.get(bias, matmul.bias))
    if isinstance(matmul, PackedMatmul):
        return matmul
    return as_packed(matmul, stored.get(node.args[-1], matmul.b))


def variant(task: OnlyInHip, config: GemmConfig) -> tuple[HipTemplate, Any]:
    """The config's template, and its grid."""
    (only,), size = task.launches(config), task.problem.tensors()["out"].shape
    assert isinstance(only, HipLaunch)
    return only.template, only.grid([x.value for x in size], only.constants, ceiling_quotient, max)


def fastest(selector: Selector, task: OnlyInHip) -> Iterator[tuple[GemmConfig, float]]:
    """The best configs with their times, by the clock or else by the estimate."""
    if selector.is_timed(task.runtime):
        trials: Any = entry.trials if (entry := selector.timing(task)) else ()
        timed = [(x.config, x.seconds) for x in trials if x.seconds and not x.is_fault]
        # An imported entry may have configs that this chip would not be offered.
        offered = (each for each in timed if each[0] in task.configs)
        yield from sorted(offered, key=lambda each: each[1])[:_MOST_BUILDS]
        return
    with contextlib.suppress(BuildFailed):
        for config in task.configs[:_MOST_BUILDS]:
            if not misfit(task.candidate(config).spec.resources(), task.target.chip):
                yield config, task.estimated_seconds(config)
