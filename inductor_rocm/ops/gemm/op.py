"""The GEMM's part in a compile."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from inductor_rocm.compat import graphs, joint_graph, settings, tape
from inductor_rocm.compat.hooks import Lowering
from inductor_rocm.ops.check import Check
from inductor_rocm.ops.gemm import checks, no_blas
from inductor_rocm.ops.gemm.choosing import Chooser
from inductor_rocm.ops.gemm.experts import checks as experts_checks
from inductor_rocm.ops.gemm.experts import lowering as experts
from inductor_rocm.ops.gemm.experts.custom_op import experts_mm
from inductor_rocm.ops.gemm.experts.fallback import make_differentiable
from inductor_rocm.ops.gemm.experts.rewrite import ExpertsRewrite
from inductor_rocm.ops.gemm.experts.sums import SUMS, lower_sum
from inductor_rocm.ops.gemm.lowering import gemm_lowerings
from inductor_rocm.ops.gemm.packed.rewrite import Rewrite
from inductor_rocm.ops.gemm.thin.rewrite import pair_thin_matmuls
from inductor_rocm.ops.op import Op
from inductor_rocm.runtime.base import Runtime
from inductor_rocm.tuning.dtypes import NAMES
from inductor_rocm.tuning.problem import Problem
from inductor_rocm.tuning.selection import Selector
from inductor_rocm.tuning.vendor.prober import Need

_MATMULS = ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum")


class Gemm(Op):
    left_to_aten = {"mm": "the GEMM template does not cover this kind of matmul"}  # noqa: RUF012

    def tracing(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        selector: Selector,
        inductor_options: dict[str, Any],
    ) -> contextlib.AbstractContextManager[object]:
        make_differentiable(module)
        circumstances = joint_graph.Circumstances.of(inputs)
        kinds = ExpertsRewrite, Rewrite
        rewrites = [each(selector.runtime, circumstances, self.notes) for each in kinds]

        def rewrite(graph: Graph) -> None:
            for each in rewrites:
                each(graph)

        inductor_options |= joint_graph.running(rewrite, circumstances, inductor_options)
        return contextlib.nullcontext()

    def library_need(self, node: Node, runtime: Runtime) -> Need | None:
        may_call = self.options.library_allowed or self.options.tune != "off"
        if self.options.blas == "none" or not may_call or tape.name_of(node) not in _MATMULS:
            return None
        dtype = NAMES[graphs.traced_value(node).dtype]
        return Need(settings.matmul_arithmetic(dtype))

    def upcoming(
        self, module: GraphModule, selector: Selector, runtime: Runtime
    ) -> Iterator[Problem]:
        self.prepare(module, selector)
        yield from Chooser(selector, runtime).upcoming([])
        yield from experts.upcoming(selector, runtime)

    def prepare(self, module: GraphModule, selector: Selector) -> None:
        pair_thin_matmuls(module, selector.runtime)

    def lowerings(self, selector: Selector) -> Mapping[Any, Lowering]:
        of_experts: dict[Any, Lowering] = {
            experts_mm: experts.ExpertsLowering(selector),
            **dict.fromkeys(SUMS, lower_sum),
        }
        return gemm_lowerings(selector) | of_experts

    def review(self, library_calls: Sequence[str]) -> None:
        if self.options.blas == "none":
            no_blas.warn_of_remaining_calls(library_calls)

    @staticmethod
    def checks() -> Mapping[str, Check]:
        return checks.CHECKS | experts_checks.CHECKS
