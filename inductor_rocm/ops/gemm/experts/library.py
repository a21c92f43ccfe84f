"""PyTorch's own grouped matmul, where it is one kernel. On AMD's chips it waits for the host."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from inductor_rocm.compat import hooks, indices, ir
from inductor_rocm.heuristics.targets import Target
from inductor_rocm.ops.epilogues import copying_seconds
from inductor_rocm.ops.gemm.experts.custom_op import Kind
from inductor_rocm.ops.gemm.experts.problem import ExpertsProblem
from inductor_rocm.tuning.tensors import ALIGNMENT_BYTES, Tensor

TITLE = "PyTorch's grouped kernel"


def takes(problem: ExpertsProblem, target: Target) -> bool:
    form, tensors = problem.form, problem.tensors()
    if problem.dtype not in target.chip.grouped_library_dtypes or form.kind is Kind.PICKED:
        return False
    is_plain = not form.packing and form.repeats == 1
    return is_plain and all(_is_aligned(tensors[name]) for name in ("a", "b", "out"))


def _is_aligned(matrices: Tensor) -> bool:
    *others, near = sorted(matrices.strides, key=lambda stride: -stride.value)
    run = ALIGNMENT_BYTES // matrices.item_bytes
    is_dense = near.value == 1 and near in matrices.strides[-2:]
    return matrices.aligned and is_dense and all(each.is_multiple_of(run) for each in others)


def whole_bytes(problem: ExpertsProblem) -> tuple[int, int]:
    """Those of the rows, if they have to be gathered for it, and of its output."""
    out = problem.tensors()["out"]
    gathered = problem.m.value * problem.k.value * out.item_bytes * bool(problem.gathered)
    return gathered, out.dense_bytes * max(len(problem.halves), 1)


def surcharge(problem: ExpertsProblem, target: Target) -> float:
    """The seconds of the kernels that it needs before and after it."""
    gathered, out = whole_bytes(problem)
    after = out * 3 // 4 if problem.halves else out * bool(problem.bias or problem.scatters)
    return copying_seconds(filter(None, (gathered, after)), target)


def lower(problem: ExpertsProblem, tensors: Mapping[str, ir.Node]) -> ir.Node:
    """Without the gate. The indices have been checked."""
    a = indices.rows(tensors["a"], tensors["a_rows"]) if problem.gathered else tensors["a"]
    operands = map(ir.in_memory, (a, tensors["b"], tensors["groups"]))
    out = ir.by_aten(torch.ops.aten._grouped_mm.default, *operands)
    if problem.form.kind is Kind.ROWS:
        out = indices.zeros_from(out, tensors["groups"])
    if problem.bias:
        out = ir.added(out, indices.rows(tensors["bias"], tensors["bias_rows"]))
    if not problem.scatters:
        return out
    scatter = hooks.stock_lowering(torch.ops.aten.index_put.default)
    blank = ir.empty(out.get_size(), out.get_dtype(), out.get_device())
    return scatter(blank, [tensors["out_rows"]], out)
