"""The weighted sum over each token's experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from inductor_rocm.compat import ir, joint_graph, settings
from inductor_rocm.ops.epilogues import is_elementwise
from inductor_rocm.ops.gemm.experts.custom_op import experts_mm

aten = torch.ops.aten

SUMS = (aten.sum.default, aten.sum.dim_IntList)

_MOST_TERMS = 16  # experts for each token
_REACH = 24  # ops before the sum
_SOURCES = (experts_mm, aten.sort.stable)  # which `topk` has become


def lower_sum(stock: Callable[..., ir.Node], *args: Any, **kwargs: Any) -> ir.Node:
    """Write out its terms. As a reduction it is several times slower, and fuses with little."""
    if not _follows_experts(ir.current_fx_node()):
        return stock(*args, **kwargs)
    with settings.unrolling_reductions(_MOST_TERMS):
        return stock(*args, **kwargs)


def _follows_experts(total: Node) -> bool:
    behind = total.all_input_nodes
    for node in behind:
        is_light = is_elementwise(node) or joint_graph.is_view(node)
        is_copy = node.target in (aten.index.Tensor, aten.clone.default)
        if (is_light or is_copy) and len(behind) < _REACH:
            behind += [each for each in node.all_input_nodes if each not in behind]
    return any(node.target in _SOURCES for node in behind)
