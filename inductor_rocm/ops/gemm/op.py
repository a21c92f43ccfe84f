"""The GEMM's part in a compile."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from inductor_rocm.compat import joint_graph
from inductor_rocm.compat.hooks import Lowering
from inductor_rocm.ops.check import Check
from inductor_rocm.ops.gemm import checks, no_blas
from inductor_rocm.ops.gemm.experts import checks as experts_checks
from inductor_rocm.ops.gemm.experts.custom_op import experts_mm
from inductor_rocm.ops.gemm.experts.lowering import ExpertsLowering
from inductor_rocm.ops.gemm.experts.rewrite import ExpertsRewrite
from inductor_rocm.ops.gemm.lowering import gemm_lowerings
from inductor_rocm.ops.gemm.packed.rewrite import Rewrite
from inductor_rocm.ops.gemm.thin.rewrite import pair_thin_matmuls
from inductor_rocm.ops.op import Op
from inductor_rocm.tuning.selection import Selector


class Gemm(Op):
    left_to_aten = {"mm": "the GEMM template does not cover this kind of matmul"}  # noqa: RUF012

    def tracing(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        selector: Selector,
        inductor_options: dict[str, Any],
    ) -> contextlib.AbstractContextManager[object]:
        circumstances = joint_graph.Circumstances.of(inputs)
        kinds = ExpertsRewrite, Rewrite
        rewrites = [each(selector.runtime, circumstances, self.notes) for each in kinds]

        def rewrite(graph: Graph) -> None:
            for each in rewrites:
                each(graph)

        inductor_options |= joint_graph.running(rewrite, circumstances, inductor_options)
        return contextlib.nullcontext()

    def prepare(self, module: GraphModule, selector: Selector) -> None:
        pair_thin_matmuls(module, selector.runtime)

    def lowerings(self, selector: Selector) -> Mapping[Any, Lowering]:
        return gemm_lowerings(selector) | {experts_mm: ExpertsLowering(selector)}

    def review(self, library_calls: Sequence[str]) -> None:
        if self.options.blas == "none":
            no_blas.warn_of_remaining_calls(library_calls)

    @staticmethod
    def checks() -> Mapping[str, Check]:
        return checks.CHECKS | experts_checks.CHECKS
