"""Launch a matmul together with the thin one that is added to it, where that is faster."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from inductor_rocm.compat import inputs, ir
from inductor_rocm.heuristics import GemmConfig
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.problem import GemmProblem
from inductor_rocm.ops.gemm.task import GemmTask
from inductor_rocm.ops.gemm.thin.rewrite import add_thin
from inductor_rocm.ops.launching import launch
from inductor_rocm.tuning.selection import Selector, whole_seconds

_ANY_FACTOR = 1.5


def read(a: ir.Node, b: ir.Node, alpha: float, total: ir.Node) -> Matmul:
    return Matmul(a, b, a.get_dtype(), bias=total, alpha=alpha)


def added_to(node: torch.fx.Node, value: Callable[..., Any] = ir.as_traced) -> Matmul | None:
    """The thin matmul that is added to this one, with `value` for each operand."""
    user, *others = node.users or [node]
    if others or user.target is not add_thin or user.args[3] is not node:
        return None
    a, b = map(value, user.args[:2])
    return a and b and Matmul(a, b, a.get_dtype(), alpha=user.args[2])


def with_thin(problem: GemmProblem, thin: Matmul) -> GemmProblem:
    """A factor costs registers, so it is tuned with one. The real one might drown the check."""
    factor = 1 if thin.alpha == 1 else _ANY_FACTOR
    return replace(problem, thin=replace(thin.problem(), alpha=factor))


def together(
    selector: Selector, task: GemmTask, matmul: Matmul, timing: Callable[..., Any], lost: float
) -> ir.Node | None:
    """Give the thin matmul's op the sum of both. `lost` are the library's seconds for widening."""
    node = ir.current_fx_node()
    if (thin := added_to(node, inputs.ready_value)) is None or matmul.alpha != 1:
        return None
    thin = thin.in_memory()
    fused = task.about(with_thin(task.problem, thin))
    if selector.trusts_library(task) or selector.options.kernels == "hip" or not fused.configs:
        return None
    if entry := timing(fused):
        after = task.about(replace(thin, bias=ir.as_traced(node)).problem())
        apart = _seconds(task, timing(task), lost) + _seconds(after, timing(after), 0)
        if not entry.best or apart < whole_seconds(entry)[0]:
            return None
    elif type(task.configs[0]) is not GemmConfig:  # by rank, a HIP kernel is the better one
        return None
    with_beta = fused.about(replace(fused.problem, beta=matmul.beta))
    config = selector.refitted(fused, selector.best(fused), with_beta)
    final = task.about(replace(with_beta.problem, thin=replace(thin.problem(), alpha=thin.alpha)))
    tensors = matmul.tensors() | {"thin_a": thin.a, "thin_b": thin.b}
    ir.settle(next(iter(node.users)), launch(selector, final, config, tensors)["out"])
    return ir.placeholder(matmul.size, matmul.out_dtype, task.runtime.device)


def _seconds(task: GemmTask, entry: Any, lost: float) -> float:
    ours, library = whole_seconds(entry)
    return min(ours, library + lost if task.library_allowed else math.inf)
