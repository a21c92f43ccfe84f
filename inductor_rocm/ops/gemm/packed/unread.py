"""Weights whose dequantisation gives no recipe. A few rows still need no copy of them."""

from __future__ import annotations

import torch
from torch.fx import Node

from inductor_rocm.compat import inputs, ir, joint_graph
from inductor_rocm.ops.gemm.matmul import Matmul
from inductor_rocm.ops.gemm.packed.reading.subgraph import Subgraph

_MARK = "inductor_rocm_unread_weights"
_MOST_ROWS = 4  # each row reads the packed weights again, if mostly from a cache


def mark(matmul: Node) -> None:
    """Have the lowering fuse the weights into the sum."""
    matmul.meta[_MARK] = True


def never_save(weights: Subgraph) -> None:
    """Have the backward pass make them again."""
    for node in weights.ops if weights.reads_only_inputs else ():
        joint_graph.never_save(node)


def fused(node: Node, matmul: Matmul) -> ir.Node | None:
    """Return the result of a marked matmul of a few rows, as a sum that Inductor generates."""
    *batch, rows, _ = matmul.size
    if _MARK not in node.meta or batch or not ir.is_constant(rows) or ir.hint(rows) > _MOST_ROWS:
        return None
    subgraph = Subgraph(node.args[-1])  # type: ignore[arg-type]
    is_repeatable = subgraph.reads_only_inputs and not subgraph.symbols
    weights = inputs.computed_in_line(sorted(subgraph.nodes)) if is_repeatable else None
    sums = ir.row_by_row_products(matmul.a, matmul.b if weights is None else weights)
    result = ir.scaled(sums, matmul.alpha, torch.float32)
    result = result if matmul.bias is None else ir.added(result, matmul.bias_term())
    return ir.contiguous(ir.converted(result, matmul.out_dtype))
